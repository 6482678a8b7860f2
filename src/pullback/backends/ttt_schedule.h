// The order of the updates of `ttt`, and which weights each chunk of queries sees.
#pragma once

#include <pullback/ops/ttt.h>

namespace pb::ops {

/// Update i takes the weights from state i to state i + 1. The context, if there is one, is update 0.
class TttSchedule {
 public:
  /// Tokens `first` to `first` + `count` - 1 of each batch row.
  struct Span {
    Index first, count;
  };
  /// The inputs of one update.
  struct Pairs {
    const Field &k, &v;
    std::array<const Field*, 3> rates;
    Span span;
  };

  /// Of whole batch rows, or of one sequence in them.
  explicit TttSchedule(const Ttt& op) : TttSchedule(op, {0, op.q.size(1)}) {}
  TttSchedule(const Ttt& op, Span sequence)
      : op_(op),
        first_(sequence.first),
        length_(sequence.count),
        chunk_size_(std::min(op.chunk_size, std::max<Index>(length_, 1))),
        context_updates_(op.context_length() > 0 ? 1 : 0) {}

  Index chunk_size() const { return chunk_size_; }
  Index chunks() const { return ceil_div(length_, chunk_size_); }
  Index updates() const { return context_updates_ + chunks(); }
  bool has_equal_chunks() const { return length_ > 0 && length_ % chunk_size_ == 0; }
  Span chunk(Index i) const { return {first_ + i * chunk_size_, std::min(chunk_size_, length_ - i * chunk_size_)}; }

  /// Chunk i sees state `first_seen()` + i.
  Index first_seen() const { return context_updates_ + (op_.causal ? 0 : 1); }
  bool is_seen(Index state) const { return state >= first_seen() && state < first_seen() + chunks(); }

  Pairs pairs(Index update) const {
    if (update < context_updates_) {
      return {op_.ctx_k, op_.ctx_v, {&op_.ctx_lr0, &op_.ctx_lr1, &op_.ctx_lr2}, {0, op_.context_length()}};
    }
    return {op_.k, op_.v, {&op_.lr0, &op_.lr1, &op_.lr2}, chunk(update - context_updates_)};
  }

 private:
  const Ttt& op_;
  Index first_, length_, chunk_size_, context_updates_;
};

}  // namespace pb::ops
