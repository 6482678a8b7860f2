// Reading text from files as people save them.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace pb::lm {

/// `bytes` as UTF-8 with "\n" line ends. A byte-order mark is dropped, and UTF-16 that has one is converted. Anything
/// else is an `InputError` that says what it is.
std::string decode_text(std::string_view bytes);
/// The same for a file or a pipe, whose path the errors name. It stops at the first fault, or after `most_bytes`.
std::string read_text(const std::filesystem::path& path, std::size_t most_bytes = std::string::npos);

struct Corpus {
  std::vector<std::string> documents;  ///< One for each text file, and for each record.
  std::vector<std::string> skipped;    ///< "path: why", for each file of a folder that is not data.
};

/// What `read_documents` finds in a file or a folder, in memory.
Corpus read_corpus(const std::filesystem::path& path);

}  // namespace pb::lm
