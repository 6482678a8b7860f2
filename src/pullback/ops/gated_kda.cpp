#include <pullback/ops/detail/padding.h>
#include <pullback/ops/detail/samples.h>
#include <pullback/ops/gated_kda.h>
#include <pullback/ops/kda_gate.h>

#include <cmath>

namespace pb {
namespace ops {
namespace {

using detail::offsets;

Kda kda_of(const GatedKda& op, const Tensor& g) {
  return {op.q, op.k, op.v, g, op.beta, op.initial_state, op.cu_seqlens, op.scale, op.chunk_size};
}

/// q and k have a length near 1, and in either form a state lasts for tens or hundreds of tokens.
void usual_inputs(Draw& draw) {
  const double bound = std::sqrt(3 / static_cast<double>(std::max<Index>(draw.size("K"), 1)));
  for (const char* input : {"q", "k"}) draw.uniform(input, -bound, bound);
  draw.uniform("A_log", -0.2, 0.2);
  draw.uniform("dt_bias", -7, -4);
  draw.uniform("beta", 0, 1);
}

/// A quarter of the channels forget all that they can at each token, and a quarter nothing.
void extreme_x(Draw& draw) {
  draw.map("x", [](Index i, double x) { return i % 2 ? x : (i % 4 ? -500 : 500) * (1 + std::abs(x)); });
}

/// A head's gradient of A_log is one sum, which may all but cancel. So these have many heads, to judge together.
void add_tuned(Samples& s, const std::string& rest) {
  for (const int t : {1, 63, 64, 65, 300}) {
    s.large(text("B=2 T=", t, " HV=16 H=", t % 3 ? 16 : 4, t % 2 ? " N=2 +initial_state" : "", rest));
  }
  s.large("B=1 T=150 H=8 HV=16" + rest, extreme_x);
  // More chunks than a card has processors, empty slots, and padding.
  s.large("B=1 T=600 H=14 HV=28 Offsets=7 +cu_seqlens" + rest, offsets({0, 0, 130, 130, 131, 300, 520}));
}

}  // namespace

double GatedKda::query_scale() const { return kda_of(*this, x).query_scale(); }

bool GatedKda::wants_any_grad() const {
  return q.wants_grad() || k.wants_grad() || v.wants_grad() || x.wants_grad() || A_log.wants_grad() ||
         dt_bias.wants_grad() || beta.wants_grad() || initial_state.wants_grad();
}

void GatedKda::shapes(Dims& d) const {
  KdaGate{x, A_log, dt_bias, lower_bound}.shapes(d);
  kda_of(*this, x).shapes(d);
}

void GatedKda::compose() {
  // `kda_gate` sums its parameters' gradients over all tokens.
  const Kda parts =
      call(kda_of(*this, kda_gate(detail::with_zero_padding(x, cu_seqlens), A_log, dt_bias, lower_bound)));
  o = parts.o;
  final_state = parts.final_state;
}

void GatedKda::samples(Samples& s) {
  s.fill(usual_inputs);
  detail::pad_after_sequences(s, {"q", "k", "v", "x", "beta", "o"});
  for (const std::string form : {"", " lower_bound=-5"}) {
    s.test("B=2 T=17 N=2 H=2 HV=6 K=3 V=5 +initial_state scale=0.3 chunk_size=16" + form);
    s.test("B=1 T=6 H=2 HV=2 K=16 V=4" + form, extreme_x);
    for (const char* heads : {" K=64 V=64", " K=128 V=128"}) add_tuned(s, heads + form);
    for (const char* heads : {" K=24 V=136", " K=96 V=192", " K=144 V=64", " K=256 V=32"}) {
      s.large("B=1 T=150 H=8 HV=16 Offsets=3 +cu_seqlens" + form + heads, offsets({0, 70, 140}));
    }
  }
  s.test("B=1 T=12 H=4 HV=12 K=64 V=64 Offsets=5 +cu_seqlens scale=0.3", offsets({0, 0, 7, 7, 10}));
  s.test("B=1 T=9 H=6 HV=12 K=8 K_or_1=1 V=8 Offsets=3 +cu_seqlens", offsets({0, 5, 8}));
  s.test("B=1 T=4 H=12 HV=12 K=128 V=128 lower_bound=-5");
  s.test("B=1 T=5 N=1 H=1 HV=12 K=64 V=64 +initial_state");
  s.test("B=1 T=3 H=1 HV=1 K=64 V=64 Offsets=1 +cu_seqlens").exact();
  s.test("B=1 T=3 H=1 HV=1 K=64 V=64 Offsets=2 +cu_seqlens").exact();
  s.test("B=2 T=0 N=2 H=1 HV=1 K=64 V=64 +initial_state").exact();

  s.refuses("B=1 T=3 H=1 HV=1 K=64 V=64 lower_bound=0", "lower_bound");
  s.refuses("B=1 T=3 H=2 HV=3 K=64 V=64", "the heads of v must be a positive multiple of those of q and k");
  detail::refuse_bad_offsets(s, "T=9 H=1 HV=1 K=64 V=64");

  constexpr double flop = 8.0 * 2048 * 16 * (6 * 128 * 128 + 3 * 64 * 128 + 64 * 64);  // as for kda_short
  s.bench("gated_kda", "B=8 T=2048 H=16 HV=16 K=128 V=128").work({.flop = flop}, {.flop = 2 * flop}).with_forward();
}

}  // namespace ops

KdaResult gated_kda(const Tensor& q, const Tensor& k, const Tensor& v, const KdaGateInputs& gate, const Tensor& beta,
                    const KdaOptions& options, Location where) {
  const auto& [initial_state, cu_seqlens, scale, chunk_size] = options;
  const auto op = call(ops::GatedKda{q, k, v, gate.x, gate.A_log, gate.dt_bias, beta, initial_state, cu_seqlens,
                                     gate.lower_bound, scale, chunk_size},
                       where);
  return {op.o, op.final_state};
}

}  // namespace pb
