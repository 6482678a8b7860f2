// The sequences in a batch row of `ttt`: the packed ones, or else the whole row.
#pragma once

#include <pullback/backends/ttt_schedule.h>

namespace pb::cuda::fast_weights {

/// Gives each chunk a slot, with no table. A sequence owns the slots up to the next one's first: one for each of its
/// chunks, at least one, and at most one to spare. Whatever the offsets hold, its tokens and its slots are in range.
struct Sequences {
  struct Sequence {
    int first, end, chunks, slot;
  };

  const int* offsets;  ///< Null unless the sequences are packed.
  int count, tokens, chunk_size;

  static Sequences of(const ops::Ttt& op) {
    return {op.cu_seqlens.data<int>(), static_cast<int>(op.sequences()), static_cast<int>(op.q.size(1)),
            static_cast<int>(ops::TttSchedule(op).chunk_size())};
  }

  __host__ __device__ int slots() const { return count > 0 ? tokens / chunk_size + count : 0; }

  __device__ Sequence operator[](int n) const {
    const int first = offsets ? std::clamp(offsets[n], 0, tokens) : 0;
    const int end = offsets ? std::clamp(offsets[n + 1], first, tokens) : tokens;
    return {first, end, (end - first + chunk_size - 1) / chunk_size, first / chunk_size + n};
  }

  /// The sequence that owns a slot. The last also owns those of the padding.
  __device__ int owner(int slot) const {
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = (low + high) / 2;
      ((*this)[middle].slot <= slot ? low : high) = middle;
    }
    return low;
  }
};

}  // namespace pb::cuda::fast_weights
