#include <pullback/core/error.h>
#include <pullback/lm/text/data_files.h>
#include <pullback/lm/text/folders.h>
#include <pullback/lm/text/strings.h>

#include <algorithm>
#include <map>
#include <set>

namespace pb::lm {
namespace {

namespace fs = std::filesystem;

struct Lister {
  const std::vector<std::string>& left_out;
  bool follow_links;
  std::set<fs::path> seen{};
  std::vector<fs::path> files{};

  void add(const fs::path& folder) {
    std::error_code error, ignored;
    if (!seen.insert(fs::canonical(folder, ignored)).second) return;
    std::set<fs::path> entries;
    for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
      if (!entry->path().filename().native().starts_with('.')) entries.insert(entry->path());
    }
    require<InputError>(!error, folder.string(), ": cannot list it: ", error.message());

    for (const fs::path& path : entries) {
      if (std::ranges::any_of(left_out, [&](const fs::path& other) { return fs::equivalent(path, other, ignored); })) {
        continue;
      }
      if (fs::is_regular_file(path, ignored) || !fs::exists(path, ignored)) {
        files.push_back(path);
      } else if (fs::is_directory(path, ignored) && (follow_links || !fs::is_symlink(path, ignored))) {
        if (!is_run_folder(path)) add(path);
      }
    }
  }
};

}  // namespace

FileKind kind_by_name(const fs::path& file) {
  using enum FileKind;
  static const std::map<fs::path, FileKind> kinds{
      {".txt", text},  {".text", text},        {".md", text},           {".rst", text},
      {".json", json}, {".jsonl", json_lines}, {".ndjson", json_lines}, {".csv", csv},
      {".tsv", csv},   {".parquet", columnar}, {".arrow", columnar},    {".feather", columnar}};
  fs::path name = jinja::ascii_lower(file.filename().native());
  if (name.extension() == ".gz" || name.extension() == ".zst" || name.extension() == ".zstd") name = name.stem();
  const auto found = kinds.find(name.extension());
  return found == kinds.end() ? unknown : found->second;
}

std::vector<fs::path> list_files(const fs::path& folder, const std::vector<std::string>& left_out, bool follow_links) {
  Lister lister{left_out, follow_links};
  lister.add(folder);
  return std::move(lister.files);
}

bool is_readme(const fs::path& file) {
  const std::string stem = jinja::ascii_lower(file.stem().native());
  return stem == "readme" || stem == "license" || stem == "licence";
}

bool is_data_set(const std::vector<fs::path>& files) {
  const auto records = std::ranges::count_if(files, [](auto& file) { return kind_by_name(file) > FileKind::text; });
  return records > 0 && 2 * records >= std::ssize(files) - std::ranges::count_if(files, is_readme);
}

}  // namespace pb::lm
