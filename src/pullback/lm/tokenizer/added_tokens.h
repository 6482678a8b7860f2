// Spellings that become one token wherever they stand.
#pragma once

#include <pullback/lm/tokenizer.h>

#include <bitset>
#include <functional>
#include <unordered_map>

namespace pb::lm {

class AddedTokens {
 public:
  struct Entry {
    Token token;
    bool lstrip = false, rstrip = false;  ///< Whether it swallows the white space before it, and after it.
  };

  /// `spelling` must not be empty. Of two that are the same, the first counts.
  void add(std::string_view spelling, Entry entry);
  /// Appends the tokens found in `text`, leftmost and then longest, and calls `on_gap` for the text between them.
  void cut(std::string_view text, std::vector<Token>& tokens,
           const std::function<void(std::string_view)>& on_gap) const;

 private:
  /// The longest spelling that `text` starts with, and its size; null if there is none.
  std::pair<const Entry*, std::size_t> match(std::string_view text) const;

  // A trie, since Gemma has thousands that start with "<". Node 0 is the root.
  std::vector<std::optional<Entry>> nodes_{std::nullopt};
  std::unordered_map<std::size_t, std::size_t> children_;  // by 256 * node + byte
  std::bitset<256> first_bytes_;
};

}  // namespace pb::lm
