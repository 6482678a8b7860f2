#include <cmath>
#include <pullback/backends/cuda/kda/kda_chunkwise.cuh>
#include <pullback/backends/cuda/reduce.cuh>

namespace pb::cuda::chunkwise {
namespace {

/// A block takes so many columns of a state, and so many lanes share the sum for each of its rows.
constexpr int columns = 8, lanes = 4;

using Row = Pack<float, columns>;

/// A lane takes so many neighbouring terms of a sum, and loads so many such runs of the transition at once.
constexpr int run = 4, runs = 8;

/// The blocks of a sequence's first cut, or backwards of its last, go through all the others, in fp32.
template <bool Backward>
__global__ void __launch_bounds__(lanes* max_head_size) chain_segments(Problem a, float* states) {
  __shared__ Row state[max_head_size / run][run + 1];  // padded, so that the lanes read different banks
  const int strips = a.value_size / columns, size = a.key_size;
  const int strip = blockIdx.x % strips, head = blockIdx.x / strips % a.heads;
  int cut = static_cast<int>(blockIdx.x / strips / a.heads);
  const Segment first = a.segments.beside(a.chunks, cut, Backward);
  if (first.sequence < 0 || first.entry(Backward) >= 0) return;

  const int row = static_cast<int>(threadIdx.x / lanes), lane = static_cast<int>(threadIdx.x % lanes);
  const auto own = [&] { return states + (a.item(cut, head) * size + row) * a.value_size + strip * columns; };
  Row sum = Row::load(own());
  for (int steps = (a.chunks.sequence(first.sequence).count - 1) / a.segments.size - 1; steps > 0; --steps) {
    __syncthreads();
    if (lane == 0) state[row / run][row % run] = sum;
    __syncthreads();
    const float* const transition = a.transitions + a.item(Backward ? --cut : cut++, head) * size * size;
    sum = lane == 0 ? Row::load(own()) : Row{};
#pragma unroll 1
    for (int start = lane * run; start < size; start += runs * lanes * run) {
      Pack<float, run> weights[runs];
#pragma unroll
      for (int i = 0; i < runs; ++i) {
        const int inner = std::min(start + i * lanes * run, size - run);
        weights[i] = Backward ? make_pack<float, run>([&](int j) { return transition[(inner + j) * size + row]; })
                              : Pack<float, run>::load(transition + row * size + inner);
      }
#pragma unroll
      for (int i = 0; i < runs && start + i * lanes * run < size; ++i) {
#pragma unroll
        for (int j = 0; j < run; ++j) {
          const Row entered = state[start / run + i * lanes][j];
#pragma unroll
          for (int c = 0; c < columns; ++c) sum[c] = fmaf(weights[i][j], entered[c], sum[c]);
        }
      }
    }
#pragma unroll
    for (int c = 0; c < columns; ++c) sum[c] = warp_reduce<Sum, lanes>(sum[c]);
    if (lane == 0) sum.store(own());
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
  launch(is_backward ? chain_segments<true> : chain_segments<false>,
         {Index{a.segments.cuts} * a.heads * (a.value_size / columns), lanes * a.key_size}, stream, a, states);
}

}  // namespace pb::cuda::chunkwise
