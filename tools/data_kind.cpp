#include "data_kind.h"

#include <pullback/lm/jinja/strings.h>

#include "notes.h"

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

void warn_of_records(const std::filesystem::path& path) {
  std::filesystem::path found = holds_records(path, "") ? path : "";
  std::error_code error;
  for (std::filesystem::directory_iterator entry(path, error), end; !error && entry != end && found.empty();
       entry.increment(error)) {
    if (!entry->path().filename().native().starts_with('.') && holds_records(entry->path(), "")) found = entry->path();
  }
  if (found.empty()) return;
  note("warning: " + found.native() +
       " is read as plain text, its JSON syntax included\n  finetune and eval read records, from one file");
}

}  // namespace pb::cli
