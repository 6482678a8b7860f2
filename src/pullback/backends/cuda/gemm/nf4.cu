#include <pullback/backends/nf4.h>

#include <bit>
#include <pullback/backends/cuda/gemm/nf4.cuh>
#include <pullback/backends/cuda/launch.cuh>

namespace pb::ops {
namespace {

constexpr int decode_threads = 256, packs_per_thread = 4;

/// A warp takes a block of weights, and reads it twice: for its maximum, and then from the cache for its bytes.
template <class T>
__global__ void encode(const T* weight, std::uint8_t* packed, float* absmax, Index count, Index block_size,
                       cuda::Fault not_finite) {
  const Index block = cuda::thread_index() / 32, first = block * block_size, end = std::min(first + block_size, count);
  const int lane = threadIdx.x % 32;
  if (first >= count) return;  // the whole warp

  float largest = 0;
  for (Index i = first + lane; i < end; i += 32) {
    const float value = convert<float>(weight[i]);
    if (!isfinite(value)) not_finite.report(i, count);
    largest = fmaxf(largest, fabsf(value));
  }
  // Floats that are not negative are ordered as their bits are.
  largest = __uint_as_float(__reduce_max_sync(0xFFFFFFFFU, __float_as_uint(largest)));
  if (lane == 0) absmax[block] = largest;
  const float inverse = __frcp_rn(largest);
  for (Index i = first + 2 * lane; i < end; i += 64) packed[i / 2] = nf4::byte_at(weight, i, end, inverse);
}

/// Four fifths of the traffic or more is stores, so a thread makes packs of 16 bytes, and a warp stores 512 in a row.
/// All of a thread's loads are issued before the first is used.
/// A block of 2^`block_bits` weights holds a whole number of packs.
template <class T>
__global__ void __launch_bounds__(decode_threads)
    decode(const std::uint8_t* __restrict__ packed, const float* __restrict__ absmax, T* __restrict__ weight,
           Index count, int block_bits) {
  constexpr int n = cuda::pack_size<T>, step = decode_threads * n;
  using Word = std::conditional_t<n == 8, std::uint32_t, std::uint16_t>;
  const Index first = Index{blockIdx.x} * packs_per_thread * step + threadIdx.x * n;

  std::uint32_t words[packs_per_thread] = {};
  float scales[packs_per_thread] = {};
#pragma unroll
  for (int p = 0; p < packs_per_thread; ++p) {
    const Index at = first + p * step;
    if (at + n > count) continue;
    words[p] = *reinterpret_cast<const Word*>(packed + (at >> 1));
    scales[p] = absmax[at >> block_bits];
  }
  const cuda::Nf4Levels& levels = cuda::Nf4Levels::load();

#pragma unroll
  for (int p = 0; p < packs_per_thread; ++p) {
    const Index at = first + p * step;
    if (at + n > count) continue;
    levels.decode<T>(words[p], scales[p]).store(weight + at);
  }

  // The elements after the last whole pack.
  const Index i = count / n * n + threadIdx.x;
  if (blockIdx.x == 0 && i < count)
    weight[i] = convert<T>(levels.at[packed[i / 2] >> (i % 2 == 0 ? 4 : 0) & 15] * absmax[i >> block_bits]);
}

}  // namespace

void Nf4Quantize::cuda(Stream stream) {
  cuda::with_float(weight.dtype(), [&]<class T>() {
    cuda::launch(encode<T>, cuda::per_item(32 * absmax.numel()), stream, weight.data<T>(), packed.data<std::uint8_t>(),
                 absmax.data<float>(), weight.numel(), block_size,
                 cuda::fault("nf4_quantize: element {0} of the {1} in weight is not finite"));
  });
}

void Nf4Dequantize::cuda(Stream stream) {
  cuda::with_float(dtype, [&]<class T>() {
    const Index blocks = ceil_div(weight.numel(), decode_threads * packs_per_thread * cuda::pack_size<T>);
    cuda::launch(decode<T>, {blocks, decode_threads}, stream, packed.data<std::uint8_t>(), absmax.data<float>(),
                 weight.data<T>(), weight.numel(), std::countr_zero(static_cast<std::uint64_t>(block_size)));
  });
}

}  // namespace pb::ops
