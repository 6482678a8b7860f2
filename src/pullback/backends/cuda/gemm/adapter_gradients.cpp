// Each of x and g is projected to the adapter's rank, and then multiplied by the other's projection. The larger does
// both in one pass, between two passes over the smaller.
#include <pullback/backends/cuda/gemm/adapter_gradients.h>
#include <pullback/backends/cuda/gemm/skinny_gemm.h>

namespace pb::cuda {
namespace {

/// Up to this size, a second read from the cache costs less than a third pass's launches.
constexpr Index cached_bytes = Index{12} << 20;

using Gemms = std::vector<SkinnyGemm>;

Gemms projections(Gemms all) {
  for (SkinnyGemm& item : all) item.left = item.by_cols = Tensor();
  return all;
}

Gemms gradients(Gemms all) {
  for (SkinnyGemm& item : all) item.right = item.by_rows = Tensor();
  return all;
}

Tensor gradient(const Shape& shape, Buffer* wanted) {
  Tensor made = empty(shape, {DType::fp32, Device::cuda});
  if (wanted != nullptr) *wanted = made;
  return made;
}

}  // namespace

void adapter_gradients(Stream stream, std::span<const detail::LinearCall::Layer> layers, const Tensor& x,
                       const Tensor& g) {
  Gemms with_x, with_g;
  Index next = 0;
  for (const detail::LinearCall::Layer& layer : layers) {
    const Index rank = layer.rank(), count = layer.shape()[0], first = std::exchange(next, next + count);
    if (layer.d_lora_a == nullptr && layer.d_lora_b == nullptr) continue;
    const Tensor d_a = gradient({rank, x.cols()}, layer.d_lora_a), d_b = gradient({count, rank}, layer.d_lora_b);
    if (rank == 0) continue;
    const Shape low_rank{x.rows(), round_up(rank, 8)};
    const Tensor of_x = empty(low_rank, x.options()), of_g = empty(low_rank, x.options());
    const auto scale = static_cast<float>(layer.lora.scale);
    with_x.push_back({.count = x.cols(),
                      .right = layer.lora.a.transposed(),
                      .by_rows = of_x,
                      .scale = scale,
                      .left = of_g,
                      .by_cols = d_a,
                      .source = x});
    with_g.push_back({.first = first,
                      .count = count,
                      .right = layer.lora.b,
                      .by_rows = of_g,
                      .scale = scale,
                      .left = of_x,
                      .by_cols = d_b.transposed(),
                      .source = g});
  }

  const auto pass = [&](const Gemms& all) { skinny_gemm(stream, {x}, all); };
  if (std::max(x.bytes(), g.bytes()) <= cached_bytes) {
    with_x.insert(with_x.end(), with_g.begin(), with_g.end());
    pass(projections(with_x));
    return pass(gradients(with_x));
  }
  const bool x_is_smaller = std::ssize(with_x) * x.cols() <= g.cols();  // each adapter reads all of x
  const Gemms &smaller = x_is_smaller ? with_x : with_g, &larger = x_is_smaller ? with_g : with_x;
  pass(projections(smaller));
  pass(larger);
  pass(gradients(smaller));
}

}  // namespace pb::cuda
