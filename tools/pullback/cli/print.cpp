#include <fmt/format.h>
#include <pullback/cli/print.h>

#include <cstdio>
#include <nlohmann/json.hpp>

namespace pb::cli {

void print_line(std::string_view line) {
  std::fwrite(line.data(), 1, line.size(), stdout);
  std::fputc('\n', stdout);
  require(std::fflush(stdout) == 0 && std::ferror(stdout) == 0, "cannot write to standard output");
}

std::string printable(std::string_view raw) {
  constexpr std::string_view digits = "0123456789abcdef";
  std::string shown;
  for (const char c : raw) {
    const auto code = static_cast<unsigned char>(c);
    if ((code < 0x20 && c != '\n' && c != '\t') || code == 0x7F) {
      shown += text("\\x", digits[code / 16], digits[code % 16]);
    } else {
      shown += c;
    }
  }
  return shown;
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
    return nlohmann::json(value).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  };
  std::vector<std::string> members;
  members.reserve(object.size());
  for (const auto& [key, value] : object) members.push_back(text(encode(key), ": ", std::visit(encode, value)));
  return text('{', comma_separated(members), '}');
}

}  // namespace pb::cli
