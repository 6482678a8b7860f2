// A warp walks down 64 columns of W', 32 rows at a step, with its part of A in registers and the next step's loads in
// flight. Each lane makes a square of 8 x 8: the tensor cores compute (B A)^T with its rows and columns ordered so that
// they leave just that square in the lane.
#include <pullback/backends/cuda/gemm/merged_weight.h>

#include <bit>
#include <pullback/backends/cuda/gemm/fp8.cuh>
#include <pullback/backends/cuda/kit/occupancy.cuh>
#include <pullback/backends/cuda/kit/overlap.cuh>
#include <pullback/backends/cuda/kit/ptx.cuh>

namespace pb::cuda {
namespace {

constexpr int merge_threads = 128, merge_blocks = 3, merge_cols = 256, step_rows = 32, most_steps = 16, most_merged = 8;
using Layers = std::span<const detail::LinearCall::Layer>;
using Square = float[8][8];

struct MergedLayer {
  const void* matrix;
  const float* absmax;  // null if `matrix` is dense
  const BFloat16 *a, *b;
  float scale;
  int rank, rows, first_row, block_bits;  // a block has 2^block_bits packs
  unsigned first_band;                    // of `band_rows` rows
};

struct Merge {
  BFloat16* merged;  // null for fp8
  std::uint8_t* bytes;
  float* scales;
  const float* maxima;
  float gain;  // the largest |scale| rank
  bool transposed;
  int rows, cols, count, band_rows;
  unsigned blocks_across;
  MergedLayer layers[most_merged];
};

/// Of 16 ranks from `first`, a lane holds four: here for its square's columns.
struct RanksOfA {
  Pack<BFloat16> packs[4] = {};

  __device__ RanksOfA(const MergedLayer& layer, int first, int cols, int col) {
    const int rank = first + ptx::thread_in_block() % 4 * 4;
    const BFloat16* from = layer.a + Index{rank} * cols + col;
#pragma unroll
    for (int i = 0; i < 4; ++i, from += cols) {
      if (rank + i < layer.rank) packs[i] = Pack<BFloat16>::load(from);
    }
  }
};

/// The same ranks, for the step whose rows start at `top`.
struct RanksOfB {
  uint2 rows[4] = {};

  __device__ RanksOfB(const MergedLayer& layer, int first, int top) {
    const int lane = ptx::thread_in_block() % 32, rank = first + lane % 4 * 4, present = layer.rank - rank;
    const int row = std::min(top + lane / 8 * 8, layer.rows - 8) + lane / 4 % 2;
    const auto* from = reinterpret_cast<const std::uint16_t*>(layer.b) + Index{row} * layer.rank + rank;
    if (layer.rank % 4 == 0) {
#pragma unroll
      for (int i = 0; i < 4; ++i, from += 2 * layer.rank) {
        if (present > 0) rows[i] = *reinterpret_cast<const uint2*>(from);
      }
    } else {
      const auto pair = [&](int i) {
        return (i < present ? from[i] : 0U) | (i + 1 < present ? from[i + 1] : 0U) << 16;
      };
#pragma unroll
      for (int i = 0; i < 4; ++i, from += 2 * layer.rank) rows[i] = {pair(0), pair(2)};
    }
  }
};

/// Adds B A to the square whose rows start at 8 (lane % 4) in the step.
__device__ void add_ranks(Square& sums, const RanksOfA& a, const RanksOfB& b) {
#pragma unroll
  for (int c = 0; c < 8; c += 2) {
    const auto ranks = [&](int i, int half) {
      return __byte_perm(a.packs[i].pairs[c / 2], a.packs[i + 1].pairs[c / 2], half == 0 ? 0x5410 : 0x7632);
    };
    const std::uint32_t left[4] = {ranks(0, 0), ranks(0, 1), ranks(2, 0), ranks(2, 1)};
#pragma unroll
    for (int r = 0; r < 8; r += 2)
      ptx::mma(sums[r][c], sums[r + 1][c], sums[r][c + 1], sums[r + 1][c + 1], left, b.rows[r / 2].x, b.rows[r / 2].y);
  }
}

/// Eight elements of W, as they are stored.
struct PackedRow {
  std::uint32_t word;
  float absmax;

  __device__ static PackedRow load(const MergedLayer& layer, unsigned pack) {
    return {static_cast<const std::uint32_t*>(layer.matrix)[pack], layer.absmax[pack >> layer.block_bits]};
  }
  __device__ float at(int c, const float* levels) const {
    // Each byte is a level's offset in the table. The high nibble comes first.
    const std::uint32_t offsets = (c % 2 == 0 ? word >> 2 : word << 2) & 0x3C3C3C3C;
    const char* level = reinterpret_cast<const char*>(levels) + __byte_perm(offsets, 0, 0x4440 + c / 2);
    return *reinterpret_cast<const float*>(level) * absmax;
  }
};

struct DenseRow {
  Pack<BFloat16> values;

  __device__ static DenseRow load(const MergedLayer& layer, unsigned pack) {
    return {static_cast<const Pack<BFloat16>*>(layer.matrix)[pack]};
  }
  __device__ float at(int c, const float* /*levels*/) const { return values[c]; }
};

/// Whether the next step's square fits the registers beside this one's and its sums. Code for sm_80 has fewer to spare.
template <class Row>
#if __CUDA_ARCH__ >= 890
constexpr bool loads_early = std::is_same_v<Row, PackedRow>;
#else
constexpr bool loads_early = false;
#endif

/// Stores a step's squares, whose corner in the layer is (`top`, `left`). The lanes first trade them, so that eight
/// neighbours write one row: as they lie, a store would take four times as many passes through L1.
template <class Row>
__device__ void store_rows(const Merge& p, const MergedLayer& layer, void* all, const Row (&square)[8], int top,
                           int left) {
  const int lane = ptx::thread_in_block() % 32, row = top + lane / 8 * 8, col = left + lane % 8 * 8;
  Row* to = static_cast<Row*>(all) + (Index{layer.first_row + row} * p.cols + col) / 8;
#pragma unroll
  for (int r = 0; r < 8; ++r, to += p.cols / 8) {
    auto words = std::bit_cast<Pack<std::uint32_t, sizeof(Row) / 4>>(square[r]);
#pragma unroll
    for (std::uint32_t& word : words.items) word = __shfl_sync(~0U, word, lane % 8 * 4 + lane / 8);
    if (row < layer.rows && col < p.cols) store_whole(to, words);
  }
}

__device__ void store_fp8(const Merge& p, const MergedLayer& layer, const Pack<BFloat16> (&merged)[8], Fp8Scale scale,
                          int top, int left) {
  Fp8Pack rows[8];
#pragma unroll
  for (int r = 0; r < 8; ++r) rows[r] = to_e4m3(merged[r], scale.inverse);
  if (!p.transposed) store_rows(p, layer, p.bytes, rows, top, left);
  const int lane = ptx::thread_in_block() % 32, own_row = top + lane % 4 * 8, row = layer.first_row + own_row;
  const int col = left + lane / 4 * 8;
  if (own_row >= layer.rows || col >= p.cols) return;
  if (p.transposed) store_transposed(p.bytes + Index{col} * p.rows + row, p.rows, rows);
  if ((p.transposed ? row : col) == 0)
    make_pack<float, 8>([&](int /*i*/) { return scale.value; }).store(p.scales + (p.transposed ? col : row));
}

template <class Row>
__global__ void __launch_bounds__(merge_threads, blocks_to_fit(merge_blocks, 2))
    merge(const __grid_constant__ Merge p) {
  // The levels lie in 16 different banks, so look-ups never conflict.
  static __device__ const std::array<float, 16> table = nf4_levels;
  __shared__ float levels[16];
  const float level = table[threadIdx.x % 16];

  const unsigned band = blockIdx.x / p.blocks_across;
  int index = 0;
  while (index + 1 < p.count && p.layers[index + 1].first_band <= band) ++index;
  const MergedLayer& layer = p.layers[index];
  const int first = (band - layer.first_band) * p.band_rows, end = std::min(first + p.band_rows, layer.rows);
  const int lane = threadIdx.x % 32, left = (blockIdx.x - band * p.blocks_across) * merge_cols + threadIdx.x / 32 * 64;
  // Past the edges a lane repeats the last square, which is not stored.
  const int col = std::min(left + lane / 4 * 8, p.cols - 8);
  Row next[8];
  const auto load_square = [&](int top) {
    const unsigned row_packs = p.cols / 8, pack = std::min(top + lane % 4 * 8, layer.rows - 8) * row_packs + col / 8;
#pragma unroll
    for (int r = 0; r < 8; ++r) next[r] = Row::load(layer, pack + r * row_packs);
  };
  await_previous();
  admit_next();

  load_square(first);
  const RanksOfA a(layer, 0, p.cols, col);
  RanksOfB b(layer, 0, first);
  const float bound = p.merged == nullptr ? fmaf(p.gain * p.maxima[1], p.maxima[2], p.maxima[0]) : 0;
  if (threadIdx.x < 16) levels[threadIdx.x] = level;
  __syncthreads();

#pragma unroll 1
  for (int top = first; top < end; top += step_rows) {
    Square sums = {};
    add_ranks(sums, a, b);
#pragma unroll 1
    for (int rank = 16; rank < layer.rank; rank += 16)
      add_ranks(sums, RanksOfA(layer, rank, p.cols, col), RanksOfB(layer, rank, top));

    const auto own = std::to_array(next);
    const bool goes_on = top + step_rows < end;
    if (loads_early<Row> && goes_on) load_square(top + step_rows);
    if constexpr (loads_early<Row>) __syncwarp();  // or the compiler moves those loads below the decoding
    Pack<BFloat16> merged[8];
#pragma unroll
    for (int r = 0; r < 8; ++r)
      merged[r] = make_pack<BFloat16, 8>([&](int c) { return fmaf(layer.scale, sums[r][c], own[r].at(c, levels)); });
    if (!loads_early<Row> && goes_on) load_square(top + step_rows);
    if (goes_on) b = RanksOfB(layer, 0, top + step_rows);

    if (p.merged != nullptr) {
      store_rows(p, layer, p.merged, merged, top, left);
    } else {
      store_fp8(p, layer, merged, Fp8Scale(pack_bf16(0, bound) & 0x7FFF0000), top, left);
    }
    __syncwarp();
  }
}

constexpr int search_threads = 256, search_packs = 4, block_words = search_threads * search_packs * 4,
              most_searched = 12;

struct Search {
  struct Array {
    const std::uint32_t* words;
    unsigned* largest;
    Index count, first_block;
    bool is_bf16;  // or else fp32
  } arrays[most_searched];
  int count;
};

__global__ void __launch_bounds__(search_threads) find_largest(const __grid_constant__ Search p) {
  int index = 0;
  while (index + 1 < p.count && p.arrays[index + 1].first_block <= blockIdx.x) ++index;
  const Search::Array& array = p.arrays[index];
  const Index start = (blockIdx.x - array.first_block) * block_words;
  const int count = static_cast<int>(std::min<Index>(array.count - start, block_words));
  await_previous();
  admit_next();
  Pack<std::uint32_t> packs[search_packs] = {};
#pragma unroll
  for (int i = 0; i < search_packs; ++i) {
    const int at = 4 * (i * search_threads + threadIdx.x);
    if (at + 4 <= count) packs[i] = Pack<std::uint32_t>::load(array.words + start + at);
  }
  const unsigned mask = array.is_bf16 ? 0x7FFF0000 : 0x7FFFFFFF, shift = array.is_bf16 ? 16 : 0;
  const auto magnitude = [&](std::uint32_t word) { return std::max(word & mask, word << shift & mask); };
  unsigned largest = threadIdx.x < count % 4 ? magnitude(array.words[start + count - 1 - threadIdx.x]) : 0;
#pragma unroll
  for (int i = 0; i < 4 * search_packs; ++i) largest = std::max(largest, magnitude(packs[i / 4][i % 4]));
  largest = largest_in_block(largest);
  if (threadIdx.x == 0) atomicMax(array.largest, largest);
}

MergedLayer merged_layer(const detail::LinearWeight& weight) {
  require(weight.shape().numel() < Index{1} << 35, "a weight must have fewer than 2^35 elements, got the shape ",
          weight.shape());
  MergedLayer layer{.a = weight.lora.a.data<BFloat16>(),
                    .b = weight.lora.b.data<BFloat16>(),
                    .scale = static_cast<float>(weight.lora.scale),
                    .rank = static_cast<int>(weight.rank()),
                    .rows = static_cast<int>(weight.shape()[0])};
  if (const auto* nf4 = get_if<Nf4Tensor>(&weight.matrix)) {
    layer.matrix = nf4->packed.address();
    layer.absmax = nf4->absmax.data<float>();
    layer.block_bits = std::countr_zero(static_cast<unsigned>(nf4->block_size / 8));
  } else {
    layer.matrix = get<Tensor>(weight.matrix).data<BFloat16>();
  }
  return layer;
}

Merge merge_of(Layers layers) {
  Merge p{.cols = static_cast<int>(layers[0].shape()[1])};
  p.blocks_across = ceil_div(p.cols, merge_cols);
  for (const detail::LinearWeight& layer : layers) p.rows += static_cast<int>(layer.shape()[0]);
  return p;
}

void launch_merge(Stream stream, Merge p, Layers layers) {
  // One wave of blocks, unless the matrix is large enough for many.
  const auto blocks = [&] {
    Index bands = 0;
    for (const detail::LinearWeight& layer : layers) bands += ceil_div(layer.shape()[0], p.band_rows);
    return bands * p.blocks_across;
  };
  p.band_rows = step_rows;
  while (p.band_rows < most_steps * step_rows && blocks() > merge_blocks * sm_count()) p.band_rows += step_rows;
  const auto kernel = layers[0].is_quantized() ? merge<PackedRow> : merge<DenseRow>;
  int first_row = 0;
  for (auto next = layers.begin(); next != layers.end();) {
    Index bands = 0;
    for (p.count = 0; next != layers.end() && p.count < most_merged; ++next) {
      MergedLayer& layer = p.layers[p.count++] = merged_layer(*next);
      layer.first_row = std::exchange(first_row, first_row + layer.rows);
      layer.first_band = std::exchange(bands, bands + ceil_div(layer.rows, p.band_rows));
    }
    launch_early(kernel, {bands * p.blocks_across, merge_threads}, stream, p);
  }
}

}  // namespace

Tensor merged_weight(Stream stream, Layers layers) {
  Merge p = merge_of(layers);
  const Buffer merged = empty({p.rows, p.cols}, {DType::bf16, Device::cuda});
  p.merged = merged.data<BFloat16>();
  launch_merge(stream, p, layers);
  return merged;
}

void find_maxima(Stream stream, const Buffer& maxima, Layers layers) {
  Search p{};
  Index blocks = 0;
  const auto flush = [&] {
    launch_early(find_largest, {std::exchange(blocks, 0), search_threads}, stream, p);
    p.count = 0;
  };
  for (const detail::LinearWeight& layer : layers) {
    const Tensor& w = layer.is_quantized() ? get<Nf4Tensor>(layer.matrix).absmax : get<Tensor>(layer.matrix);
    auto* largest = static_cast<unsigned*>(maxima.address());
    for (const Tensor& t : {w, layer.lora.a, layer.lora.b}) {
      if (!t.defined()) break;
      if (p.count == most_searched) flush();
      p.arrays[p.count++] = {static_cast<const std::uint32_t*>(t.address()), largest++, t.bytes() / 4, blocks,
                             t.dtype() == DType::bf16};
      blocks += ceil_div(t.bytes() / 4, block_words);
    }
  }
  flush();
}

Fp8Matrix merged_fp8_weight(Stream stream, Layers layers, const Tensor& maxima, bool transposed) {
  Merge p = merge_of(layers);
  Fp8Matrix to = transposed ? Fp8Matrix::allocate(p.cols, p.rows) : Fp8Matrix::allocate(p.rows, p.cols);
  p.bytes = Buffer(to.bytes).data<std::uint8_t>(), p.scales = Buffer(to.scales).data<float>();
  p.maxima = maxima.data<float>(), p.transposed = transposed;
  for (const detail::LinearWeight& layer : layers)
    p.gain = std::max(p.gain, std::abs(static_cast<float>(layer.lora.scale)) * static_cast<float>(layer.rank()));
  launch_merge(stream, p, layers);
  return to;
}

}  // namespace pb::cuda
