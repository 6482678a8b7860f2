// A warp makes 32 rows and 64 columns of W', and each lane a square of 8 x 8. The tensor cores compute (B A)^T with its
// rows and columns ordered so that they leave just that square in the lane, and nothing passes through shared memory.
#include <pullback/backends/cuda/gemm/merged_weight.h>

#include <bit>
#include <pullback/backends/cuda/gemm/fp8.cuh>
#include <pullback/backends/cuda/kit/overlap.cuh>
#include <pullback/backends/cuda/kit/ptx.cuh>

namespace pb::cuda {
namespace {

constexpr int merge_threads = 128, merge_rows = 64, merge_cols = 128, most_merged = 8;
using Layers = std::span<const detail::LinearCall::Layer>;
using Square = float[8][8];

struct MergedLayer {
  const void* matrix;
  const float* absmax;  // null if `matrix` is dense
  const BFloat16 *a, *b;
  float scale;
  int rank, rows, first_row, block_bits;  // a block has 2^block_bits packs
  unsigned first_band;                    // of `merge_rows` rows
};

struct Merge {
  BFloat16* merged;  // null for fp8
  std::uint8_t* bytes;
  float* scales;
  const float* maxima;
  float gain;  // the largest |scale| rank
  bool transposed;
  int rows, cols, count;
  unsigned blocks_across;
  MergedLayer layers[most_merged];
};

/// Adds B A to the square whose rows start at `top` + 8 (lane % 4), and whose columns start at `col`.
__device__ void add_adapter(Square& sums, const MergedLayer& layer, int cols, int top, int col) {
  const int b_row = std::min<int>(top + threadIdx.x % 32 / 8 * 8, layer.rows - 8) + threadIdx.x / 4 % 2;
#pragma unroll 1
  for (int first = 0; first < layer.rank; first += 16) {
    // A lane loads four ranks of both.
    const int rank = first + ptx::thread_in_block() % 4 * 4, present = layer.rank - rank;
    const BFloat16* a_from = layer.a + Index{rank} * cols + col;
    const auto* b_from = reinterpret_cast<const std::uint16_t*>(layer.b) + Index{b_row} * layer.rank + rank;
    Pack<BFloat16> a[4] = {};
    uint2 b[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i, a_from += cols) {
      if (i < present) a[i] = Pack<BFloat16>::load(a_from);
    }
    if (layer.rank % 4 == 0) {
#pragma unroll
      for (int i = 0; i < 4; ++i, b_from += 2 * layer.rank) {
        if (present > 0) b[i] = *reinterpret_cast<const uint2*>(b_from);
      }
    } else {
      const auto pair = [&](int i) {
        return (i < present ? b_from[i] : 0U) | (i + 1 < present ? b_from[i + 1] : 0U) << 16;
      };
#pragma unroll
      for (int i = 0; i < 4; ++i, b_from += 2 * layer.rank) b[i] = {pair(0), pair(2)};
    }
#pragma unroll
    for (int c = 0; c < 8; c += 2) {
      const auto ranks = [&](int i, int half) {
        return __byte_perm(a[i].pairs[c / 2], a[i + 1].pairs[c / 2], half == 0 ? 0x5410 : 0x7632);
      };
      const std::uint32_t left[4] = {ranks(0, 0), ranks(0, 1), ranks(2, 0), ranks(2, 1)};
#pragma unroll
      for (int r = 0; r < 8; r += 2)
        ptx::mma(sums[r][c], sums[r + 1][c], sums[r][c + 1], sums[r + 1][c + 1], left, b[r / 2].x, b[r / 2].y);
    }
  }
}

__device__ void store_fp8(const Merge& p, const Pack<BFloat16> (&merged)[8], int row, int col) {
  const float bound = fmaf(p.gain * p.maxima[1], p.maxima[2], p.maxima[0]);
  const Fp8Scale scale(pack_bf16(0, bound) & 0x7FFF0000);
  Fp8Pack rows[8];
#pragma unroll
  for (int r = 0; r < 8; ++r) rows[r] = to_e4m3(merged[r], scale.inverse);
  if (p.transposed) {
    store_transposed(p.bytes + Index{col} * p.rows + row, p.rows, rows);
  } else {
    std::uint8_t* to = p.bytes + Index{row} * p.cols + col;
#pragma unroll
    for (int r = 0; r < 8; ++r, to += p.cols) store_whole(to, rows[r]);
  }
  if ((p.transposed ? row : col) == 0)
    make_pack<float, 8>([&](int /*i*/) { return scale.value; }).store(p.scales + (p.transposed ? col : row));
}

__global__ void __launch_bounds__(merge_threads, 4) merge(const __grid_constant__ Merge p) {
  // The levels lie in 16 different banks, so look-ups never conflict.
  static __device__ const std::array<float, 16> table = nf4_levels;
  __shared__ float levels[16];
  const float level = table[threadIdx.x % 16];

  const unsigned band = blockIdx.x / p.blocks_across, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int index = 0;
  while (index + 1 < p.count && p.layers[index + 1].first_band <= band) ++index;
  const MergedLayer& layer = p.layers[index];
  const int top = (band - layer.first_band) * merge_rows + warp / 2 * 32, own_row = top + lane % 4 * 8;
  const int own_col = (blockIdx.x - band * p.blocks_across) * merge_cols + warp % 2 * 64 + lane / 4 * 8;
  // Past the edges a lane repeats the last square, and stores nothing.
  const int row = std::min(own_row, layer.rows - 8), col = std::min(own_col, p.cols - 8);
  const unsigned row_packs = p.cols / 8, pack = row * row_packs + col / 8;
  await_previous();
  admit_next();

  std::uint32_t words[8];
  float absmax[8];
#pragma unroll
  for (int r = 0; r < 8 && layer.absmax != nullptr; ++r) {
    words[r] = static_cast<const std::uint32_t*>(layer.matrix)[pack + r * row_packs];
    absmax[r] = layer.absmax[(pack + r * row_packs) >> layer.block_bits];
  }
  Square sums = {};
  add_adapter(sums, layer, p.cols, top, col);
  if (threadIdx.x < 16) levels[threadIdx.x] = level;
  __syncthreads();

  Pack<BFloat16> merged[8];
  if (layer.absmax != nullptr) {
#pragma unroll
    for (int r = 0; r < 8; ++r) {
      // Each byte is a level's offset in the table. The high nibble comes first.
      const std::uint32_t offsets[2] = {words[r] >> 2 & 0x3C3C3C3C, words[r] << 2 & 0x3C3C3C3C};
      merged[r] = make_pack<BFloat16, 8>([&](int c) {
        const char* at = reinterpret_cast<const char*>(levels) + __byte_perm(offsets[c % 2], 0, 0x4440 + c / 2);
        return fmaf(layer.scale, sums[r][c], *reinterpret_cast<const float*>(at) * absmax[r]);
      });
    }
  } else {
#pragma unroll
    for (int r = 0; r < 8; ++r) {
      const Pack<BFloat16> dense = static_cast<const Pack<BFloat16>*>(layer.matrix)[pack + r * row_packs];
      merged[r] = make_pack<BFloat16, 8>([&](int c) { return fmaf(layer.scale, sums[r][c], dense[c]); });
    }
  }
  if (own_row != row || own_col != col) return;
  if (p.merged == nullptr) return store_fp8(p, merged, layer.first_row + row, col);
  BFloat16* to = p.merged + Index{layer.first_row + row} * p.cols + col;
#pragma unroll
  for (int r = 0; r < 8; ++r, to += p.cols) store_whole(to, merged[r]);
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
  int first_row = 0;
  for (auto next = layers.begin(); next != layers.end();) {
    Index bands = 0;
    for (p.count = 0; next != layers.end() && p.count < most_merged; ++next) {
      MergedLayer& layer = p.layers[p.count++] = merged_layer(*next);
      layer.first_row = std::exchange(first_row, first_row + layer.rows);
      layer.first_band = std::exchange(bands, bands + ceil_div(layer.rows, merge_rows));
    }
    launch_early(merge, {bands * p.blocks_across, merge_threads}, stream, p);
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
