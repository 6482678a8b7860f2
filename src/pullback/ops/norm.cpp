#include <pullback/ops/arithmetic.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/detail/checks.h>
#include <pullback/ops/norm.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/unary.h>

namespace pb {
namespace ops {
namespace {

/// Of one tensor in the benchmarks. Backward reads x a second time.
constexpr double bench_bytes = 2.0 * 32768 * 4096;
/// The heads of a batch of the preset hybrid-500m.
constexpr const char* bench_heads = "N=16384x16 D=128";
constexpr double bench_head_bytes = 2.0 * 16384 * 16 * 128;

/// Rows for part of a warp, a warp and a block, with and without 16-byte accesses, and too long for registers.
void norm_samples(Samples& s, const std::string& parameters) {
  for (const char* sizes : {"N=2x3 D=7", "N= D=8", "N=5 D=130 eps=0.1", "N=67 D=64", "N=5 D=768", "N=0 D=8", "N=3 D=0"})
    s.test(sizes + parameters);
  for (const char* sizes : {"N=70001 D=128", "N=2051 D=4096", "N=700 D=4099", "N=700 D=20008"})
    s.large(sizes + parameters);
  s.test("N=4 D=96" + parameters,
         [](Draw& d) { d.map("x", [](Index i, double x) { return i % 96 == 5 ? 3000 * x : x; }); });
  s.refuses("N=2 D=8 eps=-1" + parameters, "eps");
}

void zero_first_row(Draw& d) {
  d.map("x", [cols = d.size("D")](Index i, double x) { return i < cols ? 0 : x; });
}

/// The VJP of n weight, with n = c / sqrt(sum(c^2) / count + eps) and c = x, or x less its mean. Returns n.
Tensor pull_back_norm(Field& x, Field* weight, const Tensor& cotangent, double eps, Index count, bool centred,
                      bool zero_centered = false) {
  const auto share = [&](const Tensor& terms) { return sum(terms, -1, true) / std::max<Index>(count, 1); };
  const auto centre = [&](const Tensor& rows) { return centred ? rows - share(rows) : rows; };
  const Tensor c = centre(widened(x)), scale = rsqrt(share(c * c) + eps);
  Tensor n = c * scale, g = widened(cotangent);
  if (weight != nullptr && weight->wants_grad()) weight->grad = sum_to(g * n, weight->shape());
  if (weight != nullptr && weight->defined()) g = g * (zero_centered ? widened(*weight) + 1 : Tensor(*weight));
  if (x.wants_grad()) x.grad = scale * (centre(g) - n * share(g * n));
  return n;
}

}  // namespace

void RmsNorm::vjp() {
  const Tensor cotangent = scale.defined() ? y.grad * scale : y.grad;
  if (residual.wants_grad()) residual.grad = cotangent;
  pull_back_norm(x, &weight, cotangent, eps, x.cols(), false, zero_centered);
}

void LayerNorm::vjp() {
  pull_back_norm(x, &weight, y.grad, eps, x.cols(), true);
  if (bias.wants_grad()) bias.grad = sum_to(y.grad, bias.shape(), widened(bias.dtype()));
}

void L2Norm::vjp() { pull_back_norm(x, nullptr, y.grad, eps, 1, false); }

void GatedRmsNorm::vjp() {
  const Tensor z = widened(gate), opened = y.grad * sigmoid(z);
  const Tensor n = pull_back_norm(x, &weight, silu ? opened * z : opened, eps, x.cols(), false);
  if (gate.wants_grad()) gate.grad = opened * (silu ? 1 + z * sigmoid(-z) : sigmoid(-z)) * n * weight;
}

void RmsNorm::shapes(Dims& /*d*/) const {
  detail::check_eps(eps);
  if (!residual.defined()) return require(!scale.defined(), "scale is a factor of the sum, so it needs residual");
  require(residual.dtype() == x.dtype(), "residual must be ", x.dtype(), " (as is x), got ", residual);
}

void RmsNorm::samples(Samples& s) {
  norm_samples(s, "");
  s.test("N=3 D=1 eps=0.5");
  s.test("N=2 D=8 eps=0.01", zero_first_row);
  s.test("N=2x3 D=7 zero_centered=true");
  s.test("N=5 D=136 zero_centered=true");
  s.large("N=700 D=20008 zero_centered=true");
  for (const char* sizes : {"N=2x3 D=7 +scale", "N=67 D=16 eps=0.1", "N=3 D=264 +scale zero_centered=true", "N=0 D=8",
                            "N=0 D=8 +scale", "N=3 D=0 +scale"})
    s.test(text(sizes, " +residual"));
  for (const char* sizes :
       {"N=4099 D=1152 zero_centered=true", "N=4099 D=1536 +scale", "N=700 D=4099 +scale", "N=700 D=20008 +scale"})
    s.large(text(sizes, " +residual"));
  s.refuses("N=2 D=8 +scale", "needs residual");
  s.bench("rms_norm", "N=32768 D=4096").work({.bytes = 2 * bench_bytes}, {.bytes = 3 * bench_bytes});
}

void LayerNorm::shapes(Dims& /*d*/) const { detail::check_eps(eps); }

void LayerNorm::samples(Samples& s) {
  norm_samples(s, " +weight +bias");
  s.test("N=3 D=24");
  s.test("N=3 D=24 +weight");
  s.test("N=3 D=9 +bias");
  s.test("N=3 D=40 +weight", [](Draw& d) { d.normal("x", 100, 1); });
  s.bench("layer_norm", "N=32768 D=4096 +weight +bias").work({.bytes = 2 * bench_bytes}, {.bytes = 3 * bench_bytes});
}

void L2Norm::shapes(Dims& /*d*/) const { detail::check_eps(eps); }

void L2Norm::samples(Samples& s) {
  norm_samples(s, "");
  s.test("N=3 D=1 eps=0.5");
  s.test("N=2 D=8 eps=0.01", zero_first_row);
  s.bench("l2_norm", bench_heads).work({.bytes = 2 * bench_head_bytes}, {.bytes = 3 * bench_head_bytes});
}

void GatedRmsNorm::shapes(Dims& /*d*/) const {
  require(weight.dtype() == x.dtype() || weight.dtype() == widened(x.dtype()), "weight must be ", x.dtype(),
          " (as is x)", x.dtype() == DType::bf16 ? " or fp32" : "", ", got ", weight);
  detail::check_eps(eps);
}

void GatedRmsNorm::samples(Samples& s) {
  norm_samples(s, "");
  s.test("N=3 D=1 eps=0.5");
  s.test("N=2 D=8 eps=0.01", zero_first_row);
  s.test("N=4 D=8", [](Draw& d) { d.uniform("gate", -16, -8); });
  s.test("N=4 D=8", [](Draw& d) { d.uniform("gate", 12, 20); }).no_gradcheck("the slope is below a step's rounding");
  s.test("N=4 D=16", [](Draw& d) { d.map("gate", [](Index i, double gate) { return i % 2 ? gate : 500 * gate; }); });
  s.test("N=2x3 D=7 silu=true");
  s.test("N=2x3x2 D=64 silu=true");
  s.test("N=4 D=8 silu=true", [](Draw& d) { d.uniform("gate", -16, -8); });
  s.large("N=2x1001x32 D=128 silu=true");
  s.large("N=700 D=20008 silu=true");
  s.bench("gated_rms_norm", bench_heads).work({.bytes = 3 * bench_head_bytes}, {.bytes = 5 * bench_head_bytes});
}

}  // namespace ops

Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps, Location where) {
  return rms_norm(x, weight, RmsNormOptions{eps}, where);
}

Tensor rms_norm(const Tensor& x, const Tensor& weight, const RmsNormOptions& options, Location where) {
  return call(ops::RmsNorm{x, weight, options.eps, options.zero_centered}, where).y;
}

Tensor residual_rms_norm(const Tensor& residual, const Tensor& x, const Tensor& weight, const RmsNormOptions& options,
                         const Tensor& scale, Location where) {
  return call(ops::RmsNorm{x, weight, options.eps, options.zero_centered, residual, scale}, where).y;
}

Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps, Location where) {
  return call(ops::LayerNorm{.x = x, .weight = weight, .bias = bias, .eps = eps}, where).y;
}

Tensor l2_norm(const Tensor& x, double eps, Location where) { return call(ops::L2Norm{.x = x, .eps = eps}, where).y; }

Tensor gated_rms_norm(const Tensor& x, const Tensor& gate, const Tensor& weight, double eps, Location where) {
  return gated_rms_norm(x, gate, weight, GatedRmsNormOptions{eps}, where);
}

Tensor gated_rms_norm(const Tensor& x, const Tensor& gate, const Tensor& weight, const GatedRmsNormOptions& options,
                      Location where) {
  return call(ops::GatedRmsNorm{x, gate, weight, options.eps, options.silu}, where).y;
}

}  // namespace pb
