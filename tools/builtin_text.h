#pragma once

#include <string_view>

namespace pb::cli {

/// The project's own sources and docs, as they were when the program was built.
std::string_view builtin_text();

}  // namespace pb::cli
