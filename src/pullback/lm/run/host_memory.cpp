#include <pullback/lm/run/host_memory.h>
#include <sys/resource.h>

#include <algorithm>
#include <fstream>
#include <optional>

namespace pb::lm::detail {
namespace {

namespace fs = std::filesystem;

/// The number after the word `key` in a file, or at its start if there is no key.
std::optional<Index> number_in(const fs::path& file, std::string_view key = {}) {
  std::ifstream words(file);
  for (std::string word; word != key && words >> word;) {
  }
  Index number = 0;
  return words >> number ? std::optional(number) : std::nullopt;
}

}  // namespace

Index free_host_memory(const fs::path& root) {
  Index least = number_in(root / "proc/meminfo", "MemAvailable:").value_or(0) << 10;

  for (const auto& [resource, key] : {std::pair{RLIMIT_AS, "VmSize:"}, {RLIMIT_DATA, "VmData:"}}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur > INT64_MAX) continue;
    const Index used = number_in(root / "proc/self/status", key).value_or(0) << 10;
    least = std::min(least, static_cast<Index>(limit.rlim_cur) - used);
  }

  // Each line is "ID:CONTROLLERS:PATH", where version 2 names no controllers. Cached files do not count as used.
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool is_v2 = line.starts_with("0::");
    if (!is_v2 && line.find(":memory:") == std::string::npos) continue;
    for (fs::path group = line.substr(line.find(':', line.find(':') + 1) + 1);; group = group.parent_path()) {
      const fs::path folder = root / (is_v2 ? "sys/fs/cgroup" : "sys/fs/cgroup/memory") / group.relative_path();
      if (const std::optional<Index> limit = number_in(folder / (is_v2 ? "memory.max" : "memory.limit_in_bytes"))) {
        least = std::min(least, *limit - number_in(folder / "memory.stat", is_v2 ? "anon" : "total_rss").value_or(0));
      }
      if (!group.has_relative_path()) break;
    }
  }
  return std::max<Index>(least, 0);
}

}  // namespace pb::lm::detail
