#pragma once

#include <string>
#include <string_view>

namespace pb::fuzz {

/// `input` with a random change that keeps its outer form, which changes to single bytes would nearly always break:
/// JSON stays JSON, a header still fits its tensors, and a template still parses.
std::string mutate(std::string_view reader, std::string_view input, unsigned seed);

}  // namespace pb::fuzz
