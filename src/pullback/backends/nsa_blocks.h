// How `nsa` and `nsa_select` cut a row into blocks, on both devices.
//
// Blocks start where their sequence does, and the mean of one that starts at token t is pooled key t / L. So T / L keys
// hold them all, however a row is packed. Between sequences a key may stay unused: it is zero, and nobody sees it.
#pragma once

#include <pullback/backends/attention_mask.h>
#include <pullback/core/tensor.h>

namespace pb {

/// Whatever the offsets hold, every range lies within the row, or within its pooled keys.
struct NsaBlocks {
  const int* offsets;  ///< Null unless the row is packed.
  Index offset_count;
  int tokens;
  unsigned size;  ///< L

  template <class Op>
  static NsaBlocks of(const Op& op) {
    const Tensor& cu_seqlens = op.cu_seqlens;
    const Index tokens = op.q.size(1);
    return {cu_seqlens.data<int>(), cu_seqlens.defined() ? cu_seqlens.numel() : 0, static_cast<int>(tokens),
            static_cast<unsigned>(std::min(op.block_size, tokens + 1))};
  }

  /// The complete blocks in so many tokens.
  PB_HOST_DEVICE int within(int count) const { return static_cast<int>(static_cast<unsigned>(count) / size); }
  PB_HOST_DEVICE int pooled_keys() const { return within(tokens); }

  PB_HOST_DEVICE TokenRange sequence(int token) const {
    return offsets ? sequence_of(token, offsets, offset_count, tokens) : TokenRange{0, tokens};
  }

  /// The token's sequence up to and including it; for padding, nothing.
  PB_HOST_DEVICE TokenRange history(int token) const {
    const TokenRange whole = sequence(token);
    return {whole.begin, whole.contains(token) ? token + 1 : whole.begin};
  }

  /// The pooled keys of the complete blocks in a sequence or a history.
  PB_HOST_DEVICE TokenRange pooled(TokenRange from) const {
    return {within(from.begin), within(from.begin) + within(from.size())};
  }

  /// The blocks that have begun in a history.
  PB_HOST_DEVICE int begun(TokenRange history) const { return history.size() > 0 ? within(history.size() - 1) + 1 : 0; }

  /// The tokens that see a pooled key: from the last of its block to the end of that sequence.
  PB_HOST_DEVICE TokenRange readers(int key) const {
    const unsigned inside = (key + 1) * size - 1;  // wherever the block starts, it holds this token
    const TokenRange whole = sequence(static_cast<int>(inside));
    const unsigned last = inside + whole.begin % size;
    const bool complete = whole.contains(static_cast<int>(inside)) && last < static_cast<unsigned>(whole.end);
    return {complete ? static_cast<int>(last) : whole.end, whole.end};
  }

  /// The tokens of which a pooled key is the mean; none if it is unused.
  PB_HOST_DEVICE TokenRange block(int key) const {
    const TokenRange seen_by = readers(key);
    return seen_by.size() > 0 ? TokenRange{seen_by.begin + 1 - static_cast<int>(size), seen_by.begin + 1}
                              : TokenRange{};
  }

  /// The pooled key that a token is part of, or -1.
  PB_HOST_DEVICE int key_of(int token) const {
    const TokenRange whole = sequence(token), keys = pooled(whole);
    const int key = whole.contains(token) ? keys.begin + within(token - whole.begin) : -1;
    return key < keys.end ? key : -1;
  }
};

}  // namespace pb
