#include <cmath>
#include <pullback/backends/cuda/kda/kda_chunkwise.cuh>
#include <pullback/backends/cuda/reduce.cuh>

namespace pb::cuda::chunkwise {
namespace {

/// A block takes so many columns of a state, and so many lanes share the sums for each pair of its rows.
constexpr int columns = 8, lanes = 4;
/// A lane takes so many neighbouring terms of a sum, and loads so many such runs of the transition at once.
constexpr int run = 4, runs = 4;

using Row = Pack<float, columns>;

/// The blocks of a sequence's first cut, or backwards of its last, go through all the others. This is in fp32, so a
/// state that no token writes keeps its digits.
template <bool Backward>
__global__ void __launch_bounds__(lanes* max_head_size / 2, 1) chain_segments(Problem a, float* states) {
  __shared__ Row state[max_head_size / run][run + 1];  // padded, so that the lanes read different banks
  const int strips = a.value_size / columns, size = a.key_size;
  const int strip = blockIdx.x % strips, head = blockIdx.x / strips % a.heads;
  int cut = static_cast<int>(blockIdx.x / strips / a.heads);
  const Segment first = a.segments.beside(a.chunks, cut, Backward);
  if (first.sequence < 0 || first.entry(Backward) >= 0) return;

  // The last warp may have lanes to spare, which repeat the last rows.
  const int pair = static_cast<int>(threadIdx.x / lanes), row = std::min(2 * pair, size - 2);
  const int lane = static_cast<int>(threadIdx.x % lanes);
  const bool writes = lane == 0 && 2 * pair < size;
  const auto own = [&](int r) {
    return states + (a.item(cut, head) * size + row + r) * a.value_size + strip * columns;
  };
  Row sums[2]{Row::load(own(0)), Row::load(own(1))};
  for (int steps = (a.chunks.sequence(first.sequence).count - 1) / a.segments.size - 1; steps > 0; --steps) {
    __syncthreads();
    if (writes) state[row / run][row % run] = sums[0], state[row / run][row % run + 1] = sums[1];
    __syncthreads();
    const float* const transition = a.transitions + a.item(Backward ? --cut : cut++, head) * size * size;
#pragma unroll
    for (int r = 0; r < 2; ++r) sums[r] = writes ? Row::load(own(r)) : Row{};
#pragma unroll 1
    for (int start = lane * run; start < size; start += runs * lanes * run) {
      Pack<float, run> weights[runs][2] = {};
#pragma unroll
      for (int i = 0; i < runs; ++i) {
        const int inner = start + i * lanes * run;
        if (inner >= size) continue;
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          const auto transposed = [&](int j) { return transition[(inner + j) * size + row + r]; };
          weights[i][r] = Backward ? make_pack<float, run>(transposed)
                                   : Pack<float, run>::load(transition + (row + r) * size + inner);
        }
      }
#pragma unroll
      for (int i = 0; i < runs; ++i) {  // with no branch, which would make each load wait for its turn
        const auto& entries = state[std::min(start / run + i * lanes, size / run - 1)];
#pragma unroll
        for (int j = 0; j < run; ++j) {
          const Row entered = entries[j];
#pragma unroll
          for (int n = 0; n < 2 * columns; ++n) sums[n % 2][n / 2] += weights[i][n % 2][j] * entered[n / 2];
        }
      }
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (int c = 0; c < columns; ++c) sums[r][c] = warp_reduce<Sum, lanes>(sums[r][c]);
      if (writes) sums[r].store(own(r));
    }
  }
}

}  // namespace

Segments Segments::plan(const Chunks& chunks, int walks) {
  const int rows = chunks.offsets ? 1 : chunks.sequences, length = chunks.per_row();
  const Index room = sm_count() / (Index{rows} * walks);
  if (room < fewest) return {};
  // A link of the chain takes about as long as a chunk, and there are two walks. Launches make short segments useless.
  const Index shortest = std::max<Index>(8, std::lround(std::sqrt(length / 2)));
  const int size = static_cast<int>(std::max(ceil_div(length, room), shortest)) * Chunks::size;
  if (chunks.tokens <= (fewest - 1) * size) return {};
  const int cuts_per_row = (chunks.tokens - 1) / size;
  return {size, cuts_per_row, rows * cuts_per_row};
}

void carry(Stream stream, const Problem& a, bool is_backward, float* states) {
  const int threads = 32 * static_cast<int>(ceil_div(lanes * a.key_size / 2, 32));
  launch(is_backward ? chain_segments<true> : chain_segments<false>,
         {Index{a.segments.cuts} * a.heads * (a.value_size / columns), threads}, stream, a, states);
}

}  // namespace pb::cuda::chunkwise
