// The regular expressions of tokenizer files.
#pragma once

#include <functional>
#include <memory>
#include <string_view>

namespace pb::lm {

class Pattern {
 public:
  /// `source` is in Oniguruma's dialect. What is malformed, or means something else to PCRE2, is an `InputError`.
  explicit Pattern(std::string_view source);

  /// Passes on the matches and the gaps between them, in order, leaving out empty ones. `text` must be valid UTF-8.
  void split(std::string_view text, const std::function<void(std::string_view)>& on_piece) const;

 private:
  std::shared_ptr<void> code_;
};

}  // namespace pb::lm
