// What `stacked_linear` means with `fp8`, in unfused ops. A value that lands on the other side of one bf16 rounding may
// move by a whole step of e4m3, so this rounds exactly where the GPU's kernels do, and nowhere else.
#include <pullback/autograd/stop_gradient.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/concat.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/fake_quantize.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/random.h>
#include <pullback/ops/stacked_linear.h>
#include <pullback/ops/swiglu.h>

namespace pb::ops {
namespace {

using Fp8Layers = std::span<const detail::LinearWeight>;

/// As if it and its cotangent were stored in bf16.
Tensor as_stored(const Tensor& t) {
  return t.dtype() == DType::bf16 ? t : fake_quantize(t, Rounding::bf16, Rounding::bf16);
}

Tensor joined(const std::vector<Tensor>& parts, int axis) { return parts.size() == 1 ? parts[0] : concat(parts, axis); }

/// The adapters are merged into W.
Tensor merged_fp8_product(const Tensor& input, Fp8Layers layers) {
  // The tape would keep a bf16 input's gradient in fp32, which a kernel does not.
  const Tensor x = input.dtype() == DType::bf16 ? as_stored(widened(input)) : input;
  const auto wide = [&](const Tensor& t) { return to(t, x.dtype()); };
  std::vector<Tensor> matrices, exact;
  for (const detail::LinearWeight& layer : layers) {
    Tensor& w = matrices.emplace_back(wide(layer.dense(x.dtype())));
    Tensor& rest = exact.emplace_back(zeros(x.shape().slice(0, x.rank() - 1) + Shape{w.size(0)}, x.options()));
    if (layer.bias.defined()) rest = rest + wide(layer.bias);
    if (layer.rank() == 0) continue;
    const Tensor a = wide(layer.lora.a), b = wide(layer.lora.b);
    w = w + stop_gradient(matmul(b, a) * layer.lora.scale);
    // Zero, with the gradients that A and B have without fp8.
    const Tensor update = linear(linear(stop_gradient(x), a) * layer.lora.scale, b);
    rest = rest + (update - stop_gradient(update));
  }
  const Tensor y =
      linear(fake_quantize(x, Rounding::fp8_rows), fake_quantize(joined(matrices, 0), Rounding::fp8_tensor));
  return to(fake_quantize(y, Rounding::none, Rounding::fp8_rows) + joined(exact, -1), input.dtype());
}

/// An adapter with dropout cannot be merged. The base product is a call of its own, which may have a kernel.
Tensor fp8_product(const Tensor& x, Fp8Layers layers) {
  const auto drops = [](const detail::LinearWeight& layer) { return layer.rank() > 0 && layer.lora.dropout > 0; };
  if (std::ranges::none_of(layers, drops)) return merged_fp8_product(x, layers);
  const auto like_x = [&](const Tensor& t) { return t.defined() ? to(t, x.dtype()) : t; };
  std::vector<detail::LinearWeight> bases;
  std::vector<Tensor> updates;
  for (const detail::LinearWeight& layer : layers) {
    bases.push_back({.matrix = layer.matrix, .bias = like_x(layer.bias), .fp8 = true});
    if (!layer.is_quantized()) bases.back().matrix = like_x(get<Tensor>(layer.matrix));
    if (layer.rank() == 0) {
      updates.push_back(zeros(x.shape().slice(0, x.rank() - 1) + Shape{layer.shape()[0]}, x.options()));
      continue;
    }
    const Tensor kept = as_stored(call(Dropout{.x = as_stored(x), .key = layer.key, .p = layer.lora.dropout}).y);
    const Tensor low_rank = as_stored(as_stored(linear(kept, like_x(layer.lora.a))) * layer.lora.scale);
    updates.push_back(as_stored(linear(low_rank, like_x(layer.lora.b))));
  }
  StackedLinear base{.x = as_stored(x)};
  base.set_layers(bases);
  return as_stored(call(std::move(base)).y) + joined(updates, -1);
}

}  // namespace

void StackedLinear::compose_fp8() {
  const std::vector<detail::LinearWeight> all = layers();
  const Fp8Layers first = Fp8Layers(all).first(stacked_count());
  // The CPU is the reference in every dtype.
  Tensor a = x.device() == Device::cpu ? to(x, DType::fp64) : Tensor(x);
  if (mlp) a = fp8_product(a, first);
  if (mlp || gated) {
    const std::vector<Tensor> halves = split(as_stored(a), {a.cols() / 2, a.cols() / 2}, -1);
    a = as_stored(swiglu(halves[0], halves[1], activation));
  }
  y = to(fp8_product(a, mlp ? Fp8Layers(all).last(1) : first), x.dtype());
}

}  // namespace pb::ops
