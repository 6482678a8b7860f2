// Reading a corpus from files as people save them.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace pb::lm {

/// `bytes` as UTF-8 with "\n" line ends. A byte-order mark is dropped, and UTF-16 is converted. A character that the
/// start or the end cuts in two is dropped, if others show the text to be UTF-8. Anything else is an `InputError` that
/// says what it is.
std::string decode_text(std::string_view bytes);
/// The same for a file or a pipe, whose path the errors name. It stops at the first fault, or after `most_bytes`.
std::string read_text(const std::filesystem::path& path, std::size_t most_bytes = std::string::npos);

struct Corpus {
  std::vector<std::string> documents;  ///< One for each file.
  std::vector<std::string> skipped;    ///< "path: why", for each file of a folder that is not text.
};

/// Reads a file, or the text files under a folder in the order of their paths. Hidden entries, links to folders and
/// the folders of training runs are passed over. A path that gives no text is an `InputError`.
Corpus read_corpus(const std::filesystem::path& path);

}  // namespace pb::lm
