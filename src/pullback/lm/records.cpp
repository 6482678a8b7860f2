#include <pullback/lm/jinja/json.h>
#include <pullback/lm/jinja/strings.h>
#include <pullback/lm/records.h>
#include <pullback/lm/text_pieces.h>

#include <algorithm>

namespace pb::lm {

using namespace jinja;

/// Recognises the form of one object. Null fields count as absent, and keys may be in any case.
class RecordParser {
 public:
  explicit RecordParser(Value object) : object_(std::move(object)) {
    if (!object_.is(Kind::object)) {
      fail<InputError>("expected an object such as {\"messages\": [...]}, got ", object_.description());
    }
  }

  /// The richer forms come first, since published sets often carry a `prompt` or a `text` beside them.
  Record parse() const {
    for (const char* key : {"messages", "conversations"}) {
      if (has(key)) return {.chat = chat({field(key)})};
    }
    if (has("instruction") && (has("output") || !has("text"))) {
      const std::string input = has("input") ? string("input") : "";
      Chat exchange = chat({});
      exchange.add("user", string("instruction") + (input.empty() ? "" : "\n\n" + input));
      exchange.add("assistant", string("output"));
      return {.chat = std::move(exchange)};
    }
    if (has("completion") || (has("prompt") && !has("text"))) {
      if (field("prompt").is(Kind::list) && field("completion").is(Kind::list)) {
        return {.chat = chat({field("prompt"), field("completion")})};
      }
      return {.prompt = string("prompt"), .completion = string("completion")};
    }
    if (has("text")) return {.completion = string("text")};

    std::vector<std::string> keys;
    for (const auto& [key, value] : object_.as_object()) {
      if (keys.size() < 8) keys.push_back(excerpt(key) + (value.is_absent() ? " (null)" : ""));
    }
    fail<InputError>("expected \"messages\", \"conversations\", \"instruction\" and \"output\", \"prompt\" and ",
                     "\"completion\", or \"text\"; got ", keys.empty() ? "no keys" : comma_separated(keys));
  }

 private:
  Value field(std::string_view name) const { return in_any_case(object_, name); }
  bool has(std::string_view name) const { return !field(name).is_absent(); }

  std::string string(std::string_view name) const {
    const Value value = field(name);
    require<InputError>(!value.is(Kind::undefined), "\"", name, "\" is missing");
    if (!value.is(Kind::string)) fail<InputError>("\"", name, "\" must be a string, got ", value.description());
    return value.as_string();
  }

  Chat chat(const List& message_lists) const {
    Chat chat;
    for (const Value& messages : message_lists) chat.add_messages(messages);
    require<InputError>(message_lists.empty() || chat.size() > 0, "the list of messages is empty");
    if (field("system").truthy() && (chat.size() == 0 || chat.role(0) != "system")) {
      const Value content = field("system").is(Kind::list) ? field("system") : Value(string("system"));
      chat.add_messages(Value(List{Value(Members{{"role", Value(std::string("system"))}, {"content", content}})}));
      std::rotate(chat.messages_.begin(), chat.messages_.end() - 1, chat.messages_.end());
      std::rotate(chat.trained_.begin(), chat.trained_.end() - 1, chat.trained_.end());
    }
    chat.set_context(field("tools"), field("chat_template_kwargs"));
    return chat;
  }

  Value object_;
};

namespace {

constexpr std::size_t faults_shown = 5;

/// Cuts a file into the texts of its objects, and counts lines.
class Splitter {
 public:
  explicit Splitter(std::string_view text) : rest_(text) {
    skip_space();
    // An object whose first line breaks off where more must follow was written with indentation.
    const std::string_view first_line = strip_right(rest_.substr(0, rest_.find('\n')));
    indented_ = first_line.starts_with('{') && strip_right(first_line, "{[,:") != first_line &&
                value_length() >= first_line.size();
    in_array_ = rest_.starts_with('[');
    if (in_array_) take(1);
  }

  std::size_t line() const { return line_; }
  /// Whether a fault leaves the start of the next object unknown.
  bool spans_lines() const { return in_array_ || indented_; }

  /// Moves to the next object, if there is one.
  bool advance() {
    skip_space();
    if (!in_array_) return !rest_.empty();
    if (std::exchange(started_, true) && !rest_.empty() && !rest_.starts_with(']')) {
      require<InputError>(take(1) == ",", "expected a comma between the items of the JSON array");
      skip_space();
    }
    require<InputError>(!rest_.empty(), "the file ends inside its JSON array");
    if (!rest_.starts_with(']')) return true;
    take(1);
    skip_space();
    require<InputError>(rest_.empty(), "there is more after the JSON array; write one object on each line");
    return false;
  }

  std::string_view take_object() { return take(spans_lines() ? value_length() : rest_.find('\n')); }

 private:
  std::string_view take(std::size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    line_ += std::count(taken.begin(), taken.end(), '\n');
    return taken;
  }

  /// Files that were joined end to end have byte-order marks inside.
  void skip_space() {
    do take(rest_.size() - strip_left(rest_).size());
    while (rest_.starts_with("\xEF\xBB\xBF") && !take(3).empty());
  }

  std::size_t value_length() const {
    std::ptrdiff_t depth = 0;
    bool quoted = false;
    for (std::size_t at = 0; at < rest_.size(); ++at) {
      const char c = rest_[at];
      if (c == '"') {
        quoted = !quoted;
      } else if (quoted) {
        at += c == '\\' ? 1 : 0;
      } else if (c == '{' || c == '[') {
        ++depth;
      } else if (c == '}' || c == ']' || (c == ',' && depth == 0)) {
        if (--depth <= 0) return depth == 0 ? at + 1 : at;
      }
    }
    return rest_.size();
  }

  std::string_view rest_;
  std::size_t line_ = 1;
  bool in_array_ = false, indented_ = false, started_ = false;
};

void refuse_other_formats(std::string_view text, const std::string& source) {
  text = strip_left(text);
  const std::string_view first_line = text.substr(0, text.find('\n'));
  if (text.empty() || text[0] == '{' || text[0] == '[') return;
  const std::string name = ascii_lower(source);
  const bool named_table = name.ends_with(".csv") || name.ends_with(".tsv");
  // JSON under a comment or a Markdown fence, which the parser names.
  if (!named_table && (text.find("\n{") != text.npos || text.substr(first_line.size()).starts_with("\n["))) return;
  const bool table = named_table || first_line.find_first_of(",;\t") != text.npos;
  fail<InputError>(source, ": it is not JSON Lines: it starts with ", excerpt(first_line),
                   table ? "\n  if it is a CSV table, write each row as an object, as pandas does with "
                           "`read_csv(IN).to_json(OUT, orient=\"records\", lines=True)`"
                         : "\n  write one object on each line, such as {\"text\": \"...\"}");
}

}  // namespace

bool Records::has_chats() const {
  return std::ranges::any_of(items, [](const Record& record) { return record.chat.has_value(); });
}

Records read_records(const std::filesystem::path& path) {
  // Another format, or a line without end, is refused before the rest is read.
  std::string all;
  std::size_t line_start = 0;
  std::optional<bool> is_array;
  decode_file(path, [&](std::string_view piece) {
    if (const std::size_t end = piece.rfind('\n'); end != piece.npos) line_start = all.size() + end + 1;
    all += piece;
    if (!is_array && !strip_left(piece).empty()) {
      refuse_other_formats(all, path.string());
      is_array = strip_left(all).starts_with('[');
    }
    if (is_array != true && all.size() - line_start > max_bytes) {
      fail<InputError>(path.string(), ": line ", std::ranges::count(all, '\n') + 1, ": it is longer than ",
                       max_bytes >> 20, " MiB");
    }
  });
  return parse_records(all, path.string());
}

Records parse_records(std::string_view text, std::string source) {
  refuse_other_formats(text, source);
  Records records{std::move(source), {}};
  const auto name = std::make_shared<const std::string>(records.source);
  Splitter splitter(text);
  std::string faults;
  for (std::size_t count = 0; count < faults_shown;) {
    std::size_t line = 0;
    try {
      if (!splitter.advance()) break;
      line = splitter.line();
      records.items.push_back(RecordParser(parse_json(splitter.take_object())).parse());
      records.items.back().line = line;
      records.items.back().source = name;
    } catch (const InputError& error) {
      faults += pb::text(count++ > 0 ? "\n" : "", records.source, ": line ", line > 0 ? line : splitter.line(),
                         splitter.spans_lines() && line > 0 ? pb::text(", item ", records.items.size() + 1) : "", ": ",
                         error.what());
      if (splitter.spans_lines()) break;
    }
  }
  require<InputError>(faults.empty(), faults);
  require<InputError>(!records.items.empty(), records.source, ": the file holds no examples");
  return records;
}

}  // namespace pb::lm
