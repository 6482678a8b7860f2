// Telling records from plain text.
#pragma once

#include <filesystem>
#include <string_view>

namespace pb::cli {

/// Whether a file is JSON records: by its name or, where that does not tell, as for a pipe, by how the text starts.
bool holds_records(const std::filesystem::path& path, std::string_view start);

}  // namespace pb::cli
