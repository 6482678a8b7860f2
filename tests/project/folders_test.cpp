// The order of the folders, as docs/architecture.md gives it.
#include <pullback/io/file.h>

#include <map>
#include <set>
#include <sstream>

#include "testing.h"

using namespace pb;
namespace fs = std::filesystem;

namespace {

/// Each may use those before it. The headers that lie in backends/ itself are what its two devices share.
constexpr auto folders =
    std::to_array<std::string_view>({"core/", "autograd/", "ops/", "backends/", "backends/cpu/", "backends/cuda/",
                                     "io/", "check/", "nn/", "lm/text/", "lm/tokenizer/", "lm/chat/", "lm/model/",
                                     "lm/families/", "lm/hub/", "lm/data/", "lm/run/", "bindings/", "tools/"});

/// The folder that a public header at the top of lm/ belongs to, which is that of its source; empty if it has none.
std::string home_of(const fs::path& header) {
  if (header == "lm/model.h") return "lm/model/";  // it declares a struct, and the function that hub/ fills it with
  for (const std::string_view folder : folders) {
    const fs::path source = ("src/pullback" / fs::path(folder) / header.filename()).replace_extension("cpp");
    if (folder.starts_with("lm/") && fs::exists(source)) return std::string(folder);
  }
  return {};
}

/// The position of the innermost folder that holds `path`, or -1.
int level_of(std::string_view path) {
  if (fs::path(path).parent_path() == "lm") return level_of(home_of(path));
  int level = std::ssize(folders) - 1;
  while (level >= 0 && !path.starts_with(folders[level])) --level;
  return level;
}

/// The level that `#include <pullback/HEADER>` reaches. A header that this does not know is above every folder.
int level_of_header(std::string_view header) {
  if (header == "config.h") return level_of("core/");
  if (header == "ops.h" || header == "pullback.h") return level_of("ops/");
  if (header == "pointwise.h") return level_of("backends/cpu/");
  if (header == "c_api.h") return level_of("bindings/");
  if (header.starts_with("cli/")) return level_of("tools/");
  return level_of(header) < 0 ? static_cast<int>(folders.size()) : level_of(header);
}

/// The lines of `source` that include what its level may not use, or that go round the rule with a relative path.
std::string forbidden_includes(int level, const std::string& source) {
  constexpr std::string_view ours = "pullback/";
  std::string found;
  std::istringstream lines(source);
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with("#include ")) continue;
    const std::size_t begin = line.find_first_of("<\"") + 1;
    const std::string name = line.substr(begin, line.find_first_of(">\"", begin) - begin);
    if (name.starts_with("..") || (name.starts_with(ours) && level_of_header(name.substr(ours.size())) > level)) {
      found += line + '\n';
    }
  }
  return found;
}

}  // namespace

TEST_CASE("each folder uses only those above it") {
  for (const fs::path root : {"src/pullback", "bindings", "tools"}) {
    for (const fs::path& file : fs::recursive_directory_iterator(root)) {
      const fs::path kind = file.extension();
      if (kind != ".h" && kind != ".cpp" && kind != ".cuh" && kind != ".cu") continue;
      const std::string name = root == "src/pullback" ? file.lexically_relative(root) : file;
      const int level = name == "pullback.h" || name == "pointwise.h" ? level_of_header(name) : level_of(name);
      CAPTURE(name);
      REQUIRE_MESSAGE(level >= 0, "a new folder needs a place in the order, and a header of lm/ a source in one");
      CHECK_EQ(forbidden_includes(level, read_file(file)), "");
    }
  }
}

TEST_CASE("an include against the order of the folders is found") {
  const int level = level_of("backends/cpu/norm.cpp");
  CHECK(forbidden_includes(level, "#include <pullback/ops/norm.h>\n#include <vector>\n").empty());
  for (const char* name : {"<pullback/backends/cuda/gemm.h>", "\"pullback/nn/module.h\"", "\"../../io/file.h\"",
                           "<pullback/cli/print.h>", "<pullback/other/thing.h>"}) {
    const std::string line = text("#include ", name, '\n');
    CHECK_EQ(forbidden_includes(level, line), line);
  }
}

TEST_CASE("a public header of lm/ has the level of its source") {
  const std::string line = "#include <pullback/lm/dataset.h>\n";
  CHECK_EQ(forbidden_includes(level_of("lm/decoder.h"), line), line);
  CHECK_EQ(forbidden_includes(level_of("lm/hub/shards.cpp"), line), line);
  CHECK_EQ(forbidden_includes(level_of("lm/data/loader.h"), line), "");
  CHECK_EQ(level_of("lm/no_source.h"), -1);
}

TEST_CASE("a folder's files have at most 32 names, but for those that hold one for each op") {
  std::map<fs::path, std::set<fs::path>> names;  // a header and its source are one
  for (const fs::path& file : fs::recursive_directory_iterator("src/pullback")) {
    if (fs::is_regular_file(file)) names[file.parent_path()].insert(file.stem());
  }
  for (const auto& [folder, stems] : names) {
    if (folder.filename() != "ops" && folder.filename() != "cpu") CHECK_MESSAGE(stems.size() <= 32, folder.string());
  }
}
