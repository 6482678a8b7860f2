#include <pullback/backends/cuda/gemm/lora_dropout.h>
#include <pullback/core/generator.h>

#include <cmath>
#include <pullback/backends/cuda/gemm/lora.cuh>
#include <pullback/backends/cuda/kit/overlap.cuh>
#include <pullback/backends/cuda/kit/ptx.cuh>

namespace pb::cuda {
namespace {

constexpr int threads = 256, most_terms = 4;
using Eight = Pack<BFloat16>;
using Four = Pack<BFloat16, 4>;

struct Draw {
  std::uint32_t* words;
  Index count;
  const Index* key;
  std::uint32_t last_dropped;  // the largest random word that drops its element
};

__global__ void __launch_bounds__(threads) draw_bits(const Draw p) {
  const Index at = thread_index();
  await_previous();
  admit_next();
  if (at >= p.count) return;
  std::uint32_t word = 0;
#pragma unroll
  for (int block = 0; block < 8; ++block) {
    const RandomBits bits = philox(p.key[0], p.key[1], at << 3 | block);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (bits.word[i] > p.last_dropped) word |= 1U << (4 * block + i);
    }
  }
  p.words[at] = word;
}

struct Params {
  struct Term {
    RowMajor left, right;
    const std::uint8_t* mask;
    int rank;
  };

  RowMajor sum;
  int rows, cols, count;
  bool accumulate;
  Term terms[most_terms];
};

/// A warp takes 32 x 32 of the sum, with no shared memory. The tensor cores see its columns in an order that leaves
/// each lane 8 neighbours in a row, which are one byte of a mask and one store; and its ranks in one that leaves it 4.
__global__ void __launch_bounds__(threads, 2) masked_gemms(const __grid_constant__ Params p) {
  const Index warp = thread_index() / 32, tiles = (p.cols + 31) / 32;
  const int down = threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
  const int top = static_cast<int>(warp / tiles * 32), col = static_cast<int>(warp % tiles * 32) + 8 * quad;
  // Past the edges, loads repeat the last row or pack.
  const auto row_of = [&](int r) { return min(top + down + 8 * r, p.rows - 1); };
  const int source_col = min(col, p.cols - 8);
  await_previous();
  admit_next();
  if (top >= p.rows) return;  // the whole warp

  Eight total[4] = {};
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    if (p.accumulate) total[r] = Eight::load(p.sum.at(row_of(r), source_col));
  }
  for (int t = 0; t < p.count; ++t) {
    const Params::Term& term = p.terms[t];
    unsigned bits[4];
#pragma unroll
    for (int r = 0; r < 4; ++r) bits[r] = term.mask[Index{row_of(r)} * (p.cols / 8) + source_col / 8];
    float c[4][8] = {};
    for (int k = 0; k < term.rank; k += 16) {
      Eight right[2] = {};
      std::uint32_t left[2][4] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int rank = k + down / 2 * 4 + 2 * half + down % 2;
        if (rank < term.rank) right[half] = Eight::load(term.right.at(rank, source_col));
      }
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const Four own = k + 4 * quad < term.rank ? Four::load(term.left.at(row_of(r), k + 4 * quad)) : Four{};
        left[r / 2][r % 2] = own.pairs[0], left[r / 2][2 + r % 2] = own.pairs[1];
      }
#pragma unroll
      for (int j = 0; j < 8; j += 2) {
        const std::uint32_t b0 = ptx::transposed(right[0].pairs[j / 2]), b1 = ptx::transposed(right[1].pairs[j / 2]);
        ptx::mma(c[0][j], c[0][j + 1], c[1][j], c[1][j + 1], left[0], b0, b1);
        ptx::mma(c[2][j], c[2][j + 1], c[3][j], c[3][j + 1], left[1], b0, b1);
      }
    }
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const Eight kept = masked(make_pack<BFloat16, 8>([&](int i) { return c[r][i]; }), bits[r]);
      total[r] = t == 0 && !p.accumulate ? kept : make_pack<BFloat16, 8>([&](int i) { return total[r][i] + kept[i]; });
    }
  }
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    if (top + down + 8 * r < p.rows && col < p.cols) store_whole(p.sum.at(row_of(r), col), total[r]);
  }
}

}  // namespace

// `dropout` drops where a word's high 24 bits, as a fraction, are below p in fp32.
void draw_mask(Stream stream, const Buffer& mask, const Tensor& key, double p) {
  const auto fractions = static_cast<std::uint64_t>(std::ceil(static_cast<float>(p) * 0x1p24));
  launch_early(draw_bits, per_item(mask.numel(), threads), stream,
               Draw{static_cast<std::uint32_t*>(mask.address()), mask.numel(), key.data<Index>(),
                    static_cast<std::uint32_t>((fractions << 8) - 1)});
}

void sum_masked_gemms(Stream stream, const Buffer& sum, std::span<const MaskedGemm> terms) {
  for (auto next = terms.begin(); next != terms.end();) {
    Params params{row_major(sum), static_cast<int>(sum.rows()), static_cast<int>(sum.cols()), 0, next != terms.begin()};
    for (; next != terms.end() && params.count < most_terms; ++next)
      params.terms[params.count++] = {row_major(next->left), row_major(next->right), bytes_of(next->mask),
                                      static_cast<int>(next->left.cols())};
    launch_early(masked_gemms, per_item(ceil_div(sum.rows(), 32) * round_up(sum.cols(), 32), threads), stream, params);
  }
}

}  // namespace pb::cuda
