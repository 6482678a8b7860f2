#include <pullback/io/printable.h>
#include <pullback/lm/chat/chat_passages.h>
#include <pullback/lm/chat/spelt_chat.h>
#include <pullback/lm/record_dataset.h>
#include <pullback/lm/text/strings.h>
#include <pullback/lm/text/unicode.h>

#include <algorithm>
#include <utility>

namespace pb::lm {
namespace {

/// The examples of one record.
struct Fitted {
  std::vector<Example> examples{};
  bool lost_answer = false;
};

Example untrained(std::vector<Token> ids) {
  std::vector<bool> trained(ids.size(), false);
  return {std::move(ids), std::move(trained)};
}

/// Nothing predicts the first token.
void train(Example& example, std::size_t begin, std::size_t end) {
  for (std::size_t t = std::max<std::size_t>(begin, 1); t < end; ++t) example.trained[t] = true;
}

bool trains_anything(const Example& example) {
  return std::ranges::find(example.trained, true) != example.trained.end();
}

Example part_of(const Example& example, Index begin, Index end) {
  Example part{{example.ids.begin() + begin, example.ids.begin() + end},
               {example.trained.begin() + begin, example.trained.begin() + end}};
  part.trained[0] = false;
  return part;
}

/// The bytes of decoded text up to the end of each token.
std::vector<std::size_t> token_ends(std::span<const Token> ids, const Tokenizer& tokenizer) {
  std::vector<std::size_t> ends;
  for (const Token& token : ids)
    ends.push_back((ends.empty() ? 0 : ends.back()) + tokenizer.decode_part({&token, 1}).size());
  return ends;
}

/// Counts the bytes of `passage.trained` in the text as the tokenizer normalises it, which is what its tokens spell.
/// A tokenizer may add a space after a marker, or swallow some, so each piece is encoded after a little of the text
/// before it.
void normalize(Passage& passage, const Tokenizer& tokenizer) {
  constexpr std::size_t context = 128;  // longer than any marker
  const std::string_view all = passage.text;
  std::size_t done = 0, normalized = 0, start = 0, *last = &start;
  const auto advance = [&](std::size_t& to) {
    std::size_t from = std::max(jinja::strip_right(all.substr(0, done)).size(), context) - context;
    while (from > 0 && (all[from] & 0xC0) == 0x80) --from;
    const auto spelt = [&](std::size_t end) {
      return tokenizer.decode_part(tokenizer.encode(all.substr(from, end - from), TextKind::chat));
    };
    const std::string before = spelt(done), after = spelt(done = std::max(done, to));
    const std::size_t rewritten = before.end() - std::ranges::mismatch(before, after).in1;
    *last = normalized - std::min(normalized, rewritten);
    to = normalized += after.size() - before.size();
    last = &to;
  };
  for (Passage::Trained& part : passage.trained) {
    advance(part.begin);
    advance(part.end);
  }
  std::erase_if(passage.trained, [](const auto& part) { return part.begin >= part.end; });
}

/// A token is trained if any byte of it is, since one may span the end of the prompt and the start of the answer.
void add_passage(Fitted& fitted, Passage passage, const Tokenizer& tokenizer, Index max_tokens) {
  Example example = untrained(tokenizer.encode(passage.text, TextKind::chat));
  if (tokenizer.decode_part(example.ids) != passage.text) normalize(passage, tokenizer);
  const std::vector<std::size_t> ends = token_ends(example.ids, tokenizer);
  const auto token_at = [&](std::size_t byte) {
    return std::min(std::ranges::upper_bound(ends, byte) - ends.begin(), std::ssize(ends) - 1);
  };

  const auto cut =
      std::ranges::find_if(passage.trained, [&](const auto& part) { return token_at(part.end - 1) >= max_tokens; });
  const bool fits = cut == passage.trained.end();
  Index trained_end = 0;
  for (const auto& [begin, end, message] : passage.trained) {
    if (ends.empty() || (!fits && message >= cut->message)) break;
    train(example, token_at(begin), trained_end = token_at(end - 1) + 1);
  }
  fitted.lost_answer |= !fits;
  if (trains_anything(example))
    fitted.examples.push_back(part_of(example, 0, fits ? std::min(std::ssize(ends), max_tokens) : trained_end));
}

Fitted fit_chat(const Chat& chat, const ChatTemplate& chat_template, const Tokenizer& tokenizer, Index max_tokens) {
  Passages passages = find_passages(chat, chat_template, [&](std::string_view text) {
    const std::vector<Token> ids = tokenizer.encode(text, TextKind::chat);
    return std::ssize(ids) <= max_tokens ? text.size() : tokenizer.decode(std::span(ids).first(max_tokens)).size();
  });
  Fitted fitted{.lost_answer = !passages.is_complete};
  for (Passage& passage : passages.items) add_passage(fitted, std::move(passage), tokenizer, max_tokens);
  return fitted;
}

/// The pieces of a long text overlap by one token, so that each is predicted once.
Fitted fit_plain(const Record& record, const Tokenizer& tokenizer, Index max_tokens) {
  const Example whole = completion_example(record.prompt, record.completion, tokenizer);
  const Index size = std::ssize(whole.ids), most = std::min(size, max_tokens);
  if (!trains_anything(whole)) return {};
  if (size > most && !record.prompt.empty()) return {.lost_answer = true};
  Fitted fitted;
  for (Index begin = 0; begin + 1 < size; begin += most - 1)
    fitted.examples.push_back(part_of(whole, begin, std::min(size, begin + most)));
  return fitted;
}

/// The marks do not pass through `clean`, since they may be a terminal's colours.
std::string mark(const Example& example, const Tokenizer& tokenizer, std::string_view open, std::string_view close,
                 std::string (*clean)(std::string_view)) {
  require(example.ids.size() == example.trained.size(), "show_mask: the example has ", example.ids.size(), " ids and ",
          example.trained.size(), " marks");
  Utf8Stream stream;
  std::string shown;
  bool inside = false;
  for (std::size_t t = 0; t < example.ids.size(); ++t) {
    if (std::exchange(inside, example.trained[t]) != example.trained[t]) shown += inside ? open : close;
    const std::span token(&example.ids[t], 1);
    shown += clean(stream.push(t == 0 ? tokenizer.decode(token) : tokenizer.decode_part(token)));
  }
  return text(shown, stream.finish(), inside ? close : "");
}

/// Records that the user is told of together.
struct Mentions {
  static constexpr Index most_named = 20;

  void add(const Record& record) {
    if (++count > most_named) return;
    const bool same_file = count > 1 && record.file() == file && !file.empty();
    places += text(count > 1 ? ", " : "", record.place().substr(same_file ? file.size() + 2 : 0));
    file = record.file();
  }
  std::string sentence(std::string_view what) const {
    return text(count, count == 1 ? " record " : " records ", what, ": ", places,
                count > most_named ? text(" and ", count - most_named, " more") : "");
  }

  Index count = 0;
  std::string places, file;
};

}  // namespace

std::vector<Example> chat_examples(const Chat& chat, const ChatTemplate& chat_template, const Tokenizer& tokenizer,
                                   std::optional<Index> max_tokens) {
  return fit_chat(chat, chat_template, tokenizer, max_tokens.value_or(INT64_MAX)).examples;
}

std::vector<Token> encode_document(std::string_view text, const Tokenizer& tokenizer) {
  std::vector<Token> ids = tokenizer.encode(text);
  if (ids.size() < 2 || ids[0] != ids[1]) return ids;
  if (const std::vector<Token> added = tokenizer.encode(""); !added.empty() && added[0] == ids[0])
    ids.erase(ids.begin());
  return ids;
}

Example completion_example(std::string_view prompt, std::string_view completion, const Tokenizer& tokenizer) {
  std::vector<Token> ids = encode_document(text(prompt, completion), tokenizer);
  if (completion.empty() || ids.empty() || ids.back() != tokenizer.end_of_text())
    ids.push_back(tokenizer.end_of_text());
  // The start is found by comparing tokens, since one may span the end of the prompt and the start of the completion.
  const std::vector<Token> prompt_ids = encode_document(prompt, tokenizer);
  const auto start = std::ranges::mismatch(ids, prompt_ids).in1 - ids.begin();
  Example example = untrained(std::move(ids));
  train(example, start, example.ids.size());
  return example;
}

std::string marked_text(const Example& example, const Tokenizer& tokenizer, std::string_view open,
                        std::string_view close) {
  return mark(example, tokenizer, open, close, [](std::string_view run) { return std::string(run); });
}

std::string show_mask(const Example& example, const Tokenizer& tokenizer, std::string_view open,
                      std::string_view close) {
  return mark(example, tokenizer, open, close, [](std::string_view run) { return printable(run); });
}

RecordDataset::RecordDataset(const Records& records, const Tokenizer& tokenizer,
                             const std::optional<ChatTemplate>& chat_template, std::optional<Index> max_tokens) {
  const Index most = max_tokens.value_or(INT64_MAX);
  require<InputError>(most >= 2, "an example needs room for 2 tokens, got ", most);
  Mentions truncated, split, empty, toolless;
  for (const Record& record : records.items) {
    Fitted fitted;
    try {
      require<InputError>(
          !record.chat || chat_template,
          "it is a chat, but the model has no chat template; give one with --chat-template, such as chatml");
      fitted = record.chat && chat_template ? fit_chat(*record.chat, *chat_template, tokenizer, most)
                                            : fit_plain(record, tokenizer, most);
    } catch (InputError& error) {
      error.wrap(record.place() + ": ");
      throw;
    }
    if (fitted.lost_answer) truncated.add(record);
    if (!fitted.lost_answer && fitted.examples.empty()) empty.add(record);
    if (!record.chat && fitted.examples.size() > 1) split.add(record);
    if (record.chat && chat_template && SpeltChat::drops_tools(*record.chat, *chat_template)) toolless.add(record);
    dropped_ += fitted.examples.empty() ? 1 : 0;
    if (files_.empty() || files_.rbegin()->second != record.file()) files_[std::ssize(examples_)] = record.file();
    lines_.insert(lines_.end(), fitted.examples.size(), record.line);
    std::ranges::move(fitted.examples, std::back_inserter(examples_));
  }

  truncated_ = truncated.count;
  const std::string limit = text("--seq-len ", most - 1);
  if (truncated.count > 0)
    notes_.push_back(truncated.sentence("with an answer left out, since it does not fit " + limit));
  if (split.count > 0) notes_.push_back(split.sentence("of plain text split to fit " + limit));
  if (empty.count > 0) notes_.push_back(empty.sentence("left out, with nothing to train"));
  if (toolless.count > 0)
    notes_.push_back("warning: " + toolless.sentence("with \"tools\" that the template does not write"));
  require<InputError>(!examples_.empty(), records.source, ": no example has anything to train",
                      truncated_ > 0 ? text(" in its first ", most, " tokens; allow longer ones\n  ", notes_[0])
                                     : "; a chat needs a message from the assistant");
}

RecordDataset::RecordDataset(std::vector<Example> examples, std::vector<std::size_t> lines)
    : examples_(std::move(examples)), lines_(std::move(lines)) {
  require(examples_.size() == lines_.size(), "RecordDataset: ", examples_.size(), " examples have ", lines_.size(),
          " lines");
}

Example RecordDataset::at(Index index) const {
  check_index(index);
  return examples_[index];
}

Index RecordDataset::length(Index index) const {
  check_index(index);
  return std::ssize(examples_[index].ids);
}

Index RecordDataset::longest() const {
  Index most = 0;
  for (const Example& example : examples_) most = std::max(most, std::ssize(example.ids));
  return most;
}

std::size_t RecordDataset::line(Index index) const {
  check_index(index);
  return lines_[index];
}

std::string RecordDataset::file(Index index) const {
  check_index(index);
  return files_.size() < 2 ? "" : std::prev(files_.upper_bound(index))->second;
}

std::uint64_t RecordDataset::fingerprint() const {
  std::uint64_t hash = 0;
  for (const Example& example : examples_) {
    std::vector<Token> marked = example.ids;
    for (std::size_t t = 0; t < marked.size(); ++t) marked[t] = example.trained[t] ? ~marked[t] : marked[t];
    marked.insert(marked.end(), {static_cast<Token>(hash), static_cast<Token>(hash >> 32)});
    hash = lm::fingerprint(marked);
  }
  return hash;
}

}  // namespace pb::lm
