#include <pullback/ops/causal_conv1d.h>
#include <pullback/ops/concat.h>
#include <pullback/ops/detail/checks.h>
#include <pullback/ops/detail/samples.h>
#include <pullback/ops/kda_qkv.h>
#include <pullback/ops/norm.h>
#include <pullback/ops/view.h>

namespace pb {
namespace ops {
namespace {

using detail::offsets;

std::string heads(Index count, Index key_size, Index value_count, Index value_size, Index taps = 4) {
  const Index keys = count * key_size, values = value_count * value_size;
  return text(" Channels=", 2 * keys + values, " Keys=", keys, " Values=", values, " W=", taps, " key_size=", key_size,
              " value_size=", value_size);
}

}  // namespace

void KdaQkv::shapes(Dims& d) const {
  require(key_size >= 1 && d["Keys"] % key_size == 0, "key_size must divide the channels of q_weight: ", q_weight,
          ", got ", key_size);
  require(value_size >= 1 && d["Values"] % value_size == 0,
          "value_size must divide the channels of v_weight: ", v_weight, ", got ", value_size);
  require(d["Channels"] == 2 * d["Keys"] + d["Values"], "x must have the ", 2 * d["Keys"] + d["Values"],
          " channels of the three weights, got ", x);
  detail::check_eps(eps);
  CausalConv1d{.x = x, .weight = q_weight, .cu_seqlens = cu_seqlens}.shapes(d);
  d["H"] = d["Keys"] / key_size;
  d["K"] = key_size;
  d["HV"] = d["Values"] / value_size;
  d["V"] = value_size;
}

void KdaQkv::compose() {
  const std::vector<Tensor> parts = split(x, {q_weight.size(0), k_weight.size(0), v_weight.size(0)}, -1);
  const auto convolved = [&](const Tensor& part, const Tensor& weight, Index size) {
    const Tensor y = causal_conv1d(part, weight, {}, {.cu_seqlens = cu_seqlens});
    return reshape(y, {y.size(0), y.size(1), y.size(2) / size, size});
  };
  q = l2_norm(convolved(parts[0], q_weight, key_size), eps);
  k = l2_norm(convolved(parts[1], k_weight, key_size), eps);
  v = convolved(parts[2], v_weight, value_size);
}

void KdaQkv::samples(Samples& s) {
  detail::pad_after_sequences(s, {"x", "q", "k", "v"});
  const std::string usual = heads(1, 128, 1, 12);
  s.test("B=2 T=19" + usual);
  s.test("B=3 T=1" + heads(2, 64, 4, 64));
  s.test("B=2 T=9 eps=0.5" + heads(2, 64, 1, 4));
  s.test("B=1 T=70" + heads(2, 128, 3, 44));
  s.test("B=2 T=0" + usual);
  s.test("B=1 T=9" + usual, [](Draw& d) { d.map("x", [](Index i, double x) { return i % 2 ? x : 500 * x; }); });
  s.test("B=1 T=3 Offsets=1 +cu_seqlens" + usual).exact();
  for (const std::string& sizes : {usual, heads(2, 5, 6, 3)}) {
    s.test("B=1 T=80 Offsets=9 +cu_seqlens" + sizes, offsets({0, 0, 2, 8, 9, 9, 42, 69, 69}));
  }
  // Sizes that the GPU leaves to the parts.
  s.test("B=2 T=5" + heads(1, 64, 1, 64));
  s.test("B=2 T=5" + heads(1, 128, 1, 7));
  s.test("B=2 T=5" + heads(1, 128, 1, 4, 3));
  s.test("B=1 T=5" + heads(1, 256, 1, 4));
  s.large("B=3 T=2051" + heads(8, 128, 16, 128));
  s.large("B=1 T=4100 Offsets=7 +cu_seqlens" + heads(12, 64, 12, 64), offsets({0, 781, 2048, 2048, 2049, 2051, 4000}));

  const std::string weights = "B=1 T=3 Keys=8 Values=6 W=4 ";
  s.refuses(weights + "Channels=22 value_size=3", "key_size must divide");
  s.refuses(weights + "Channels=22 key_size=3 value_size=3", "key_size must divide");
  s.refuses(weights + "Channels=22 key_size=4 value_size=4", "value_size must divide");
  s.refuses(weights + "Channels=24 key_size=4 value_size=3", "x must have the 22 channels");
  for (const char* eps : {"-1", "inf"}) s.refuses(text("B=1 T=3 eps=", eps, usual), "kda_qkv: eps must be finite");
  s.refuses("B=1 T=3" + heads(1, 4, 1, 4, 9), "must have 1 to 8 taps");
  detail::refuse_bad_offsets(s, "T=9" + usual);

  constexpr double bytes = 2.0 * 8 * 2048 * 3 * 2048;
  s.bench("kda_qkv", "B=8 T=2048" + heads(16, 128, 16, 128))
      .work({.bytes = 2 * bytes}, {.bytes = 3 * bytes})
      .with_forward();
}

}  // namespace ops

KdaQkvResult kda_qkv(const Tensor& x, const Tensor& q_weight, const Tensor& k_weight, const Tensor& v_weight,
                     const KdaQkvOptions& options, Location where) {
  const auto op = call(ops::KdaQkv{x, q_weight, k_weight, v_weight, options.cu_seqlens, options.key_size,
                                   options.value_size, options.eps},
                       where);
  return {op.q, op.k, op.v};
}

}  // namespace pb
