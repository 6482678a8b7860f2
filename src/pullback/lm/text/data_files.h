// The files that a path of data stands for, and what each holds.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace pb::lm {

enum class FileKind : unsigned char { unknown, text, json, json_lines, csv, columnar };

/// By its extension, in any case, before any .gz or .zst.
FileKind kind_by_name(const std::filesystem::path& file);

/// The files under `folder`, broken links included, in the order of their paths. Hidden entries, the folders of
/// training runs and `left_out` are passed over. A folder that several links lead to is listed once.
std::vector<std::filesystem::path> list_files(const std::filesystem::path& folder,
                                              const std::vector<std::string>& left_out, bool follow_links = true);

/// A README or a licence.
bool is_readme(const std::filesystem::path& file);
/// Whether at least half of the other files are named as records are.
bool is_data_set(const std::vector<std::filesystem::path>& files);

}  // namespace pb::lm
