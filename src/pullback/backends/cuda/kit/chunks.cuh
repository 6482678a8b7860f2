// Sequences, batched or packed, cut into chunks.
#pragma once

#include <algorithm>

namespace pb::cuda {

/// Tokens of one sequence, and the slot of the chunk that they start with.
struct Span {
  int batch, first, count, slot;
};

/// Gives each chunk a slot, with no table. A packed sequence starts a chunk, so it may leave a slot empty.
/// Whatever the offsets hold, every token and every slot of a span that is not empty is in range.
struct Chunks {
  static constexpr int size = 64;

  const int* offsets;  ///< Null unless the sequences are packed.
  int sequences, tokens;

  __host__ __device__ int per_row() const { return (tokens + size - 1) / size; }
  __host__ __device__ int slots() const {
    return offsets && sequences > 0 ? tokens / size + sequences : sequences * per_row();
  }

  __device__ Span sequence(int n) const {
    if (!offsets) return {n, 0, tokens, n * per_row()};
    const int first = std::clamp(offsets[n], 0, tokens), end = std::clamp(offsets[n + 1], first, tokens);
    return {0, first, end - first, first / size + n};
  }

  __device__ static Span chunk_of(Span sequence, int index) {
    const int before = index * size, count = index < 0 ? 0 : std::clamp(sequence.count - before, 0, +size);
    return {sequence.batch, sequence.first + before, count, sequence.slot + index};
  }

  /// The sequence that a slot belongs to.
  __device__ Span owner(int slot) const {
    if (!offsets) return sequence(slot / per_row());
    int low = 0;
    for (int high = sequences; high - low > 1;) {
      const int middle = (low + high) / 2;
      (sequence(middle).slot <= slot ? low : high) = middle;
    }
    return sequence(low);
  }

  __device__ Span chunk(int slot) const {
    const Span whole = owner(slot);
    return chunk_of(whole, slot - whole.slot);
  }
};

}  // namespace pb::cuda
