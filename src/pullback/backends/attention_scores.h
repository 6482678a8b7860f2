// What `attention` does to single scores, on both devices: its mask, its bias and its dropout.
#pragma once

#include <pullback/backends/heads.h>
#include <pullback/core/generator.h>
#include <pullback/ops/attention.h>

#include <cmath>

namespace pb {

/// The mask and the bias as one term of the scores.
template <class Real>
class ScoreBias {
 public:
  explicit ScoreBias(const ops::Attention& op)
      : mask_(broadcast<bool>(op.mask, op.score_shape())), bias_(broadcast<Real>(op.bias, op.score_shape())) {}

  PB_HOST_DEVICE explicit operator bool() const { return mask_.data || bias_.data; }

  /// -inf if the key is hidden. Beside a bias of -1e7, fp32 would keep nothing of the score.
  PB_HOST_DEVICE Real at(Index batch, Index head, Index query, Index key) const {
    if (mask_.data && !mask_.at(batch, head, query)[key * mask_.channel_stride]) return -INFINITY;  // NOLINT(*-bool-*)
    const Real bias = bias_.data ? bias_.at(batch, head, query)[key * bias_.channel_stride] : 0;
    return bias <= Real{-1e7} ? -INFINITY : bias;
  }

  /// Along an axis of [B, Hq, Tq, Tk].
  bool varies(int axis) const {
    const auto stride = [&](const auto& x) {
      return std::array{x.batch_stride, x.token_stride, x.head_stride, x.channel_stride}[axis];
    };
    return stride(mask_) != 0 || stride(bias_) != 0;
  }

 private:
  template <class T>
  static Heads<const T> broadcast(const Tensor& tensor, const Shape& shape) {
    return heads_of<const T>(tensor.defined() ? tensor.expanded(shape) : tensor);
  }

  Heads<const bool> mask_;
  Heads<const Real> bias_;
};

/// Each weight takes 16 random bits. They are drawn as the tensor cores hold a block of 16 queries and 16 keys: a
/// lane's four words are its shares of the block's quarters, by column.
class ScoreDropout {
 public:
  ScoreDropout() = default;
  explicit ScoreDropout(const ops::Attention& op)
      : key_(op.dropout > 0 ? op.key.data<Index>() : nullptr),
        query_blocks_(static_cast<int>(ceil_div(op.q.size(1), 16))),
        key_blocks_(static_cast<int>(ceil_div(op.k.size(1), 16))),
        threshold_(static_cast<unsigned>(std::lround(op.dropout * levels))),
        scale_(threshold_ < levels ? static_cast<float>(levels) / static_cast<float>(levels - threshold_) : 0) {}

  PB_HOST_DEVICE explicit operator bool() const { return key_ != nullptr; }
  /// Of the weights that are kept.
  PB_HOST_DEVICE float scale() const { return scale_; }

  /// `head` counts over the whole batch.
  PB_HOST_DEVICE RandomBits draw(Index head, int query_block, int key_block, int lane) const {
    return philox(key_[0], key_[1], ((head * query_blocks_ + query_block) * key_blocks_ + key_block) * 32 + lane);
  }
  PB_HOST_DEVICE bool keeps(std::uint32_t word, int half) const { return (word >> 16 * half & 0xFFFFU) >= threshold_; }

  /// What one weight is multiplied by.
  PB_HOST_DEVICE float factor(Index head, int query, int key) const {
    if (!key_) return 1;
    const RandomBits bits = draw(head, query / 16, key / 16, query % 8 * 4 + key % 8 / 2);
    const bool low = query % 16 < 8, left = key % 16 < 8;
    return keeps(left ? (low ? bits.word[0] : bits.word[1]) : (low ? bits.word[2] : bits.word[3]), key % 2) ? scale_
                                                                                                            : 0;
  }

 private:
  static constexpr unsigned levels = 1U << 16;
  const Index* key_ = nullptr;
  int query_blocks_ = 0, key_blocks_ = 0;
  unsigned threshold_ = 0;
  float scale_ = 1;
};

}  // namespace pb
