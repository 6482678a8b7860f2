// How version 0.1 read data. Only the runs that it began use this, since their fingerprints depend on every token.
#include <pullback/lm/chat/message_parts.h>
#include <pullback/lm/run/run_data.h>
#include <pullback/lm/text/data_files.h>
#include <pullback/lm/text/input_file.h>
#include <pullback/lm/text/json.h>
#include <pullback/lm/text/naming.h>
#include <pullback/lm/text/rows.h>
#include <pullback/lm/text/strings.h>
#include <pullback/lm/tokenizer/settled_tokens.h>

#include <algorithm>

namespace pb::lm {

namespace fs = std::filesystem;
using namespace jinja;

class ReleasedParser final : public RowSink {
 public:
  explicit ReleasedParser(Records& records)
      : records_(records), file_(std::make_shared<const std::string>(records.source)) {}

  bool row(const Value& value, RowPlace place) override {
    object_ = value;
    Record& record = records_.items.emplace_back(naming(text("line ", place.line), [&] { return parse(); }));
    record.line = place.line;
    record.source = file_;
    return true;
  }
  bool fault(std::string_view cause, RowPlace place) override { fail<InputError>("line ", place.line, ": ", cause); }

 private:
  Value field(std::string_view name) const { return in_any_case(object_, name); }
  bool has(std::string_view name) const { return !field(name).is_absent(); }
  static Value message(const char* role, const Value& content) {
    return Value(Members{{"role", Value(std::string(role))}, {"content", content}});
  }

  Record parse() const {
    if (has("messages") || has("conversations")) {
      return chat(field(has("messages") ? "messages" : "conversations").as_list());
    }
    if (has("instruction") && (has("output") || !has("text"))) {
      const std::string input = has("input") ? field("input").as_string() : "";
      const Value question(field("instruction").as_string() + (input.empty() ? "" : "\n\n" + input));
      return chat({message("user", question), message("assistant", field("output"))});
    }
    if (!has("completion") && has("text")) return {.completion = field("text").as_string()};
    if (!field("prompt").is(Kind::list)) {
      return {.prompt = field("prompt").as_string(), .completion = field("completion").as_string()};
    }
    List messages = field("prompt").as_list();
    std::ranges::copy(field("completion").iterate(), std::back_inserter(messages));
    return chat(messages);
  }

  /// Flags mean nothing, calls stay as they are written, and the content beside them is "" if it is absent.
  static Value standard_message(const Value& given) {
    const std::string_view role_key = in_any_case(given, "role").is_absent() ? "from" : "role",
                           content_key = in_any_case(given, "content").is_absent() ? "value" : "content";
    const std::string role = standard_role(in_any_case(given, role_key));
    const Value calls = in_any_case(given, "tool_calls"), content = in_any_case(given, content_key);
    Members members{{"role", Value(role)},
                    {"content", calls.truthy() && !content.truthy()
                                    ? Value(std::string())
                                    : standard_content(content, role == "tool" || role == "ipython")}};
    for (const auto& [key, value] : given.as_object()) {
      const std::string name = ascii_lower(key);
      if (value.is_absent() || name == role_key || name == content_key || name == "tool_calls") continue;
      members.emplace_back(key, value);
    }
    if (calls.truthy()) members.emplace_back("tool_calls", calls);
    return Value(std::move(members));
  }

  Record chat(const List& messages) const {
    Chat chat;
    std::ranges::transform(messages, std::back_inserter(chat.messages_), standard_message);
    if (field("system").truthy() && (chat.size() == 0 || chat.role(0) != "system")) {
      chat.messages_.insert(chat.messages_.begin(), standard_message(message("system", field("system"))));
    }
    chat.trained_.assign(chat.size(), true);
    chat.set_context(field("tools"), field("chat_template_kwargs"));
    return {.chat = std::move(chat)};
  }

  Records& records_;
  std::shared_ptr<const std::string> file_;
  Value object_;
};

namespace {

constexpr const char* kept_reading = ": read as by pullback 0.1, which began this run";

/// Without a character that the start or the end cuts in two, if whole ones elsewhere show the text to be UTF-8.
TextSource released_text(InputFile& file) {
  return [&file, decoder = TextDecoder(), started = false, cut = false, is_ascii = true]() mutable {
    std::string piece;
    while (piece.empty() && !file.peek().empty()) {
      std::string bytes = file.read();
      for (int i = 0; !started && i < 3 && (bytes[0] & 0xC0) == 0x80; ++i, cut = true) bytes.erase(0, 1);
      started = true;
      piece = decoder.push(bytes);
      is_ascii &= count_chars(piece) == piece.size();
    }
    if (piece.empty() && is_ascii) {
      require<InputError>(!cut, "line 1 is not UTF-8");
      decoder.finish();
    }
    return piece;
  };
}

/// Why the file was passed over, or nothing.
std::string why_skipped(const fs::path& path) {
  try {
    InputFile file(path);
    if (file.is_compressed() || kind_by_name(path) == FileKind::csv) return "it is compressed, or a table";
    for (const TextSource more = released_text(file); !more().empty();) continue;
    return "";
  } catch (const InputError& error) {
    return error.what();
  }
}

Example untrained(std::vector<Token> ids) {
  std::vector<bool> trained(ids.size(), false);
  return {std::move(ids), std::move(trained)};
}

std::size_t shared_tokens(const Example& example, const std::vector<Token>& prompt) {
  return std::ranges::mismatch(example.ids, prompt).in1 - example.ids.begin();
}

void train_after(Example& example, const std::vector<Token>& prompt, std::size_t end) {
  end = std::min(end, example.ids.size());
  for (std::size_t t = std::max<std::size_t>(shared_tokens(example, prompt), 1); t < end; ++t)
    example.trained[t] = true;
}

std::vector<Example> examples_of(const Record& record, const Tokenizer& tokenizer,
                                 const std::optional<ChatTemplate>& chat_template, std::size_t max_tokens) {
  if (!record.chat) {
    std::vector<Token> ids = tokenizer.encode(record.prompt + record.completion);
    if (record.completion.empty() || ids.empty() || ids.back() != tokenizer.end_of_text()) {
      ids.push_back(tokenizer.end_of_text());
    }
    Example example = untrained(std::move(ids));
    train_after(example, tokenizer.encode(record.prompt), example.ids.size());
    return {example};
  }

  if (!chat_template) fail<InputError>("it is a chat, but the model has no chat template");
  const Chat& chat = *record.chat;
  const auto render = [&](std::size_t count, bool prompted) {
    return chat_template->render(chat.first(count), prompted);
  };
  std::size_t end = chat.size();
  while (end > 0 && !chat.is_trained(end - 1)) --end;
  if (end == 0) return {};
  const std::string whole_text = render(end, false);
  Example whole = untrained(tokenizer.encode(whole_text, TextKind::chat));
  std::vector<Example> examples;
  GrowingChat growing(tokenizer);
  for (std::size_t turn = 0; turn < end; ++turn) {
    if (!chat.is_trained(turn)) continue;
    const std::vector<Token> prompt = growing.encode(render(turn, true));
    if (shared_tokens(whole, prompt) >= max_tokens) break;
    const std::string full = render(turn + 1, false);
    Example& example =
        whole_text.starts_with(full) ? whole : examples.emplace_back(untrained(tokenizer.encode(full, TextKind::chat)));
    train_after(example, prompt, growing.encode(strip_right(full)).size());
  }
  examples.push_back(std::move(whole));
  return examples;
}

}  // namespace

DataNotes read_released_documents(const DataSource& source, DocumentSink& documents) {
  DataNotes notes;
  for (const std::string& path : source.paths) {
    std::error_code ignored;
    const bool is_folder = fs::is_directory(path, ignored);
    for (const fs::path& name : is_folder ? list_files(path, source.left_out, false) : std::vector<fs::path>{path}) {
      if (const std::string why = is_folder ? why_skipped(name) : ""; !why.empty()) {
        notes.skipped.push_back(text(name.native(), ": ", why));
        continue;
      }
      naming(name.native(), [&] {
        InputFile file(name);
        documents.add_document(released_text(file));
      });
    }
    notes.forms.push_back(path + kept_reading);
  }
  return notes;
}

Records read_released_records(const std::string& path) {
  Records records{path, {}, {.forms = {path + kept_reading}}};
  ReleasedParser parser(records);
  naming(path, [&] {
    InputFile file(path);
    read_json_rows(text_of(file), parser);
  });
  return records;
}

ReleasedExamples released_examples(const Records& records, const Tokenizer& tokenizer,
                                   const std::optional<ChatTemplate>& chat_template, Index max_tokens) {
  const auto released = chat_template ? std::optional(chat_template->as_released()) : std::nullopt;
  std::vector<Example> examples;
  std::vector<std::size_t> lines;
  for (const Record& record : records.items) {
    const auto make = [&] { return examples_of(record, tokenizer, released, max_tokens); };
    for (Example& example : naming(record.place(), make)) {
      example.ids.resize(std::min(std::ssize(example.ids), max_tokens));
      example.trained.resize(example.ids.size());
      if (std::count(example.trained.begin(), example.trained.end(), true) == 0) continue;
      examples.push_back(std::move(example));
      lines.push_back(record.line);
    }
  }
  return {std::move(examples), std::move(lines)};
}

}  // namespace pb::lm
