// The list of installed headers is whole: it holds what the manual and the examples name, and what those include.
#include <fnmatch.h>
#include <pullback/io/file.h>

#include <map>
#include <set>
#include <sstream>

#include "testing.h"

using namespace pb;
namespace fs = std::filesystem;

namespace {

using Names = std::set<std::string>;

/// The library's headers, by their paths below pullback/.
std::map<std::string, fs::path> all_headers() {
  std::map<std::string, fs::path> headers;
  for (const char* root : {"src/pullback", "tools/pullback"}) {
    for (const fs::path& file : fs::recursive_directory_iterator(root)) {
      if (file.extension() == ".h" || file.extension() == ".cuh") headers[file.lexically_relative(root)] = file;
    }
  }
  return headers;
}

Names public_headers() {
  const auto headers = all_headers();
  Names listed;
  std::istringstream lines(read_file("cmake/public_headers.txt"));
  for (std::string pattern; std::getline(lines, pattern);) {
    if (pattern.empty() || pattern.starts_with('#')) continue;
    const std::size_t before = listed.size();
    for (const auto& [name, file] : headers) {
      if (fnmatch(pattern.c_str(), name.c_str(), FNM_PATHNAME) == 0) listed.insert(name);
    }
    CHECK_MESSAGE(listed.size() > before, pattern, " adds no header to the list");
  }
  return listed;
}

/// The words of `prose` that name one of the library's headers, by the end of its path, but none that is `listed`.
std::string unlisted_names(std::string prose, const Names& listed) {
  static const auto headers = all_headers();
  for (char& c : prose) {
    if (std::isalnum(static_cast<unsigned char>(c)) == 0 && c != '_' && c != '/' && c != '.') c = ' ';
  }
  std::string found;
  std::istringstream words(prose);
  for (std::string word; words >> word;) {
    if (word.ends_with('.')) word.pop_back();
    if (!word.ends_with(".h") && !word.ends_with(".cuh")) continue;
    const auto is_named = [&](const std::string& name) { return ("/pullback/" + name).ends_with('/' + word); };
    const bool is_ours = std::ranges::any_of(headers, [&](const auto& header) { return is_named(header.first); });
    if (is_ours && std::ranges::none_of(listed, is_named)) found += word + '\n';
  }
  return found;
}

}  // namespace

TEST_CASE("a public header includes only public headers") {
  const Names listed = public_headers();
  for (const auto& [name, file] : all_headers()) {
    if (!listed.contains(name)) continue;
    INFO(file.string());
    std::string includes;
    std::istringstream lines(read_file(file));
    for (std::string line; std::getline(lines, line);) includes += line.starts_with("#include ") ? line : "";
    CHECK_EQ(unlisted_names(includes, listed), "");
  }
}

TEST_CASE("every header that the manual or an example names is public") {
  const Names listed = public_headers(), about_internals{"docs/adding-a-family.md", "docs/kernels.md"};
  std::vector<fs::path> files{"README.md"};
  for (const char* root : {"docs", "examples"}) {
    for (const fs::path& file : fs::recursive_directory_iterator(root)) {
      if (Names{".md", ".h", ".cpp", ".cu"}.contains(file.extension())) files.push_back(file);
    }
  }
  for (const fs::path& file : files) {
    INFO(file.string());
    if (!about_internals.contains(file)) CHECK_EQ(unlisted_names(read_file(file), listed), "");
  }
}

TEST_CASE("a header that is not public is found, however it is named") {
  CHECK_EQ(unlisted_names("#include <pullback/core/capture.h>\nSee `tape.h`, `stdio.h` and nn/launcher.h.",
                          public_headers()),
           "pullback/core/capture.h\nnn/launcher.h\n");
}
