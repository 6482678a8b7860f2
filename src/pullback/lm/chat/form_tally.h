// What to tell the user of the records that were read.
#pragma once

#include <pullback/lm/chat/record_parser.h>

#include <set>

namespace pb::lm {

class FormTally {
 public:
  explicit FormTally(const Columns& columns);

  /// After the parser has read its record.
  void add(const RecordParser& parser);
  /// One for each form, with its count and its keys, and one for the keys that held something and were not read.
  std::vector<std::string> lines(const std::string& source) const;
  /// An `InputError` if no record had some key that the columns name.
  void require_columns(const std::string& source) const;

 private:
  struct Form {
    std::string_view words;
    std::size_t count = 0;
    std::vector<std::string> keys{};
  };

  std::vector<Form> forms_;
  std::vector<std::string> left_out_;
  std::set<std::string> unseen_;
};

}  // namespace pb::lm
