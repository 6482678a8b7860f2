// A precompiled header keeps the templates that it instantiates, and these take seconds in each file that uses them.
#pragma once

#include <nlohmann/json.hpp>

namespace pb::detail {
inline std::string instantiate_json(const std::string& source) { return nlohmann::json::parse(source).dump(); }
}  // namespace pb::detail
