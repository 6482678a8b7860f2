// The tape keeps no fp8 matrix, only scales: the VJP quantises x, h and W again as it transposes them. A product that
// only swiglu or its VJP reads is left without its rows' scales, which they apply.
#include <pullback/backends/cuda/gemm/adapter_gradients.h>
#include <pullback/backends/cuda/gemm/batched_copy.h>
#include <pullback/backends/cuda/gemm/fp8_linear.h>
#include <pullback/backends/cuda/gemm/merged_weight.h>

namespace pb::cuda {
namespace {

using detail::LinearCall;
using Layer = LinearCall::Layer;

/// A cotangent. It is in bf16 too if the layers that it reaches need that.
struct Cotangent {  // NOLINT(bugprone-exception-escape): as Tensor's assignment
  Tensor exact;
  Fp8Matrix quantized;
};

/// Layers that share an input.
struct Stack {
  Stream stream;
  std::span<const Layer> layers;
  Tensor maxima;
  Field& input_scales;

  Index outputs() const {
    Index n = 0;
    for (const Layer& layer : layers) n += layer.shape()[0];
    return n;
  }
  bool has_bias() const { return layers[0].bias.defined(); }
  bool trains(Buffer* Layer::* gradient) const { return std::ranges::any_of(layers, gradient); }
  bool trains_adapters() const { return trains(&Layer::d_lora_a) || trains(&Layer::d_lora_b); }

  /// Calls `f(layer, part)`, with each layer's part of `all` along `axis`.
  void for_each(const Tensor& all, int axis, const auto& f) const {
    Index first = 0;
    for (const Layer& layer : layers) {
      f(layer, all.narrowed(axis, first, layer.shape()[0]));
      first += layer.shape()[0];
    }
  }

  Tensor bias() const {
    if (layers.size() == 1 || !has_bias()) return layers[0].bias;
    const Tensor all = empty({1, outputs()}, layers[0].bias.options());
    BatchedCopy copies;
    for_each(all, 1, [&](const Layer& layer, const Tensor& own) { copies.copy(own, layer.bias); });
    copies.launch(stream);
    return all.reshaped({all.numel()});
  }

  /// Without `scaled`, y lacks the scales of x's rows.
  void project(const Tensor& y, const Fp8Matrix& x, bool scaled = true) const {
    if (!scaled || trains(&Layer::d_matrix)) input_scales.set(x.scales);
    find_maxima(stream, maxima, layers);
    fp8_gemm(stream, y, scaled ? x : Fp8Matrix{x.bytes}, merged_fp8_weight(stream, layers, maxima, false), bias());
  }

  /// g W.
  Tensor input_gradient(const Fp8Matrix& g) const {
    Tensor dx = empty({g.bytes.rows(), layers[0].shape()[1]}, {DType::bf16, Device::cuda});
    fp8_gemm(stream, dx, g, merged_fp8_weight(stream, layers, maxima, true));
    return dx;
  }

  /// Undefined unless a weight trains.
  TokenShifts shifts(const Cotangent& g) const {
    return trains(&Layer::d_matrix) ? token_shifts(stream, g.quantized.scales, input_scales) : TokenShifts{};
  }

  /// Those of biases and adapters.
  void exact_gradients(const Tensor& x, const Tensor& g) const {
    if (trains_adapters()) adapter_gradients(stream, layers, x, g);
    if (!trains(&Layer::d_bias)) return;
    for_each(g, 1, [](const Layer& layer, const Tensor& own) {
      if (layer.d_bias != nullptr) *layer.d_bias = sum_to(own, layer.bias.shape(), DType::fp32);
    });
  }

  /// x is as `transposed_operands` takes it.
  void weight_gradients(const Tensor& x, const Cotangent& g, const TokenShifts& shifts) const {
    if (!trains(&Layer::d_matrix)) return;
    const auto operands = transposed_operands(stream, g.quantized.bytes, x, shifts);
    const auto product = [&](const Tensor& rows) {
      Tensor dw = empty({rows.rows(), x.cols()}, x.options(DType::fp32));
      fp8_gemm(stream, dw, {rows}, operands.second);
      return dw;
    };
    // A small weight's GEMM would not fill the card. But the tape copies a gradient that is part of a larger one.
    constexpr Index large_weight = Index{3} << 19;
    const bool together = outputs() * x.cols() < large_weight * std::ssize(layers);
    for_each(together ? product(operands.first.bytes) : operands.first.bytes, 0,
             [&](const Layer& layer, const Tensor& own) {
               if (layer.d_matrix != nullptr) *layer.d_matrix = together ? own : product(own);
             });
  }

  /// For an input that is swiglu of `both`: sets the layers' gradients, and what is defined of `d_both`.
  void pull_back_gated(const Cotangent& d_both, const ScaledRows& both, GluActivation activation,
                       const Cotangent& g) const {
    Tensor dh = input_gradient({g.quantized.bytes});
    const TokenShifts token = shifts(g);
    const Tensor shifted_h = trains(&Layer::d_matrix) ? empty(dh.shape(), dh.options(DType::uint8)) : Tensor();
    swiglu_vjp(stream, {d_both.exact, d_both.quantized, trains_adapters() ? dh : Tensor(), shifted_h}, both,
               {dh, g.quantized.scales}, activation, token);
    exact_gradients(std::exchange(dh, {}), g.exact);  // it now holds h, if that is needed
    weight_gradients(shifted_h, g, token);
  }
};

/// The layers that read x, or else an MLP's last.
Stack stack_of(Stream stream, const LinearCall& call, bool last) {
  return {stream, call.stack(last), call.maxima->narrowed(0, last ? 1 : 0, 1),
          last ? *call.last_scales : *call.x_scales};
}

/// Gate and up. A bias comes after the scales, so then the product has applied both.
ScaledRows inner_of(const LinearCall& call, const Stack& first) {
  return {*call.inner, first.has_bias() ? Tensor() : Tensor(*call.x_scales)};
}

}  // namespace

void fp8_linear(Stream stream, const LinearCall& call) {
  const Tensor x = call.x.as_matrix(), y = call.y.as_matrix();
  call.maxima->set(zeros({2, maxima_count}, x.options(DType::fp32)));
  const Stack first = stack_of(stream, call, false);
  if (!call.mlp)
    return first.project(y, call.gated ? quantize_swiglu(stream, {x}, call.activation) : quantize_rows(stream, x));
  call.inner->set(empty({x.rows(), first.outputs()}, x.options()));
  first.project(*call.inner, quantize_rows(stream, x), first.has_bias());
  stack_of(stream, call, true).project(y, quantize_swiglu(stream, inner_of(call, first), call.activation));
}

void fp8_linear_vjp(Stream stream, const LinearCall& call) {
  const Tensor x = call.x.as_matrix();
  const Stack first = stack_of(stream, call, false);
  const bool multiplies = call.x.wants_grad() || first.trains(&Layer::d_matrix);
  Cotangent g{call.y.grad.as_matrix(), {}};
  if (multiplies || call.gated || call.mlp) g.quantized = quantize_rows(stream, g.exact);
  if (call.gated) {
    if (call.x.wants_grad()) call.x.grad = empty(call.x.shape(), x.options());
    return first.pull_back_gated({call.x.grad, {}}, {x}, call.activation, g);
  }
  if (call.mlp) {
    Cotangent d_inner;
    if (first.trains_adapters() || first.trains(&Layer::d_bias))
      d_inner.exact = empty(call.inner->shape(), x.options());
    if (multiplies) d_inner.quantized = Fp8Matrix::allocate(x.rows(), first.outputs());
    stack_of(stream, call, true).pull_back_gated(d_inner, inner_of(call, first), call.activation, g);
    g = d_inner;
  }
  first.exact_gradients(x, std::exchange(g.exact, {}));
  first.weight_gradients(x, g, first.shifts(g));
  if (call.x.wants_grad()) call.x.grad = first.input_gradient(g.quantized).reshaped(call.x.shape());
}

}  // namespace pb::cuda
