#include <pullback/ops/kda.h>
#include <cmath>
#include <pullback/backends/cuda/kda/kda_chunkwise.cuh>
#include <pullback/backends/cuda/reduce.cuh>

namespace pb::cuda::chunkwise {
namespace {

/// A block takes so many columns of a state, and so many lanes share the sum for each of its rows.
constexpr int columns = 8, lanes = 4, most_rows = ops::Kda::max_head_size;

using Row = Pack<float, columns>;

/// The blocks of a sequence's first cut, or backwards of its last, go through all the others, in fp32.
__global__ void __launch_bounds__(lanes* most_rows) chain_segments(Problem a, bool is_backward, float* states) {
  __shared__ Row state[most_rows];
  const int strips = a.value_size / columns, size = a.key_size;
  const int strip = blockIdx.x % strips, head = blockIdx.x / strips % a.heads;
  int cut = static_cast<int>(blockIdx.x / strips / a.heads);
  const Segment first = a.segments.beside(a.chunks, cut, is_backward);
  if (first.sequence < 0 || first.entry(is_backward) >= 0) return;

  const int row = static_cast<int>(threadIdx.x / lanes), lane = static_cast<int>(threadIdx.x % lanes);
  const auto own = [&] {
    return states + ((Index{cut} * a.heads + head) * size + row) * a.value_size + strip * columns;
  };
  const int row_stride = is_backward ? 1 : size, inner_stride = is_backward ? size : 1;
  const int steps = (a.chunks.sequence(first.sequence).count - 1) / a.segments.size - 1;
  Row sum = Row::load(own());
  for (int step = 0; step < steps; ++step) {
    __syncthreads();
    if (lane == 0) state[row] = sum;
    __syncthreads();
    const int start = is_backward ? --cut : cut++;
    const float* const weights = a.transitions + (Index{start} * a.heads + head) * size * size + row * row_stride;
    sum = lane == 0 ? Row::load(own()) : Row{};
#pragma unroll 16
    for (int inner = lane; inner < size; inner += lanes) {
      const float weight = __ldg(weights + inner * inner_stride);
      const Row entered = state[inner];
#pragma unroll
      for (int c = 0; c < columns; ++c) sum[c] = fmaf(weight, entered[c], sum[c]);
    }
#pragma unroll
    for (int c = 0; c < columns; ++c) sum[c] = warp_reduce<Sum, lanes>(sum[c]);
    if (lane == 0) sum.store(own());
  }
}

}  // namespace

Segments Segments::plan(const Chunks& chunks, int walks) {
  const int rows = chunks.offsets ? 1 : chunks.sequences, length = chunks.per_row();
  static const int fill = getenv("KDA_FILL") ? atoi(getenv("KDA_FILL")) : 1;  // TEMP
  const Index room = fill * sm_count() / (Index{rows} * walks);
  if (room < fewest) return {};
  // A link of the chain takes about as long as a chunk, and there are two walks. Launches make short segments useless.
  const Index shortest = std::max<Index>(8, std::lround(std::sqrt(length / 2)));
  const int size = static_cast<int>(std::max(ceil_div(length, room), shortest)) * Chunks::size;
  if (chunks.tokens <= (fewest - 1) * size) return {};
  const int cuts_per_row = (chunks.tokens - 1) / size;
  return {size, cuts_per_row, rows * cuts_per_row};
}

void carry(Stream stream, const Problem& a, bool is_backward, float* states) {
  launch(chain_segments, {Index{a.segments.cuts} * a.heads * (a.value_size / columns), lanes * a.key_size}, stream, a,
         is_backward, states);
}

}  // namespace pb::cuda::chunkwise
