// Byte-pair encoding of one piece of text (Sennrich et al., arXiv:1508.07909).
#pragma once

#include <pullback/lm/tokenizer.h>

#include <unordered_map>

namespace pb::lm {

class Merges {
 public:
  /// Ranks the pair after all that were added before it. `merged` is spelt as the two together, and has no other
  /// spelling.
  void add(Token left, Token right, Token merged) { table_[key(left, right)] = {added_++, merged}; }

  /// Merges the best-ranked pair of neighbours, leftmost first, until none is left. Returns how many candidates
  /// it weighed, which is under three for each token.
  Index apply(std::vector<Token>& tokens) const;

 private:
  struct Merge {
    std::int32_t rank;
    Token merged;
  };
  static std::uint64_t key(Token left, Token right) {
    return static_cast<std::uint64_t>(left) << 32 | static_cast<std::uint32_t>(right);
  }

  std::unordered_map<std::uint64_t, Merge> table_;
  std::int32_t added_ = 0;
};

}  // namespace pb::lm
