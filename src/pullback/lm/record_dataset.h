// Records as examples, with the loss on what the model should learn to write.
#pragma once

#include <pullback/lm/chat/chat_template.h>
#include <pullback/lm/dataset.h>
#include <pullback/lm/records.h>

namespace pb::lm {

/// Trains each message for which `Chat::is_trained`, with its end-of-turn token, but not its header or the whitespace
/// after it; or else what the template's `{% generation %}` blocks hold. A chat is one example, unless the template
/// rewrites a turn once others follow it, which then ends an example. A message that ends after `max_tokens` is left
/// out whole. It is an `InputError` if the template drops a part of a trained message, or a message before one.
std::vector<Example> chat_examples(const Chat& chat, const ChatTemplate& chat_template, const Tokenizer& tokenizer,
                                   std::optional<Index> max_tokens = {});

/// Encodes a `TextKind::whole`, but adds no BOS to a text that starts with one.
std::vector<Token> encode_document(std::string_view text, const Tokenizer& tokenizer);

/// Trains the completion and an end-of-text token after it.
Example completion_example(std::string_view prompt, std::string_view completion, const Tokenizer& tokenizer);

/// The text of `example`, with `open` and `close` round each trained run.
std::string marked_text(const Example& example, const Tokenizer& tokenizer, std::string_view open = "[[",
                        std::string_view close = "]]");
/// The same, made safe to print on a terminal.
std::string show_mask(const Example& example, const Tokenizer& tokenizer, std::string_view open = "[[",
                      std::string_view close = "]]");

/// The examples of all the records, in the order of the file.
class RecordDataset : public Dataset {
 public:
  /// Only chats need the template. No example is longer than `max_tokens`: an answer that does not fit is left out
  /// whole, and a plain text is split. It is an `InputError` if a record does not render, or if no example is left.
  RecordDataset(const Records& records, const Tokenizer& tokenizer, const std::optional<ChatTemplate>& chat_template,
                std::optional<Index> max_tokens = {});
  /// Takes examples as they are, with the line of each.
  RecordDataset(std::vector<Example> examples, std::vector<std::size_t> lines);

  Index size() const override { return std::ssize(examples_); }
  Example at(Index index) const override;
  Index length(Index index) const override;
  /// The greatest `length`.
  Index longest() const;
  /// The line of the file that an example came from.
  std::size_t line(Index index) const;
  /// That file, if the records came from several. Otherwise it is empty.
  std::string file(Index index) const;

  /// How many records lost an answer that did not fit, and how many gave no example. A record may count in both.
  Index truncated() const { return truncated_; }
  Index dropped() const { return dropped_; }
  /// What the user should be told: which records lost an answer, were split or had nothing to train.
  const std::vector<std::string>& notes() const { return notes_; }
  /// A hash of the ids and the masks, which tells one data set from another.
  std::uint64_t fingerprint() const;

 private:
  std::vector<Example> examples_;
  std::vector<std::size_t> lines_;
  std::map<Index, std::string> files_;  // by their first examples
  std::vector<std::string> notes_;
  Index truncated_ = 0, dropped_ = 0;
};

}  // namespace pb::lm
