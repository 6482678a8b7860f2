#include "data_kind.h"

#include <pullback/lm/jinja/strings.h>

namespace pb::cli {

bool holds_records(const std::filesystem::path& path, std::string_view start) {
  std::error_code ignored;
  const std::string extension = lm::jinja::ascii_lower(path.extension().native());
  if (extension == ".txt" || is_directory(path, ignored)) return false;
  if (extension == ".jsonl" || extension == ".json" || extension == ".ndjson") return true;
  const auto take = [&](char mark) {
    start = lm::jinja::strip_left(start);
    const bool found = start.starts_with(mark);
    if (found) start.remove_prefix(1);
    return found;
  };
  take('[');
  return take('{') && take('"');
}

}  // namespace pb::cli
