#include <fmt/format.h>
#include <pullback/cli/print.h>

#include <cstdio>
#include <nlohmann/json.hpp>

namespace pb::cli {

void print_line(std::string_view line) {
  const std::string shown = printable(line) + '\n';
  std::fwrite(shown.data(), 1, shown.size(), stdout);
  require(std::fflush(stdout) == 0 && std::ferror(stdout) == 0, "cannot write to standard output");
}

std::string fixed(double value, int decimals) { return fmt::format("{:.{}f}", value, decimals); }
std::string scientific(double value) { return value == 0 ? "0" : fmt::format("{:.1e}", value); }

void Table::print_header() const {
  std::vector<std::string> titles;
  titles.reserve(columns_.size());
  for (const Column& column : columns_) titles.push_back(column.title);
  print(titles);
}

void Table::print(const std::vector<std::string>& cells) const {
  std::string line;
  std::size_t start = 0;
  for (std::size_t i = 0; i < cells.size(); ++i) {
    if (i > 0) line.resize(std::max(start, line.size() + 1), ' ');
    line += printable(cells[i]);
    start += columns_.at(i).width;
  }
  print_line(line);
}

std::string to_json(const JsonObject& object) {
  const auto encode = [](const auto& value) {
    const auto dump = [json = nlohmann::json(value)](bool ascii) {
      return json.dump(-1, ' ', ascii, nlohmann::json::error_handler_t::replace);
    };
    // JSON lets DEL and the C1 controls stand as they are, unless all that is not ASCII is escaped.
    const std::string plain = dump(false);
    return printable(plain) == plain ? plain : dump(true);
  };
  std::vector<std::string> members;
  members.reserve(object.size());
  for (const auto& [key, value] : object) members.push_back(text(encode(key), ": ", std::visit(encode, value)));
  return text('{', comma_separated(members), '}');
}

}  // namespace pb::cli
