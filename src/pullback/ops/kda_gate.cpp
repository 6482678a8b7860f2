#include <pullback/ops/arithmetic.h>
#include <pullback/ops/kda_gate.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/unary.h>
#include <pullback/ops/view.h>

#include <limits>

namespace pb {
namespace ops {

void KdaGate::shapes(Dims& /*d*/) const {
  const double bound = lower_bound.value_or(-1);
  require(bound < 0 && bound >= std::numeric_limits<float>::lowest(),
          "lower_bound must be negative, and within the range of fp32, got ", bound);
}

void KdaGate::vjp() {
  const Tensor r = exp(unsqueeze(A_log, 1)), z = x + dt_bias;
  const Tensor of_z = g.grad * r * (lower_bound ? *lower_bound * sigmoid(r * z) * sigmoid(-r * z) : -sigmoid(z));
  if (x.wants_grad()) x.grad = of_z;
  if (A_log.wants_grad()) A_log.grad = sum(lower_bound ? of_z * z : -g.grad * r * softplus(z), {0, 1, 3});
  if (dt_bias.wants_grad()) dt_bias.grad = sum_to(of_z, dt_bias.shape());
}

void KdaGate::samples(Samples& s) {
  for (const std::string form : {"", " lower_bound=-5"}) {
    for (const char* sizes : {"B=2 T=5 HV=3 K=7", "B=1 T=1 HV=1 K=1", "B=2 T=67 HV=8 K=16", "B=1 T=9 HV=2 K=130",
                              "B=1 T=3 HV=3 K=128", "B=2 T=0 HV=2 K=8", "B=2 T=3 HV=2 K=0"}) {
      s.test(sizes + form);
    }
    s.test("B=1 T=6 HV=2 K=16" + form,
           [](Draw& d) { d.map("x", [](Index i, double x) { return i % 2 ? x : 500 * x; }); });
    s.test("B=1 T=6 HV=2 K=8" + form, [](Draw& d) {  // as in a new layer: decays near 0
      d.uniform("A_log", -0.5, 0.5);
      d.uniform("dt_bias", -16, -8);
    });
    for (const char* sizes : {"B=3 T=2051 HV=16 K=128", "B=1 T=70001 HV=3 K=5", "B=1 T=20 HV=300 K=256"})
      s.large(sizes + form);
  }
  s.refuses("B=1 T=2 HV=2 K=4 lower_bound=0", "lower_bound");
  s.refuses("B=1 T=2 HV=2 K=4 lower_bound=-1e39", "lower_bound");
  constexpr double elements = 8.0 * 2048 * 16 * 128;
  s.bench("kda_gate", "B=8 T=2048 HV=16 K=128").work({.bytes = 6 * elements}, {.bytes = 8 * elements});
}

}  // namespace ops

Tensor kda_gate(const Tensor& x, const Tensor& A_log, const Tensor& dt_bias, std::optional<double> lower_bound,
                Location where) {
  return call(ops::KdaGate{.x = x, .A_log = A_log, .dt_bias = dt_bias, .lower_bound = lower_bound}, where).g;
}

}  // namespace pb
