// Records as examples, with the loss on what the model should learn to write.
#pragma once

#include <pullback/lm/chat_template.h>
#include <pullback/lm/dataset.h>
#include <pullback/lm/records.h>

namespace pb::lm {

/// Trains each assistant message with its end-of-turn token, but not its header or the whitespace after it.
/// A chat is one example, unless the template rewrites a turn once others follow it: each such turn then comes first,
/// as an example of its own. A chat with no assistant message gives none. Messages that start after the first
/// `max_tokens` are passed over, for a caller that will cut them off.
std::vector<Example> chat_examples(const Chat& chat, const ChatTemplate& chat_template, const Tokenizer& tokenizer,
                                   std::optional<Index> max_tokens = {});

/// Trains the completion and an end-of-text token after it.
Example completion_example(std::string_view prompt, std::string_view completion, const Tokenizer& tokenizer);

/// The text of `example`, with `open` and `close` round each trained run. It is safe to print on a terminal.
std::string show_mask(const Example& example, const Tokenizer& tokenizer, std::string_view open = "[[",
                      std::string_view close = "]]");

/// The examples of all the records, in the order of the file.
class RecordDataset : public Dataset {
 public:
  /// Only chats need the template. Examples lose their tokens after the first `max_tokens`, and those with nothing to
  /// train are dropped. It is an `InputError` if a record does not render, or if no example is left.
  RecordDataset(const Records& records, const Tokenizer& tokenizer, const std::optional<ChatTemplate>& chat_template,
                std::optional<Index> max_tokens = {});

  Index size() const override { return std::ssize(examples_); }
  Example at(Index index) const override;
  Index length(Index index) const override;
  /// The line of the file that an example came from.
  std::size_t line(Index index) const;

  /// How many examples were cut, and how many dropped. One that the cut left with nothing to train counts in both.
  Index truncated() const { return truncated_; }
  Index dropped() const { return dropped_; }
  /// A hash of the ids and the masks, which tells one data set from another.
  std::uint64_t fingerprint() const;

 private:
  void add(Example example, std::size_t line, std::optional<Index> max_tokens);

  std::vector<Example> examples_;
  std::vector<std::size_t> lines_;
  Index truncated_ = 0, dropped_ = 0;
};

}  // namespace pb::lm
