// Which keys of a record hold which of its parts.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>

namespace pb::lm {

/// `prompt` and `completion` are `user` and `assistant` with no template.
enum class Part : unsigned char {
  messages,
  user,
  assistant,
  prompt,
  completion,
  text,
  context,
  system,
  history,
  tools,
  label
};

/// In lower case, with no space round it.
std::string key_name(std::string_view key);

/// The usual keys of a part, the likeliest first.
std::span<const std::string_view> usual_keys(Part part);

class Columns {
 public:
  /// From "user=body,assistant=reply". A part with no key, as in "label=", is not read. Bad text is an `InputError`.
  explicit Columns(std::string_view choices = {});

  const std::map<Part, std::string>& chosen() const { return chosen_; }
  bool is_chosen(std::string_view key) const;
  /// Whether a key is chosen, or is a usual one for something to train on.
  bool knows(std::string_view key) const;

 private:
  std::map<Part, std::string> chosen_;
};

}  // namespace pb::lm
