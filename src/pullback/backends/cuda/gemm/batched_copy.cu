// A block writes 1,024 neighbouring packs of 8 elements. All of a thread's loads are issued before the first is used.
#include <pullback/backends/cuda/gemm/batched_copy.h>

#include <bit>
#include <pullback/backends/cuda/kit/overlap.cuh>
#include <pullback/backends/cuda/pack.cuh>

namespace pb::cuda {
namespace {

constexpr int threads = 256, packs_per_thread = 4, most_pieces = 16;

struct Pieces {
  BatchedCopy::Piece at[most_pieces];
  int count;
  bool overlap;
};

template <class T>
__global__ void __launch_bounds__(threads) copy_pieces(const __grid_constant__ Pieces pieces) {
  if (!pieces.overlap) await_previous();
  admit_next();
  int index = 0;
  while (index + 1 < pieces.count && pieces.at[index + 1].first_block <= blockIdx.x) ++index;
  const BatchedCopy::Piece& piece = pieces.at[index];
  const Index start = (blockIdx.x - piece.first_block) * packs_per_thread * threads;
  const auto source = [&](int p) { return std::min(start + p * threads + threadIdx.x, piece.packs - 1); };

  Pack<T, 8> packs[packs_per_thread] = {};
  if (piece.absmax != nullptr) {
    std::uint32_t words[packs_per_thread];
    float scales[packs_per_thread];
#pragma unroll
    for (int p = 0; p < packs_per_thread; ++p) {
      words[p] = static_cast<const std::uint32_t*>(piece.from)[source(p)];
      scales[p] = piece.absmax[8 * source(p) >> piece.block_bits];
    }
    // The levels lie in 16 different banks of shared memory, so look-ups never conflict.
    static __device__ const std::array<float, 16> table = nf4_levels;
    __shared__ float levels[16];
    if (threadIdx.x < 16) levels[threadIdx.x] = table[threadIdx.x];
    __syncthreads();
#pragma unroll
    for (int p = 0; p < packs_per_thread; ++p)  // a byte's high nibble comes first, so element i is nibble i ^ 1
      packs[p] = make_pack<T, 8>([&](int i) { return levels[words[p] >> 4 * (i ^ 1) & 15] * scales[p]; });
  } else if (piece.short_cols > 0) {
#pragma unroll
    for (int p = 0; p < packs_per_thread; ++p) {
      const Index row = source(p) / piece.row_packs;
      const int col = 8 * static_cast<int>(source(p) - row * piece.row_packs);
      const T* from = static_cast<const T*>(piece.from) + row * piece.short_cols + col;
      packs[p] = make_pack<T, 8>([&](int i) { return col + i < piece.short_cols ? convert<float>(from[i]) : 0; });
    }
  } else if (piece.from != nullptr) {
#pragma unroll
    for (int p = 0; p < packs_per_thread; ++p) packs[p] = static_cast<const Pack<T, 8>*>(piece.from)[source(p)];
  }

  const Index first_row = start / piece.row_packs;
  const auto first_pack = static_cast<unsigned>(start - first_row * piece.row_packs);
#pragma unroll
  for (int p = 0; p < packs_per_thread; ++p) {
    const unsigned pack = first_pack + p * threads + threadIdx.x, row = pack / piece.row_packs;
    T* to = static_cast<T*>(piece.to) + (first_row + row) * piece.stride + Index{8} * (pack - row * piece.row_packs);
    if (start + p * threads + threadIdx.x < piece.packs) store_whole(to, packs[p]);
  }
  if (blockIdx.x == gridDim.x - 1) await_previous();
}

}  // namespace

void BatchedCopy::copy(const Tensor& to, const Nf4Tensor& from) {
  add(to, from.packed.address(), from.absmax.data<float>(), std::countr_zero(static_cast<unsigned>(from.block_size)));
}

void BatchedCopy::add(const Tensor& to, const void* from, const float* absmax, int block_bits, Index source_cols) {
  if (to.numel() == 0) return;
  dtype_ = to.dtype();
  pieces_.push_back({to.address(), from, absmax, to.stride(0), to.numel() / 8, 0, static_cast<unsigned>(to.cols() / 8),
                     block_bits, source_cols < to.cols() ? static_cast<int>(source_cols) : 0});
}

void BatchedCopy::launch(Stream stream, bool overlap) const {
  for (auto next = pieces_.begin(); next != pieces_.end();) {
    Pieces some{.overlap = overlap};
    Index blocks = 0;
    for (; next != pieces_.end() && some.count < most_pieces; ++next) {
      (some.at[some.count++] = *next).first_block = blocks;
      blocks += ceil_div(next->packs, packs_per_thread * threads);
    }
    launch_early(dtype_ == DType::bf16 ? copy_pieces<BFloat16> : copy_pieces<float>, {blocks, threads}, stream, some);
  }
}

}  // namespace pb::cuda
