// Reading a corpus from files as people save them.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace pb::lm {

/// `bytes` as UTF-8 with "\n" line ends. A byte-order mark is dropped, UTF-16 is converted, and a character that the
/// start or the end of the file cuts in two is dropped. Anything else is an `InputError` that says what it is.
std::string decode_text(std::string_view bytes);
/// The same for a file, whose path the errors name.
std::string read_text(const std::filesystem::path& path);

struct Corpus {
  std::vector<std::string> documents;  ///< One for each file.
  std::vector<std::string> skipped;    ///< "path: why", for each file of a folder that is not text.
};

/// Reads a file, or the text files under a folder in the order of their paths. Hidden entries, links to folders and
/// the folders of training runs are passed over. A path that gives no text is an `InputError`.
Corpus read_corpus(const std::filesystem::path& path);

}  // namespace pb::lm
