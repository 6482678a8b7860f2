#include <fmt/core.h>
#include <pullback/lm/text/strings.h>
#include <pullback/lm/text/unicode.h>
#include <pullback/lm/text/value.h>
#include <utf8proc.h>

#include <algorithm>
#include <cstring>
#include <vector>

namespace pb::lm::jinja {
namespace {

bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }

utf8proc_category_t category(char32_t code) { return utf8proc_category(static_cast<utf8proc_int32_t>(code)); }

bool is_space(char32_t code) {
  if ((code >= '\t' && code <= '\r') || (code >= 0x1C && code <= ' ') || code == 0x85) return true;
  return category(code) >= UTF8PROC_CATEGORY_ZS && category(code) <= UTF8PROC_CATEGORY_ZP;
}

/// The categories from Zs on are the separators and the controls.
bool is_printable(char32_t code) {
  return code == ' ' || (category(code) != UTF8PROC_CATEGORY_CN && category(code) < UTF8PROC_CATEGORY_ZS);
}

class Stripped {
 public:
  explicit Stripped(std::optional<std::string_view> chars) : spaces_(!chars) {
    for (std::string_view rest = chars.value_or(""); !rest.empty();) codes_.push_back(first_char(take_char(rest)).code);
    std::sort(codes_.begin(), codes_.end());
  }
  bool has(char32_t code) const {
    return spaces_ ? is_space(code) : std::binary_search(codes_.begin(), codes_.end(), code);
  }

 private:
  bool spaces_;
  std::vector<char32_t> codes_;
};

}  // namespace

std::string_view take_char(std::string_view& rest) {
  const std::string_view first = rest.substr(0, first_char(rest).bytes);
  rest.remove_prefix(first.size());
  return first;
}

std::size_t count_chars(std::string_view string) {
  return string.size() - std::count_if(string.begin(), string.end(), is_continuation);
}

std::size_t find_text(std::string_view string, std::string_view part, std::size_t from) {
  if (part.empty()) return from;
  const void* found = memmem(string.data() + from, string.size() - from, part.data(), part.size());
  return found == nullptr ? std::string_view::npos : static_cast<const char*>(found) - string.data();
}

std::string reversed(std::string_view string) {
  std::string backwards(string.size(), ' ');
  while (!string.empty()) {
    const std::string_view c = take_char(string);
    c.copy(backwards.data() + string.size(), c.size());
  }
  return backwards;
}

std::vector<std::string_view> split_lines(std::string_view string) {
  std::vector<std::string_view> lines;
  while (!string.empty()) {
    string.remove_prefix(lines.emplace_back(string.substr(0, string.find_first_of("\r\n"))).size());
    string.remove_prefix(string.starts_with("\r\n") ? 2 : string.empty() ? 0 : 1);
    check_size(0, lines.size());
  }
  return lines;
}

bool starts_with_space(std::string_view string) { return !string.empty() && is_space(first_char(string).code); }

std::string_view strip_left(std::string_view string, std::optional<std::string_view> chars) {
  const Stripped stripped(chars);
  while (!string.empty() && stripped.has(first_char(string).code)) take_char(string);
  return string;
}

std::string_view strip_right(std::string_view string, std::optional<std::string_view> chars) {
  const Stripped stripped(chars);
  while (!string.empty()) {
    std::size_t last = string.size() - 1;
    while (last > 0 && is_continuation(string[last])) --last;
    if (!stripped.has(first_char(string.substr(last)).code)) break;
    string = string.substr(0, last);
  }
  return string;
}

std::string quote(std::string_view string) {
  const char mark = string.find('\'') != string.npos && string.find('"') == string.npos ? '"' : '\'';
  std::string quoted(1, mark);
  while (!string.empty()) {
    const std::string_view c = take_char(string);
    const unsigned code = first_char(c).code;
    if (c[0] == mark || code == '\\') {
      quoted.append("\\").append(c);
    } else if (code == '\n' || code == '\r' || code == '\t') {
      quoted += code == '\n' ? "\\n" : code == '\r' ? "\\r" : "\\t";
    } else if (is_printable(code)) {
      append_utf8(quoted, code);
    } else {
      quoted += code < 0x100     ? fmt::format("\\x{:02x}", code)
                : code < 0x10000 ? fmt::format("\\u{:04x}", code)
                                 : fmt::format("\\U{:08x}", code);
    }
  }
  return quoted + mark;
}

std::string spell_real(double value) {
  std::string spelling = fmt::format("{}", value);  // the shortest, with an exponent outside [1e-4, 1e16)
  if (spelling.find_first_not_of("-0123456789") == std::string::npos) spelling += ".0";
  return spelling;
}

std::string change_case(std::string_view string, bool (*is_capital)(std::string_view before)) {
  std::string changed;
  for (std::string_view before; !string.empty();) {
    const bool capital = is_capital(before);
    before = take_char(string);
    const auto code = static_cast<utf8proc_int32_t>(first_char(before).code);
    if (capital && before == "ß") {
      changed += "SS";
    } else {
      append_utf8(changed, capital ? utf8proc_toupper(code) : utf8proc_tolower(code));
    }
  }
  return changed;
}

std::string upper(std::string_view string) {
  return change_case(string, [](std::string_view) { return true; });
}

std::string lower(std::string_view string) {
  return change_case(string, [](std::string_view) { return false; });
}

std::string ascii_lower(std::string_view string) {
  std::string lower(string);
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

std::string excerpt(std::string_view string) {
  std::string start;
  for (int i = 0; i < 40 && !string.empty(); ++i) start += take_char(string);
  return quote(string.empty() ? start : start + "...");
}

}  // namespace pb::lm::jinja
