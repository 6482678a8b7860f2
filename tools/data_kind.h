// Telling records from plain text.
#pragma once

#include <filesystem>
#include <string_view>

namespace pb::cli {

/// Whether a file is JSON records: by its name or, where that does not tell, as for a pipe, by how the text starts.
bool holds_records(const std::filesystem::path& path, std::string_view start);

/// For a file or a folder that is read as text: warns if it, or a file at its top, is named as records are.
void warn_of_records(const std::filesystem::path& path);

}  // namespace pb::cli
