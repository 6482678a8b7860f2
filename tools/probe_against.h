// probe --against.
#pragma once

#include <pullback/cli/command.h>

namespace pb::cli {

/// Holds each module's result to the file of tools/dump_activations.py at `path`, and prints the table. Returns the
/// exit status.
int compare_with_dump(const std::filesystem::path& model, const std::filesystem::path& path, const Shared& shared);

}  // namespace pb::cli
