#include <pullback/lm/text/json.h>
#include <pullback/lm/text/rows.h>
#include <pullback/lm/text/strings.h>

#include <algorithm>
#include <optional>

namespace pb::lm {
namespace {

using namespace jinja;

/// The part of a text that is being read, and its line.
class Window {
 public:
  explicit Window(const TextSource& more) : more_(more) {}

  std::size_t line() const { return line_; }

  /// At least `count` bytes, unless the text ends before.
  std::string_view ahead(std::size_t count) {
    while (rest().size() < count && !ended_) {
      if (start_ >= buffer_.size() / 2) buffer_.erase(0, std::exchange(start_, 0));
      const std::string piece = more_();
      ended_ = piece.empty();
      buffer_ += piece;
    }
    return rest();
  }

  /// Without its end. Of a line that is too long, a little more than the limit.
  std::string_view this_line() {
    std::size_t seen = 0, end = std::string_view::npos;
    while (seen <= max_bytes && ahead(seen + 1).size() > seen) {
      end = rest().find('\n', seen);
      if (end != std::string_view::npos) break;
      seen = rest().size();
    }
    return rest().substr(0, end);
  }

  void skip(std::size_t count) {
    line_ += std::ranges::count(rest().substr(0, count), '\n');
    start_ += count;
  }

  bool skip(std::string_view mark) {
    const bool found = ahead(mark.size()).starts_with(mark);
    if (found) skip(mark.size());
    return found;
  }

  /// Whether anything follows. Files that were joined end to end have byte-order marks inside.
  bool skip_space() {
    while (!ahead(1).empty()) {
      const std::size_t space = rest().size() - strip_left(rest()).size();
      skip(space);
      if (space == 0 && !skip("\xEF\xBB\xBF")) return true;
    }
    return false;
  }

 private:
  std::string_view rest() const { return std::string_view(buffer_).substr(start_); }

  const TextSource& more_;
  std::string buffer_;
  std::size_t start_ = 0, line_ = 1;
  bool ended_ = false;
};

/// Gives `rows` the value or the fault. Nothing if they want no more; else whether it was a value.
template <class Parse>
std::optional<bool> hand_over(RowSink& rows, RowPlace place, const Parse& parse) {
  Value value;
  try {
    value = parse();
  } catch (const InputError& error) {
    return rows.fault(error.what(), place) ? std::optional(false) : std::nullopt;
  }
  return rows.row(value, place) ? std::optional(true) : std::nullopt;
}

void read_lines(Window& text, RowSink& rows) {
  while (text.skip_space()) {
    const std::string_view line = text.this_line();
    if (!hand_over(rows, {text.line()}, [&] { return parse_json(line); }) || line.size() > max_bytes) return;
    text.skip(line.size());
  }
}

/// False after a fault, which leaves the start of the next object unknown.
bool read_item(Window& text, RowSink& rows, std::size_t item) {
  const std::string_view all = text.ahead(max_bytes + 1).substr(0, max_bytes + 1);
  std::string_view rest = all;
  if (hand_over(rows, {text.line(), item}, [&] { return take_json(rest); }) != true) return false;
  text.skip(all.size() - rest.size());
  return true;
}

void read_array(Window& text, RowSink& rows) {
  const auto expect = [&](bool ok, const char* cause) {
    if (!ok) rows.fault(cause, {text.line()});
    return ok;
  };
  const auto goes_on = [&] { return expect(text.skip_space(), "the file ends inside its JSON array"); };
  for (std::size_t item = 1; goes_on(); ++item) {
    if (item > 1 && !text.ahead(1).starts_with(']')) {
      if (!expect(text.skip(","), "expected a comma between the items of the JSON array") || !goes_on()) return;
    }
    if (text.skip("]")) {
      expect(!text.skip_space(), "there is more after the JSON array; write one object on each line");
      return;
    }
    if (!read_item(text, rows, item)) return;
  }
}

/// Whether the first object breaks off at the end of its line where more must follow.
bool is_indented(std::string_view line) {
  line = strip_right(line);
  if (!line.starts_with('{') || strip_right(line, "{[,:") == line) return false;
  try {
    take_json(line);
    return false;
  } catch (const InputError&) {
    return true;
  }
}

}  // namespace

void read_json_rows(const TextSource& more, RowSink& rows) {
  Window text(more);
  if (!text.skip_space()) return;
  if (text.skip("[")) {
    read_array(text, rows);
  } else if (is_indented(text.this_line())) {
    std::size_t item = 1;
    while (text.skip_space() && read_item(text, rows, item)) ++item;
  } else {
    read_lines(text, rows);
  }
}

}  // namespace pb::lm
