#include <pullback/lm/jinja/strings.h>
#include <pullback/lm/record_dataset.h>
#include <pullback/lm/settled_tokens.h>
#include <pullback/lm/unicode.h>

#include <algorithm>
#include <utility>

namespace pb::lm {
namespace {

template <class Sequence>
std::size_t common_prefix(const Sequence& a, const Sequence& b) {
  return std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first - a.begin();
}

Example untrained(std::vector<Token> ids) {
  std::vector<bool> trained(ids.size(), false);
  return {std::move(ids), std::move(trained)};
}

/// The start is found by comparing tokens, since one token may span the end of the prompt and the start of the answer.
void train_after(Example& example, const std::vector<Token>& prompt, std::size_t end) {
  end = std::min(end, example.ids.size());
  for (std::size_t t = std::max<std::size_t>(common_prefix(example.ids, prompt), 1); t < end; ++t) {
    example.trained[t] = true;
  }
}

}  // namespace

std::vector<Example> chat_examples(const Chat& chat, const ChatTemplate& chat_template, const Tokenizer& tokenizer,
                                   std::optional<Index> max_tokens) {
  const auto encode = [&](std::string_view text) { return tokenizer.encode(text, TextKind::chat); };
  std::vector<std::size_t> turns;
  for (std::size_t i = 0; i < chat.size(); ++i) {
    if (chat.role(i) == "assistant") turns.push_back(i);
  }
  if (turns.empty()) return {};

  const std::string whole_text = chat_template.render(chat.first(turns.back() + 1), false);
  Example whole = untrained(encode(whole_text));
  std::vector<Example> examples;
  GrowingChat growing(tokenizer);
  for (const std::size_t turn : turns) {
    try {
      const std::string prompt = chat_template.render(chat.first(turn), true);
      const std::vector<Token> prompt_ids = growing.encode(prompt);
      if (max_tokens && std::cmp_greater_equal(common_prefix(whole.ids, prompt_ids), *max_tokens)) break;
      const std::string full = turn == turns.back() ? whole_text : chat_template.render(chat.first(turn + 1), false);
      if (const std::size_t same = common_prefix(prompt, full); same < prompt.size()) {
        fail<InputError>(
            "its text does not start with the template's generation prompt, so its trained part is unknown",
            "\n  the prompt goes on with ", jinja::excerpt(prompt.substr(same)), ", and the text with ",
            jinja::excerpt(full.substr(same)));
      }
      Example& example = whole_text.starts_with(full) ? whole : examples.emplace_back(untrained(encode(full)));
      train_after(example, prompt_ids, growing.encode(jinja::strip_right(full)).size());
    } catch (InputError& error) {
      error.wrap(turn > 0 ? text("message ", turn + 1, ": ")
                          : "message 1 is the assistant's, with nothing before it: ");
      throw;
    }
  }
  examples.push_back(std::move(whole));
  return examples;
}

Example completion_example(std::string_view prompt, std::string_view completion, const Tokenizer& tokenizer) {
  std::vector<Token> ids = tokenizer.encode(text(prompt, completion));
  if (completion.empty() || ids.empty() || ids.back() != tokenizer.end_of_text()) {
    ids.push_back(tokenizer.end_of_text());
  }
  Example example = untrained(std::move(ids));
  train_after(example, tokenizer.encode(prompt), example.ids.size());
  return example;
}

std::string show_mask(const Example& example, const Tokenizer& tokenizer, std::string_view open,
                      std::string_view close) {
  require(example.ids.size() == example.trained.size(), "show_mask: the example has ", example.ids.size(), " ids and ",
          example.trained.size(), " marks");
  Utf8Stream stream(true);
  std::string shown;
  bool inside = false;
  for (std::size_t t = 0; t < example.ids.size(); ++t) {
    if (std::exchange(inside, example.trained[t]) != example.trained[t]) shown += inside ? open : close;
    shown += stream.push(tokenizer.decode({&example.ids[t], 1}));
  }
  return text(shown, stream.finish(), inside ? close : "");
}

RecordDataset::RecordDataset(const Records& records, const Tokenizer& tokenizer,
                             const std::optional<ChatTemplate>& chat_template, std::optional<Index> max_tokens) {
  require<InputError>(max_tokens.value_or(2) >= 2, "an example needs room for 2 tokens, got ", max_tokens.value_or(2));
  for (const Record& record : records.items) {
    try {
      std::vector<Example> examples;
      if (!record.chat) {
        examples.push_back(completion_example(record.prompt, record.completion, tokenizer));
      } else if (chat_template) {
        examples = chat_examples(*record.chat, *chat_template, tokenizer, max_tokens);
      } else {
        fail<InputError>("it is a chat, but the model has no chat template; give one with --chat-template");
      }
      dropped_ += examples.empty() ? 1 : 0;
      for (Example& example : examples) add(std::move(example), record.line, max_tokens);
    } catch (InputError& error) {
      error.wrap(text(records.source, ": line ", record.line, ": "));
      throw;
    }
  }
  require<InputError>(!examples_.empty(), records.source, ": no example has anything to train",
                      truncated_ > 0 ? text(" in its first ", max_tokens.value_or(0), " tokens; allow longer ones")
                                     : "; a chat needs a message from the assistant");
}

void RecordDataset::add(Example example, std::size_t line, std::optional<Index> max_tokens) {
  if (max_tokens && std::ssize(example.ids) > *max_tokens) {
    example.ids.resize(*max_tokens);
    example.trained.resize(*max_tokens);
    ++truncated_;
  }
  if (std::find(example.trained.begin(), example.trained.end(), true) == example.trained.end()) {
    ++dropped_;
    return;
  }
  example.ids.shrink_to_fit();
  examples_.push_back(std::move(example));
  lines_.push_back(line);
}

Example RecordDataset::at(Index index) const {
  check_index(index);
  return examples_[index];
}

Index RecordDataset::length(Index index) const {
  check_index(index);
  return std::ssize(examples_[index].ids);
}

std::size_t RecordDataset::line(Index index) const {
  check_index(index);
  return lines_[index];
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
