// The options that name data.
#pragma once

#include <pullback/cli/command.h>
#include <pullback/lm/run/run_settings.h>

namespace pb::cli {

/// --data, with any number of paths.
inline Option data_option(lm::RunSettings& settings, const std::string& help) {
  const auto add = [&settings](const std::string& word) {
    std::filesystem::path path;
    detail::parse(word, "--data", path);
    (settings.data ? settings.more_data.emplace_back() : settings.data.emplace()) = word;
  };
  return {.name = "--data", .help = help, .kind = Option::Kind::list, .type = "PATH", .set = add};
}

inline Option columns_option(std::optional<std::string>& columns) {
  return option("--columns", columns,
                "The records' keys, if not the usual ones, as in user=body,assistant=reply or text=body");
}

}  // namespace pb::cli
