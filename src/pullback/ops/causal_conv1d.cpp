#include <pullback/ops/arithmetic.h>
#include <pullback/ops/causal_conv1d.h>
#include <pullback/ops/concat.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/detail/samples.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/unary.h>
#include <pullback/ops/view.h>

namespace pb {
namespace ops {

using detail::offsets;

void CausalConv1d::shapes(Dims& /*d*/) const {
  require(weight.size(1) >= 1 && weight.size(1) <= max_taps, "weight must have 1 to ", max_taps, " taps, got ", weight);
  require(x.size(2) <= INT32_MAX, "x must have fewer than 2^31 channels, got ", x);
  if (!cu_seqlens.defined()) return;
  require(x.size(0) == 1 && x.size(1) <= INT32_MAX, "cu_seqlens needs B = 1 and T below 2^31, got x: ", x);
  require(cu_seqlens.numel() > 0, "cu_seqlens must start at 0, but it is empty");
}

void CausalConv1d::vjp() {
  const Index taps = weight.size(1), channels = x.size(2), length = x.size(1);
  const Tensor wide_x = widened(x), wide_weight = widened(weight);
  // The op itself delays a signal without crossing the start of a sequence.
  const auto delayed = [&](const Tensor& signal, Index by) {
    const Tensor one_tap = pad(ones({signal.size(2), 1}, signal.options()), 1, taps - 1 - by, by);
    return call(CausalConv1d{signal, one_tap, {}, cu_seqlens, ConvActivation::none}).y;
  };
  const Tensor all = ones({x.size(0), length, 1}, wide_x.options());
  Tensor g = where(delayed(all, 0) > 0, widened(y.grad), 0);
  if (activation == ConvActivation::silu) {
    const Tensor wide_bias = bias.defined() ? widened(bias) : Tensor();
    const Tensor z = call(CausalConv1d{wide_x, wide_weight, wide_bias, cu_seqlens, ConvActivation::none}).y;
    g = g * sigmoid(z) * (1 + z * sigmoid(-z));
  }
  if (bias.wants_grad()) bias.grad = sum_to(g, bias.shape());
  std::vector<Tensor> columns;
  for (Index tap = 0, by = taps - 1; tap < taps; ++tap, --by) {
    if (weight.wants_grad()) columns.push_back(unsqueeze(sum_to(g * delayed(wide_x, by), {channels}), 1));
    if (!x.wants_grad()) continue;
    const Tensor sent = g * delayed(all, by) * squeeze(slice(wide_weight, 1, tap, tap + 1), 1);
    const Tensor part = slice(pad(sent, 1, 0, by), 1, by, by + length);
    x.grad = tap == 0 ? part : x.grad + part;
  }
  if (weight.wants_grad()) weight.grad = concat(columns, 1);
}

void CausalConv1d::samples(Samples& s) {
  detail::pad_after_sequences(s, {"x", "y"});
  for (int taps = 1; taps <= max_taps; ++taps) {
    s.test(text("B=2 T=11 D=", 3 + taps, " W=", taps, taps % 3 ? " +bias" : " activation=none"));
  }
  s.test("B=3 T=1 D=8 W=4");
  s.test("B=2 T=9 D=8 W=4 activation=none");
  s.test("B=5 T=2 D=8 W=8 +bias activation=none");
  s.test("B=2 T=67 D=132 W=4");
  s.test("B=2 T=0 D=8 W=4 +bias");
  s.test("B=1 T=3 D=8 W=4 Offsets=1 +cu_seqlens +bias").exact();
  s.test("B=1 T=9 D=16 W=4", [](Draw& d) { d.map("x", [](Index i, double x) { return i % 2 ? x : 500 * x; }); });
  s.test("B=1 T=9 D=8 W=2 +bias", [](Draw& d) { d.uniform("bias", -20, -16); });
  for (const std::string sizes : {"D=8 W=4", "D=5 W=4", "D=33 W=3 +bias", "D=12 W=7 +bias"}) {
    s.test("B=1 T=80 Offsets=9 +cu_seqlens " + sizes, offsets({0, 0, 2, 8, 9, 9, 42, 69, 69}));
    s.test("B=1 T=17 Offsets=3 +cu_seqlens " + sizes, offsets({0, 16, 17}));
  }
  for (const char* sizes : {"B=3 T=2051 D=2048 W=4", "B=7 T=10001 D=5 W=8 +bias", "B=2 T=20 D=80000 W=3 +bias"})
    s.large(sizes);
  s.large("B=1 T=4100 D=2048 W=4 Offsets=7 +cu_seqlens", offsets({0, 781, 2048, 2048, 2049, 2051, 4000}));

  s.refuses("B=1 T=3 D=4 W=0", "weight must have 1 to 8 taps");
  s.refuses("B=1 T=3 D=4 W=9", "weight must have 1 to 8 taps");
  detail::refuse_bad_offsets(s, "T=9 D=8 W=4");

  constexpr double bytes = 2.0 * 8 * 2048 * 2048;
  s.bench("causal_conv1d", "B=8 T=2048 D=2048 W=4").work({.bytes = 2 * bytes}, {.bytes = 3 * bytes});
}

}  // namespace ops

Tensor causal_conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias, const CausalConv1dOptions& options,
                     Location where) {
  return call(ops::CausalConv1d{x, weight, bias, options.cu_seqlens, options.activation}, where).y;
}

}  // namespace pb
