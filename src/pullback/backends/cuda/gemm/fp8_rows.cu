// A block takes one row. Each thread computes its packs, keeps them in shared memory until the row's largest magnitude
// is known, and then rounds them. What does not fit there is read and computed a second time.
// Short rows that need no computing take a warp each, and wait in its registers.
#include <pullback/backends/cuda/gemm/fp8.h>

#include <pullback/backends/cuda/gemm/fp8.cuh>
#include <pullback/backends/cuda/kit/glu.cuh>
#include <pullback/backends/cuda/kit/overlap.cuh>
#include <pullback/backends/cuda/kit/ptx.cuh>

namespace pb::cuda {
namespace {

using Bf16Pack = Pack<BFloat16>;
using GeluGate = GluGate<GluActivation::gelu_tanh>;
constexpr Index most_kept_bytes = 96 << 10;
constexpr Index prefetched_bytes = 4 << 20;     // what memory delivers within its latency
constexpr int short_packs = 8, short_rows = 4;  // for each lane, and for each block

/// In packs, of which a row of h has `packs`, and a row of gate and up twice as many.
struct RowPass {
  const Bf16Pack *x, *cotangent;
  const float *x_scales, *cotangent_scales, *shifts;
  Fp8Pack *bytes, *shifted_h;
  float* scales;
  Bf16Pack *gradient, *h;
  int packs, kept_packs, rows, rows_ahead;
};

/// One row of a pass that reads this many arrays: x; gate and up; or those and the cotangent.
template <int Arrays, class Gate>
struct RowOf {
  static constexpr int halves = Arrays == 1 ? 1 : 2, results = Arrays == 3 ? 2 : 1;
  static constexpr int batch = 4 / Arrays;  // packs whose loads a thread has in flight
  using Inputs = std::array<Bf16Pack, Arrays>;
  using Results = std::array<Bf16Pack, results>;

  const RowPass& p;
  Index start = Index{blockIdx.x} * p.packs;
  float x_scale = own(p.x_scales), cotangent_scale = own(p.cotangent_scales), shift = own(p.shifts);

  __device__ static float own(const float* scales) { return scales != nullptr ? scales[blockIdx.x] : 1; }

  __device__ const Bf16Pack* input_at(int array, Index row_start, int pack) const {
    return array < 2 ? p.x + halves * row_start + array * p.packs + pack : p.cotangent + row_start + pack;
  }

  __device__ Inputs load(int pack) const {
    Inputs in;
#pragma unroll
    for (int i = 0; i < Arrays; ++i) in[i] = *input_at(i, start, pack);
    return in;
  }

  /// A block has loads in flight for only a part of its life, so it also asks for the row of one that starts later.
  __device__ void prefetch(int pack) const {
    if (blockIdx.x + p.rows_ahead >= p.rows) return;
#pragma unroll
    for (int i = 0; i < Arrays; ++i) ptx::prefetch(input_at(i, start + Index{p.rows_ahead} * p.packs, pack));
  }

  /// What is to be quantised. If `writes`, the VJP also stores its other results.
  __device__ Results compute(const Inputs& in, int pack, bool writes) const {
    if constexpr (Arrays == 1) {
      return in;
    } else {
      const auto gate = [&](int i) { return Gate(in[0][i] * x_scale); };
      const auto up = [&](int i) { return in[1][i] * x_scale; };
      const Bf16Pack h = make_pack<BFloat16, 8>([&](int i) { return gate(i).value * up(i); });
      if constexpr (Arrays == 2) {
        return {h};
      } else {
        const auto dh = [&](int i) { return in[2][i] * cotangent_scale; };
        const Results out{make_pack<BFloat16, 8>([&](int i) { return gate(i).slope * up(i) * dh(i); }),
                          make_pack<BFloat16, 8>([&](int i) { return gate(i).value * dh(i); })};
        if (writes && p.h != nullptr) store_whole(p.h + start + pack, h);
        if (writes && p.shifted_h != nullptr) p.shifted_h[start + pack] = to_e4m3(h, shift);
        if (writes && p.gradient != nullptr) {
          store_whole(p.gradient + 2 * start + pack, out[0]);
          store_whole(p.gradient + 2 * start + p.packs + pack, out[1]);
        }
        return out;
      }
    }
  }
};

/// Raises each half of `pair`, a magnitude in bf16, to the largest in that half of x's pairs.
__device__ void raise_to(std::uint32_t& pair, const Bf16Pack& x) {
#pragma unroll
  for (const std::uint32_t two : x.pairs) asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(two & 0x7FFF7FFF));
}

__device__ unsigned larger_half(std::uint32_t pair) { return std::max(pair << 16, pair & 0xFFFF0000); }

template <int Arrays, class Gate = Silu>
__global__ void __launch_bounds__(512, 2) quantize(const __grid_constant__ RowPass p) {
  using Row = RowOf<Arrays, Gate>;
  extern __shared__ Bf16Pack kept[];
  await_previous();
  admit_next();
  const Row row{p};
  const int threads = blockDim.x;
  std::uint32_t largest = 0;
#pragma unroll 1
  for (int first = threadIdx.x; first < p.packs; first += Row::batch * threads) {
    typename Row::Inputs in[Row::batch];
#pragma unroll
    for (int b = 0; b < Row::batch; ++b) in[b] = row.load(std::min(first + b * threads, p.packs - 1));
#pragma unroll
    for (int b = 0; Arrays > 1 && b < Row::batch; ++b) row.prefetch(std::min(first + b * threads, p.packs - 1));
#pragma unroll
    for (int b = 0; b < Row::batch; ++b) {
      const int pack = first + b * threads;
      const bool keeps = pack < p.kept_packs;
      // A pack that is to be read again must not yet have h written over its cotangent.
      const auto out = row.compute(in[b], pack, keeps || p.bytes == nullptr);
#pragma unroll
      for (int i = 0; i < Row::results; ++i) {
        raise_to(largest, out[i]);
        if (keeps) kept[i * p.kept_packs + pack] = out[i];
      }
    }
  }
  if (p.bytes == nullptr) return;

  const Fp8Scale scale(largest_in_block(larger_half(largest)));
  if (threadIdx.x == 0) p.scales[blockIdx.x] = scale.value;
  Fp8Pack* to = p.bytes + Row::results * row.start;
  int pack = threadIdx.x;
#pragma unroll 1
  for (; pack < p.kept_packs; pack += threads) {
#pragma unroll
    for (int i = 0; i < Row::results; ++i)
      to[i * p.packs + pack] = to_e4m3(Bf16Pack(kept[i * p.kept_packs + pack]), scale.inverse);
  }
#pragma unroll 1
  for (; pack < p.packs; pack += threads) {
    const auto out = row.compute(row.load(pack), pack, true);
#pragma unroll
    for (int i = 0; i < Row::results; ++i) to[i * p.packs + pack] = to_e4m3(out[i], scale.inverse);
  }
}

/// A block for each of these rows would be limited by the rate at which blocks start.
__global__ void __launch_bounds__(32 * short_rows) quantize_short(const __grid_constant__ RowPass p) {
  const Index row = Index{blockIdx.x} * short_rows + threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  await_previous();
  admit_next();
  if (row >= p.rows) return;
  const Bf16Pack* from = p.x + row * p.packs + lane;
  Bf16Pack kept[short_packs] = {};
#pragma unroll
  for (int i = 0; i < short_packs; ++i) {
    if (32 * i + lane < p.packs) kept[i] = from[32 * i];
  }
  std::uint32_t largest = 0;
#pragma unroll
  for (const Bf16Pack& pack : kept) raise_to(largest, pack);
  const Fp8Scale scale(__reduce_max_sync(~0U, larger_half(largest)));
  if (lane == 0) p.scales[row] = scale.value;
  Fp8Pack* to = p.bytes + row * p.packs + lane;
#pragma unroll
  for (int i = 0; i < short_packs && 32 * i + lane < p.packs; ++i) to[32 * i] = to_e4m3(kept[i], scale.inverse);
}

template <class T>
T* packs_of(const Tensor& t) {
  return t.defined() ? static_cast<T*>(t.address()) : nullptr;
}

template <int Arrays>
void launch_rows(Stream stream, RowPass p, const ScaledRows& x, const Fp8Matrix& to,
                 GluActivation activation = GluActivation::silu) {
  using Row = RowOf<Arrays, Silu>;
  constexpr Index pack_bytes = sizeof(typename Row::Results);
  p.x = packs_of<Bf16Pack>(x.values), p.x_scales = x.scales.data<float>();
  p.bytes = packs_of<Fp8Pack>(to.bytes), p.scales = packs_of<float>(to.scales);
  p.packs = static_cast<int>(x.values.cols() / Row::halves / 8);
  p.rows = static_cast<int>(x.values.rows());
  if (Arrays == 1 && p.packs <= 32 * short_packs)
    return launch_early(quantize_short, {ceil_div(p.rows, short_rows), 32 * short_rows}, stream, p);
  p.rows_ahead = static_cast<int>(ceil_div(prefetched_bytes, p.packs * Index{sizeof(typename Row::Inputs)}));
  p.kept_packs = p.bytes != nullptr ? static_cast<int>(std::min<Index>(p.packs, most_kept_bytes / pack_bytes)) : 0;
  // Rounds of equal size. Where few rows fit a multiprocessor, each needs more threads to keep memory busy.
  const Index shared = p.kept_packs * pack_bytes, batches = ceil_div(p.packs, Row::batch);
  const Index threads = round_up(ceil_div(batches, ceil_div(batches, shared > 48 << 10 ? 512 : 256)), 32);
  void (*kernel)(RowPass) = quantize<Arrays>;
  if constexpr (Arrays > 1) kernel = activation == GluActivation::gelu_tanh ? quantize<Arrays, GeluGate> : kernel;
  launch_early(kernel, {x.values.rows(), static_cast<int>(threads), static_cast<int>(shared)}, stream, p);
}

struct Rescaling {
  const void* from;
  const float* scales;
  const Bf16Pack* bias;
  Bf16Pack* to;
  int packs;
  bool is_wide;
};

/// A block takes a row.
__global__ void rescale(const __grid_constant__ Rescaling p) {
  await_previous();
  admit_next();
  const Index start = Index{blockIdx.x} * p.packs;
  const float scale = p.scales[blockIdx.x];
  for (int pack = threadIdx.x; pack < p.packs; pack += blockDim.x) {
    const Bf16Pack bias = p.bias != nullptr ? p.bias[pack] : Bf16Pack{};
    const auto finish = [&]<class P>(P in) {
      store_whole(p.to + start + pack, make_pack<BFloat16, 8>([&](int i) { return fmaf(in[i], scale, bias[i]); }));
    };
    p.is_wide ? finish(static_cast<const Pack<float, 8>*>(p.from)[start + pack])
              : finish(static_cast<const Bf16Pack*>(p.from)[start + pack]);
  }
}

}  // namespace

Fp8Matrix Fp8Matrix::allocate(Index rows, Index cols) {
  return {empty({rows, cols}, {DType::uint8, Device::cuda}), empty({rows}, {DType::fp32, Device::cuda})};
}

Fp8Matrix quantize_rows(Stream stream, const Tensor& x) {
  Fp8Matrix to = Fp8Matrix::allocate(x.rows(), x.cols());
  launch_rows<1>(stream, {}, {x}, to);
  return to;
}

Fp8Matrix quantize_swiglu(Stream stream, const ScaledRows& both, GluActivation activation) {
  Fp8Matrix to = Fp8Matrix::allocate(both.values.rows(), both.values.cols() / 2);
  launch_rows<2>(stream, {}, both, to, activation);
  return to;
}

void swiglu_vjp(Stream stream, const SwigluGradients& to, const ScaledRows& both, const ScaledRows& cotangent,
                GluActivation activation, const TokenShifts& shifts) {
  const RowPass p{.cotangent = packs_of<Bf16Pack>(cotangent.values),
                  .cotangent_scales = cotangent.scales.data<float>(),
                  .shifts = shifts.factors.data<float>(),
                  .shifted_h = packs_of<Fp8Pack>(to.shifted_h),
                  .gradient = packs_of<Bf16Pack>(to.gradient),
                  .h = packs_of<Bf16Pack>(to.h)};
  launch_rows<3>(stream, p, both, to.quantized, activation);
}

void apply_scales(Stream stream, const Buffer& to, const ScaledRows& from, const Tensor& bias) {
  const Index packs = to.cols() / 8, threads = round_up(ceil_div(packs, ceil_div(packs, 256)), 32);
  launch_early(rescale, {to.rows(), static_cast<int>(threads)}, stream,
               Rescaling{from.values.address(), from.scales.data<float>(), packs_of<Bf16Pack>(bias),
                         packs_of<Bf16Pack>(to), static_cast<int>(packs), from.values.dtype() == DType::fp32});
}

}  // namespace pb::cuda
