// The manual is current: its list of ops, which this file writes, and its links.
#include <pullback/core/registry.h>

#include <map>

#include "tools/process.h"

using namespace pb;
using namespace pb::testing;
namespace fs = std::filesystem;

namespace {

Words lines_of(const std::string& all) {
  Words lines;
  std::istringstream stream(all);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

bool has(const std::string& all, const std::string& part) { return all.find(part) != std::string::npos; }

struct Declaration {
  fs::path header;
  std::string comment;  ///< Indented. Ops that share a template over a function, such as `exp` and `add`, have none.
};

/// By each quoted word on a line that names an op, and by the second column of each table of ops.
std::map<std::string, Declaration> read_declarations() {
  std::map<std::string, Declaration> found;
  for (const char* folder : {"src/pullback/autograd", "src/pullback/ops"}) {
    for (const fs::path& header : fs::directory_iterator(folder)) {
      if (header.extension() != ".h") continue;
      std::string above, of_struct;
      for (const std::string& line : lines_of(read_file(header))) {
        if (line.starts_with("struct ")) of_struct = above;
        if (line.starts_with("///")) {
          above += line == "///" ? "\n" : "   " + line.substr(3) + '\n';
        } else if (!line.starts_with("template ")) {
          above.clear();
        }
        std::string type, name;
        if (line.starts_with("  X(") && std::istringstream(line) >> type >> name)
          found[name.substr(0, name.find(','))] = {header, ""};
        const bool own_struct = line.starts_with("  PB_OP(");
        if (!own_struct && !line.starts_with("PB_") && !has(line, "const char* name = ")) continue;
        std::istringstream parts(line);
        for (std::string word; std::getline(parts, word, '"') && std::getline(parts, word, '"');) {
          found[word] = {header, own_struct ? of_struct : ""};
        }
      }
    }
  }
  return found;
}

/// Adds the defaults to a line of `pullback ops`, and breaks it after commas.
std::string signature(const OpDef& op, std::string line) {
  if (!op.attrs.empty()) {
    const auto defaults = nlohmann::json::parse(AnyOp(op).attrs());
    Words attrs;
    for (const AttrDef& attr : op.attrs) attrs.push_back(attr.name + '=' + defaults.at(attr.name).dump());
    const std::size_t begin = line.find("; ") + 2;
    line.replace(begin, line.find(") -> ") - begin, comma_separated(attrs));
  }
  if (!op.differentiable()) line += "  (no gradient)";

  constexpr std::size_t width = 120;
  const std::string indent(std::string_view(op.name).size(), ' ');
  std::string broken;
  while (line.size() > width) {
    std::size_t end = 0;
    bool in_brackets = false;
    for (std::size_t i = 0; i < width; ++i) {
      in_brackets = line[i] == '[' || (in_brackets && line[i] != ']');
      if (!in_brackets && (line[i] == ',' || line[i] == ';')) end = i + 1;
    }
    if (end == 0) break;
    broken += line.substr(0, end) + '\n';
    line.replace(0, end, indent);
  }
  return broken + line + '\n';
}

std::string ops_page() {
  const Registry registry = builtin_ops();
  const auto declarations = read_declarations();
  std::map<fs::path, std::string> sections;
  for (const std::string& line : lines_of(Process(".", {"ops"}).finish().out)) {
    const OpDef& op = registry.at(line.substr(0, line.find('(')));
    const auto declared = declarations.find(op.name);
    require(declared != declarations.end(), "no header was seen to declare ", op.name);
    sections[declared->second.header] += signature(op, line) + declared->second.comment;
  }
  std::string page = read_file("docs/ops.md");
  page.resize(page.find("\n## ["));  // what comes before the first header's section is written by hand
  for (const auto& [header, ops] : sections) {
    page += text("\n## [", header.filename().string(), "](../", header.string(), ")\n\n```text\n", ops, "```\n");
  }
  return page;
}

/// Whether a heading of `page` has this anchor on GitHub.
bool has_anchor(const fs::path& page, const std::string& wanted) {
  for (const std::string& line : lines_of(read_file(page))) {
    if (!line.starts_with('#')) continue;
    std::string anchor;
    for (const unsigned char c : line.substr(line.find(' ') + 1)) {
      if (c == ' ') anchor += '-';
      if (std::isalnum(c) != 0 || c == '-' || c == '_') anchor += static_cast<char>(std::tolower(c));
    }
    if (anchor == wanted) return true;
  }
  return false;
}

}  // namespace

TEST_CASE("docs/ops.md describes the registry as it is") {
  const std::string page = ops_page();
  // NOLINTNEXTLINE(concurrency-mt-unsafe)
  if (std::getenv("PULLBACK_WRITE_DOCS") != nullptr) write_file("docs/ops.md", page);
  const bool current = read_file("docs/ops.md") == page;
  CHECK_MESSAGE(current, "to rewrite it: PULLBACK_WRITE_DOCS=1 ./run test -tc='docs/ops.md*'");
}

TEST_CASE("the recipe for a family shows Qwen3's file as it is") {
  CHECK(has(read_file("docs/adding-a-family.md"), read_file("src/pullback/lm/families/qwen3.cpp")));
}

TEST_CASE("the README lists every page of the manual, and every link leads to a file and a heading") {
  const std::string readme = read_file("README.md");
  std::vector<fs::path> pages{"README.md"};
  for (const fs::path& page : fs::directory_iterator("docs")) {
    if (page.extension() != ".md") continue;
    pages.push_back(page);
    CHECK_MESSAGE(has(readme, text("](", page.string(), ") |")), page.string());
  }
  for (const fs::path& page : pages) {
    bool in_code = false;
    for (const std::string& line : lines_of(read_file(page))) {
      if (line.starts_with("```")) in_code = !in_code;
      for (std::size_t at = 0; !in_code && (at = line.find("](", at)) != std::string::npos;) {
        at += 2;
        const std::string link = line.substr(at, line.find(')', at) - at);
        if (has(link, "://")) continue;
        INFO(page.string(), " links to ", link);
        const std::size_t hash = link.find('#');
        const fs::path target = hash == 0 ? page : page.parent_path() / link.substr(0, hash);
        REQUIRE(fs::exists(target));
        if (hash != std::string::npos) CHECK(has_anchor(target, link.substr(hash + 1)));
      }
    }
  }
}
