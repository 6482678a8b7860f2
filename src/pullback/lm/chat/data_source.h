// Which data to read, and what the reader has to say about it.
#pragma once

#include <string>
#include <vector>

namespace pb::lm {

struct DataSource {
  std::vector<std::string> paths;  ///< Files and folders, or "-" for standard input.
  /// The keys that hold the parts of a record, where they cannot be told: "user=body,assistant=reply". It applies to
  /// the records that have one of those keys.
  std::string columns{};
  bool needs_columns = true;            ///< Whether a key of `columns` that no record has is an error.
  std::vector<std::string> left_out{};  ///< Files and folders that are passed over where a folder holds them.
};

struct DataNotes {
  std::vector<std::string> skipped;  ///< "path: why", for each file of a folder that is not data.
  std::vector<std::string> forms;    ///< Lines for the user: the forms that were read, and what was left out.

  DataNotes& operator+=(const DataNotes& more) {
    skipped.insert(skipped.end(), more.skipped.begin(), more.skipped.end());
    forms.insert(forms.end(), more.forms.begin(), more.forms.end());
    return *this;
  }
};

}  // namespace pb::lm
