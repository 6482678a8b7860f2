#include <pullback/backends/cpu/parallel.h>
#include <pullback/backends/nf4.h>

#include <cmath>

namespace pb::ops {
namespace {

/// The two levels that each byte stands for.
constexpr auto level_pairs = [] {
  std::array<std::array<float, 2>, 256> pairs{};
  for (std::size_t byte = 0; byte < pairs.size(); ++byte) pairs[byte] = {nf4_levels[byte >> 4], nf4_levels[byte & 15]};
  return pairs;
}();

/// Calls `f(block, its first element, its number of elements)` for each block, on all threads.
template <class F>
void for_blocks(Index count, Index block_size, const F& f) {
  cpu::parallel_for(ceil_div(count, block_size), cpu::row_grain(block_size), [&](Index begin, Index end) {
    for (Index block = begin; block < end; ++block)
      f(block, block * block_size, std::min(block_size, count - block * block_size));
  });
}

template <class T>
void decode_block(const std::uint8_t* __restrict bytes, float absmax, T* __restrict weight, Index count) {
  for (Index j = 0; j < count / 2; ++j) {
    const auto& [first, second] = level_pairs[bytes[j]];
    weight[2 * j] = first * absmax;
    weight[2 * j + 1] = second * absmax;
  }
  if (count % 2 == 1) weight[count - 1] = level_pairs[bytes[count / 2]][0] * absmax;
}

}  // namespace

void Nf4Quantize::cpu() {
  const Tensor single = weight.dtype() == DType::fp32 ? Tensor(weight) : weight.copy(weight.options(DType::fp32));
  const auto* values = single.data<float>();
  auto* bytes = packed.data<std::uint8_t>();
  auto* maxima = absmax.data<float>();
  for_blocks(weight.numel(), block_size, [&](Index block, Index first, Index count) {
    const Index end = first + count;
    float largest = 0;
    for (Index i = first; i < end; ++i) {
      require(std::isfinite(values[i]), "element ", i, " of weight is not finite in fp32");
      largest = std::max(largest, std::abs(values[i]));
    }
    maxima[block] = largest;
    const float inverse = 1 / largest;
    for (Index i = first; i < end; i += 2) bytes[i / 2] = nf4::byte_at(values, i, end, inverse);
  });
}

void Nf4Dequantize::cpu() {
  const auto* bytes = packed.data<std::uint8_t>();
  const auto* maxima = absmax.data<float>();
  with_type<double, float>(weight.dtype(), [&]<class T>() {
    T* values = weight.data<T>();
    for_blocks(weight.numel(), block_size, [&](Index block, Index first, Index count) {
      decode_block(bytes + first / 2, maxima[block], values + first, count);
    });
  });
}

}  // namespace pb::ops
