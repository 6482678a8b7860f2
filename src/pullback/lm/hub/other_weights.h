// Naming the weights that people have in place of the ones that are read.
#pragma once

#include <filesystem>
#include <string>

namespace pb::lm {

/// A line to end an error with: what the weights in `folder` are, and the remedy. Empty if it seems to hold none.
std::string other_weights(const std::filesystem::path& folder);

}  // namespace pb::lm
