// Sequence parallelism, for when there are too few sequences and heads to fill the card.
//
// A long sequence is cut into segments. Each maps the state that enters it to A S + B, so a first walk along all of
// them at once finds B from a state of zeros, and the transition A from the identity with values of zero. `carry`
// then chains these to the true state at each cut, from which a second walk gives the outputs. Cotangents go back the
// same way, through the transpose of A. No history is dropped, whatever the decay.
#pragma once

#include <pullback/backends/cuda/kit/chunks.cuh>
#include <pullback/backends/cuda/launch.cuh>

namespace pb::cuda::chunkwise {

struct Segment {
  Span span;
  int sequence;
  int cut_before, cut_after;  ///< -1 at an end of the sequence.

  __device__ int entry(bool is_backward) const { return is_backward ? cut_after : cut_before; }
  __device__ int exit(bool is_backward) const { return is_backward ? cut_before : cut_after; }
};

/// A sequence is cut every `size` tokens from its own start, so its results do not depend on the others. Each stretch
/// of `size` tokens of a row, but the first, can then hold one cut, and gives it its number.
struct Segments {
  /// With fewer, the first walk costs what the second saves.
  static constexpr int fewest = 4;

  int size, cuts_per_row, cuts;

  /// For `walks` blocks on each sequence. It depends on the shapes and the card alone.
  static Segments plan(const Chunks& chunks, int walks);

  __device__ Segment segment(const Chunks& chunks, int sequence, int index) const {
    const Span whole = chunks.sequence(sequence);
    if (!is_cut(whole)) return {whole, sequence, -1, -1};
    const int before = index * size, left = whole.count - before;
    const int cut = whole.batch * cuts_per_row + whole.first / size + index;
    return {{whole.batch, whole.first + before, std::min(left, size), whole.slot + before / Chunks::size},
            sequence,
            index > 0 ? cut - 1 : -1,
            left > size ? cut : -1};
  }

  /// The segment on one side of a cut. Its sequence is -1 if no cut has that number.
  __device__ Segment beside(const Chunks& chunks, int cut, bool after) const {
    const int stretch = cut % cuts_per_row + 1;
    int sequence = cut / cuts_per_row;
    for (int high = chunks.offsets ? chunks.sequences : 0; high - sequence > 1;) {
      const int middle = (sequence + high) / 2;
      (chunks.offsets[middle] < stretch * size ? sequence : high) = middle;
    }
    const Span whole = chunks.sequence(sequence);
    const int index = stretch - whole.first / size;
    if (!is_cut(whole) || index < 1 || index * size >= whole.count) return {{}, -1};
    return segment(chunks, sequence, after ? index : index - 1);
  }

 private:
  __device__ bool is_cut(const Span& sequence) const { return cuts > 0 && sequence.count > (fewest - 1) * size; }
};

struct Problem;

/// Each of `states` [cuts, HV, K, V] is B of the segment that leads to its cut, and becomes the true state there.
void carry(Stream stream, const Problem& a, bool is_backward, float* states);

}  // namespace pb::cuda::chunkwise
