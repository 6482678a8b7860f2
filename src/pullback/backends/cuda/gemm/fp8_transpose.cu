// The operands of dW, since fp8 products take only matrices that are contiguous along the sum. A lane transposes 16
// tokens of 8 columns in its registers, and a warp's 64 x 64 fill whole sectors both ways.
#include <pullback/backends/cuda/gemm/fp8.h>

#include <cfloat>
#include <pullback/backends/cuda/gemm/fp8.cuh>
#include <pullback/backends/cuda/kit/overlap.cuh>

namespace pb::cuda {
namespace {

constexpr int warp_side = 64, block_tokens = 2 * warp_side, block_cols = 4 * warp_side;

struct Shifting {
  const float *g_scales, *x_scales;
  float *factors, *scale;
  int tokens, padded;
};

/// Each of a few blocks finds the largest product, and writes its share of the factors. A token that is zero in g or x
/// has a product of 0, and one that is not finite NaN, which fmaxf ignores.
__global__ void __launch_bounds__(1024) find_shifts(const __grid_constant__ Shifting p) {
  await_previous();
  admit_next();
  float largest = FLT_MIN;
#pragma unroll 8
  for (int t = threadIdx.x; t < p.tokens; t += 1024) largest = fmaxf(largest, p.g_scales[t] * p.x_scales[t]);
  largest = __uint_as_float(largest_in_block(__float_as_uint(largest)));
  if (thread_index() == 0) *p.scale = largest;
  const float inverse = 1 / largest;
#pragma unroll 1
  for (Index t = thread_index(); t < p.padded; t += 1024 * gridDim.x) {
    const float product = t < p.tokens ? p.g_scales[t] * p.x_scales[t] : 0;
    p.factors[t] = product > 0 ? p.g_scales[t] * inverse : product;
  }
}

struct Transposing {
  struct Operand {
    const void* from;
    const float* factors;  // null if `from` is bytes
    std::uint8_t* to;
    int cols, blocks_across;
  } operands[2];
  int tokens, padded;
};

__global__ void __launch_bounds__(256, 2) transpose_tokens(const __grid_constant__ Transposing p) {
  const unsigned across = p.operands[0].blocks_across + p.operands[1].blocks_across;
  const int band = blockIdx.x / across, place = blockIdx.x % across, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const bool second = place >= p.operands[0].blocks_across;
  const Transposing::Operand& own = p.operands[second];
  const int token = band * block_tokens + warp / 4 * warp_side + lane % 4 * 16;
  const int col =
      (place - (second ? p.operands[0].blocks_across : 0)) * block_cols + warp % 4 * warp_side + lane / 4 * 8;
  await_previous();
  admit_next();
  if (token >= p.padded || col >= own.cols) return;

  const auto load = [&]<class P>(P(&rows)[16]) {
    const P* from = static_cast<const P*>(own.from) + (Index{token} * own.cols + col) / 8;
#pragma unroll
    for (int r = 0; r < 16; ++r, from += own.cols / 8) rows[r] = token + r < p.tokens ? *from : P{};
  };
  Fp8Pack rows[16];
  if (own.factors == nullptr) {
    load(rows);
  } else {
    Pack<BFloat16> wide[16];
    load(wide);
    const auto factors = Pack<float, 16>::load(own.factors + token);
#pragma unroll
    for (int r = 0; r < 16; ++r) rows[r] = to_e4m3(wide[r], factors[r]);
  }
  store_transposed(own.to + Index{col} * p.padded + token, p.padded, rows);
}

}  // namespace

TokenShifts token_shifts(Stream stream, const Tensor& g_scales, const Tensor& x_scales) {
  const Index tokens = g_scales.numel(), padded = round_up(tokens, warp_side);
  const Buffer factors = empty({padded}, g_scales.options()), scale = empty({1}, g_scales.options());
  launch_early(find_shifts, {std::min<Index>(ceil_div(padded, 1024), 64), 1024}, stream,
               Shifting{g_scales.data<float>(), x_scales.data<float>(), factors.data<float>(), scale.data<float>(),
                        static_cast<int>(tokens), static_cast<int>(padded)});
  return {factors, scale};
}

std::pair<Fp8Matrix, Fp8Matrix> transposed_operands(Stream stream, const Tensor& g_bytes, const Tensor& x,
                                                    const TokenShifts& shifts) {
  const Index padded = shifts.factors.numel();
  const Buffer g_to = empty({g_bytes.cols(), padded}, g_bytes.options()),
               x_to = empty({x.cols(), padded}, g_bytes.options());
  const auto operand = [&](const Tensor& from, const Buffer& to) {
    return Transposing::Operand{from.address(), from.dtype() == DType::bf16 ? shifts.factors.data<float>() : nullptr,
                                to.data<std::uint8_t>(), static_cast<int>(from.cols()),
                                static_cast<int>(ceil_div(from.cols(), block_cols))};
  };
  const Transposing p{{operand(g_bytes, g_to), operand(x, x_to)}, static_cast<int>(x.rows()), static_cast<int>(padded)};
  const Index across = p.operands[0].blocks_across + p.operands[1].blocks_across;
  launch_early(transpose_tokens, {ceil_div(padded, block_tokens) * across, 256}, stream, p);
  return {{g_to}, {x_to, shifts.scale}};
}

}  // namespace pb::cuda
