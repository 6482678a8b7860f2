// Finding which parts of a message a template writes. A copy of the message has a unique number put into each part, and
// those that a rendering lacks were dropped. The parts' own words would not do: an answer often repeats a tool's
// result.
#pragma once

#include <pullback/lm/text/value.h>

#include <optional>
#include <unordered_set>

namespace pb::lm {

/// Digits, since they survive escaping and changes of case.
std::string spell_tag(std::size_t number);
using Tags = std::unordered_set<std::size_t>;
Tags tags_in(std::string_view text);

/// The size of the marker, such as <think> or [/INST], that starts `text`. 0 if none does.
std::size_t marker_size(std::string_view text);

class TaggedMessage {
 public:
  enum class Part : unsigned char { content, inline_reasoning, reasoning, call };

  /// Takes its numbers from `next_tag`.
  TaggedMessage(const jinja::Value& message, std::size_t& next_tag);

  const jinja::Value& value() const { return value_; }
  bool has(Part part) const;
  /// The first part that a rendering with these tags lacks. A turn to be trained must be there whole. Context may lose
  /// its reasoning, and the text beside its calls.
  std::optional<Part> dropped(const Tags& found, bool trained) const;

 private:
  struct Range {
    Part part;
    std::size_t begin, end;
  };

  jinja::Value value_;
  std::vector<Range> ranges_;
};

}  // namespace pb::lm
