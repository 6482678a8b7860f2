#include <pullback/lm/chat/jinja/lexer.h>
#include <pullback/lm/text/strings.h>
#include <pullback/lm/text/unicode.h>

#include <algorithm>
#include <charconv>

namespace pb::lm::jinja {
namespace {

constexpr std::size_t max_name = 128;

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }

/// The size of the block tag that starts `source`, up to its "%}" or "-%}", if it holds only `word`. Otherwise 0.
std::size_t tag_size(std::string_view source, std::string_view word) {
  if (!source.starts_with("{%")) return 0;
  std::string_view rest = strip_left(source.substr(source.starts_with("{%-") || source.starts_with("{%+") ? 3 : 2));
  if (!rest.starts_with(word)) return 0;
  rest = strip_left(rest.substr(word.size()));
  return rest.starts_with("%}") || rest.starts_with("-%}") ? source.size() - rest.size() : 0;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : rest_(source) {}

  std::vector<Lexeme> run() {
    while (!rest_.empty()) {
      plain_text();
      if (rest_.starts_with("{#")) {
        comment();
      } else if (const std::size_t size = tag_size(rest_, "raw")) {
        raw(size);
      } else if (!rest_.empty()) {
        tag();
      }
    }
    emit(Type::end, "the end of the template");
    return std::move(lexemes_);
  }

 private:
  char peek(std::size_t at = 0) const { return at < rest_.size() ? rest_[at] : '\0'; }
  using Type = Lexeme::Type;

  void emit(Type type, std::string_view spelling) { lexemes_.push_back({type, std::string(spelling), line_}); }
  void skip_space() { take(rest_.size() - strip_left(rest_).size()); }

  std::string_view take(std::size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    line_ += static_cast<int>(std::count(taken.begin(), taken.end(), '\n'));
    if (!taken.empty()) line_starts_ = taken.back() == '\n';
    return taken;
  }

  void plain_text() {
    std::size_t end = rest_.find('{');
    while (end != npos && peek(end + 1) != '{' && peek(end + 1) != '%' && peek(end + 1) != '#') {
      end = rest_.find('{', end + 1);
    }
    text_before(end);
  }

  /// Takes the text up to the tag at `end`, less the whitespace that goes with the tag.
  void text_before(std::size_t end) {
    std::string_view kept = rest_.substr(0, end);
    if (end != npos && peek(end + 2) == '-') {
      kept = strip_right(kept);
    } else if (end != npos && peek(end + 2) != '+' && peek(end + 1) != '{') {
      const std::size_t last_line = kept.rfind('\n') + 1;
      if ((last_line > 0 || line_starts_) && strip_left(kept.substr(last_line)).empty())
        kept = kept.substr(0, last_line);
    }
    if (!kept.empty()) emit(Type::text, kept);
    take(end);
  }

  void open() { take(peek(2) == '-' || peek(2) == '+' ? 3 : 2); }

  /// Takes the end of a tag, such as "-%}", and the whitespace that goes with it.
  bool close(std::string_view mark) {
    const bool block = mark != "}}";
    const char sign = peek() == '-' || (block && peek() == '+') ? peek() : '\0';
    if (!rest_.substr(sign != 0 ? 1 : 0).starts_with(mark)) return false;
    take(sign != 0 ? 3 : 2);
    if (sign == '-') skip_space();
    if (sign == 0 && block && peek() == '\n') take(1);
    return true;
  }

  void raw(std::size_t size) {
    take(size);
    if (take(peek() == '-' ? 3 : 2) == "-%}") skip_space();
    std::size_t end = rest_.find("{%");
    while (end != npos && tag_size(rest_.substr(end), "endraw") == 0) end = rest_.find("{%", end + 2);
    require<InputError>(end != npos, "line ", line_, ": {% raw %} is never closed");
    text_before(end);
    take(tag_size(rest_, "endraw"));
    close("%}");
  }

  void comment() {
    open();
    const std::size_t end = rest_.find("#}");
    require<InputError>(end != npos, "line ", line_, ": a comment is never closed");
    take(end > 0 && (peek(end - 1) == '-' || peek(end - 1) == '+') ? end - 1 : end);
    close("#}");
  }

  void tag() {
    const bool block = peek(1) == '%';
    const std::string_view mark = block ? "%}" : "}}";
    const int first_line = line_;
    emit(block ? Type::open_block : Type::open_output, rest_.substr(0, 2));
    open();
    for (int braces = 0;;) {
      skip_space();
      require<InputError>(!rest_.empty(), "line ", first_line, ": a tag is never closed with ", mark);
      if (const int line = line_; braces <= 0 && close(mark)) {
        lexemes_.push_back({Type::close, std::string(mark), line});
        return;
      }
      braces += peek() == '{' ? 1 : peek() == '}' ? -1 : 0;
      word();
    }
  }

  void word() {
    std::size_t end = 0;
    const auto digits = [&] {
      while (is_digit(peek(end)) || (peek(end) == '_' && is_digit(peek(end + 1)))) ++end;
    };
    if (is_letter(peek())) {
      while (is_letter(peek(end)) || is_digit(peek(end))) ++end;
      require<InputError>(end <= max_name, "line ", line_, ": a name is longer than ", max_name, " letters");
      emit(Type::name, take(end));
    } else if (is_digit(peek())) {
      digits();
      if (lexemes_.back().spelling != "." && peek(end) == '.' && is_digit(peek(end + 1))) ++end;
      digits();
      const std::size_t exponent = end + (peek(end + 1) == '-' || peek(end + 1) == '+' ? 2 : 1);
      if ((peek(end) == 'e' || peek(end) == 'E') && is_digit(peek(exponent))) end = exponent;
      digits();
      emit(Type::number, take(end));
    } else if (peek() == '"' || peek() == '\'') {
      string();
    } else {
      const std::string_view two = rest_.substr(0, 2);
      const bool pair = two == "==" || two == "!=" || two == "<=" || two == ">=" || two == "//" || two == "**";
      emit(Type::symbol, take(pair ? 2 : first_char(rest_).bytes));
    }
  }

  void string() {
    Lexeme lexeme{Type::string, {}, line_};
    for (const char mark = take(1)[0]; peek() != mark;) {
      require<InputError>(!rest_.empty(), "line ", lexeme.line, ": a string is never closed");
      if (const char c = take(1)[0]; c == '\\') {
        escape(lexeme.spelling);
      } else {
        lexeme.spelling += c;
      }
    }
    take(1);
    lexemes_.push_back(std::move(lexeme));
  }

  void escape(std::string& out) {
    constexpr std::string_view letters = "\\'\"abfnrtv", meanings = "\\'\"\a\b\f\n\r\t\v";
    const char c = peek();
    std::uint32_t code = 0;
    if (const std::size_t at = letters.find(c); at != npos) {
      out += meanings[at];
      take(1);
    } else if (c == '\n') {
      take(1);
    } else if (c >= '0' && c <= '7') {
      const std::string_view octal = rest_.substr(0, 3);
      take(std::from_chars(octal.data(), octal.data() + octal.size(), code, 8).ptr - octal.data());
      append_utf8(out, code);
    } else if (c == 'x' || c == 'u' || c == 'U' || c == 'N') {
      const std::ptrdiff_t length = c == 'x' ? 2 : c == 'u' ? 4 : 8;
      const std::string_view hex = take(1 + length).substr(1);
      const bool whole = std::from_chars(hex.data(), hex.data() + hex.size(), code, 16).ptr - hex.data() == length;
      require<InputError>(c != 'N' && whole && code < 0x110000 && (code < 0xD800 || code >= 0xE000), "line ", line_,
                          ": this \\", c, " escape is not supported");
      append_utf8(out, code);
    } else {
      out += '\\';
    }
  }

  std::string_view rest_;
  std::vector<Lexeme> lexemes_;
  int line_ = 1;
  bool line_starts_ = true;
};

}  // namespace

std::vector<Lexeme> lex(std::string_view source) {
  std::string lines;
  for (std::size_t at = 0; at < source.size(); ++at) {
    if (source.substr(at, 2) != "\r\n") lines += source[at] == '\r' ? '\n' : source[at];
  }
  if (lines.ends_with('\n')) lines.pop_back();
  return Lexer(lines).run();
}

}  // namespace pb::lm::jinja
