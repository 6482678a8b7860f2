#include <pullback/backends/cuda/gemm/batched_copy.h>
#include <pullback/backends/nf4.h>

#include <pullback/backends/cuda/launch.cuh>

namespace pb::ops {
namespace {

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

/// The few elements from `first`, which fill no pack.
template <class T>
__global__ void decode_tail(const std::uint8_t* packed, const float* absmax, T* weight, Index first, Index block_size) {
  static __device__ const std::array<float, 16> levels = nf4_levels;
  const Index i = first + threadIdx.x;
  weight[i] = convert<T>(levels[packed[i / 2] >> (i % 2 == 0 ? 4 : 0) & 15] * absmax[i / block_size]);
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
  const Index packs = weight.numel() / 8, rest = weight.numel() % 8;
  cuda::BatchedCopy copies;
  copies.copy(weight.view({packs, 8}, {8, 1}), Nf4Tensor{packed, absmax, shape, block_size});
  copies.launch(stream);
  cuda::with_float(dtype, [&]<class T>() {
    cuda::launch(decode_tail<T>, {rest > 0 ? 1 : 0, static_cast<int>(rest)}, stream, packed.data<std::uint8_t>(),
                 absmax.data<float>(), weight.data<T>(), 8 * packs, block_size);
  });
}

}  // namespace pb::ops
