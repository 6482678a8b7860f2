#include <pullback/ops/detail/samples.h>
#include <pullback/ops/mla.h>
#include <pullback/ops/mla_attention.h>

namespace pb {
namespace ops {

using detail::offsets;

void MlaAttention::shapes(Dims& d) const {
  require(d_nope() >= 0, "q must have at least the ", d["R"], " channels of k_pe, got ", q);
  require(d["D"] > d_nope(), "kv_latent must have channels left for v after d_nope = ", d_nope(), ", got ", kv_latent);
  d["Dv"] = d["D"] - d_nope();
  Attention{q, kv_latent, kv_latent, cu_seqlens, causal, window, scale}.shapes(d);
}

void MlaAttention::compose() {
  const auto [k, v] = mla_kv_assemble(kv_latent, k_pe, d_nope());
  o = attention(q, k, v, {causal, window, scale, cu_seqlens});
}

void MlaAttention::samples(Samples& s) {
  detail::pad_after_sequences(s, {"q", "kv_latent", "k_pe", "o"});
  const auto fused = [](const char* spec) { return text(spec, " Dqk=192 D=256 R=64"); };
  s.test("B=2 Tq=5 Tk=7 Hq=4 Hkv=2 Dqk=5 D=7 R=2 causal=true scale=0.3");
  s.test("B=1 Tq=4 Tk=4 Hq=2 Hkv=2 Dqk=4 D=3 R=4");
  s.test("B=1 Tq=9 Tk=9 Hq=2 Hkv=2 Dqk=192 D=224 R=96 causal=true");
  s.test(fused("B=2 Tq=33 Tk=33 Hq=3 Hkv=3 causal=true"));
  s.test(fused("B=1 Tq=20 Tk=129 Hq=4 Hkv=2 window=120 scale=0.05"));
  s.test(fused("B=1 Tq=70 Tk=70 Hq=2 Hkv=1 Offsets=5 +cu_seqlens causal=true"), offsets({0, 31, 32, 32, 65}));
  s.test(fused("B=2 Tq=3 Tk=0 Hq=2 Hkv=1")).exact();
  s.test(fused("B=2 Tq=0 Tk=3 Hq=2 Hkv=1")).exact();
  // More jobs than a card has processors, with groups of heads that are split and that are not.
  s.large(fused("B=6 Tq=400 Tk=400 Hq=12 Hkv=4 causal=true"));
  s.large(fused("B=17 Tq=390 Tk=390 Hq=8 Hkv=4 causal=true window=130"));
  s.large(fused("B=1 Tq=900 Tk=900 Hq=20 Hkv=20 Offsets=6 +cu_seqlens causal=true"),
          offsets({0, 130, 130, 131, 500, 600}));

  s.refuses("B=1 Tq=3 Tk=3 Hq=1 Hkv=1 Dqk=4 D=4 R=6", "q must have at least the 6 channels of k_pe");
  s.refuses("B=1 Tq=3 Tk=3 Hq=1 Hkv=1 Dqk=6 D=4 R=2", "channels left for v");
  s.refuses(fused("B=1 Tq=3 Tk=3 Hq=3 Hkv=2"), "multiple");
  s.refuses(fused("B=1 Tq=3 Tk=3 Hq=1 Hkv=1 window=-1"), "window");
  detail::refuse_bad_offsets(s, fused("Tq=9 Tk=9 Hq=1 Hkv=1"));

  constexpr double pairs = 2.0 * 16 * 4096 * 4096;  // as in `attention_mla`
  s.bench("mla_attention", fused("B=2 Tq=4096 Tk=4096 Hq=16 Hkv=16 causal=true"))
      .work({.flop = pairs * (192 + 128)}, {.flop = pairs * (3 * 192 + 2 * 128)});
  for (Sample& sample : s.all) sample.tolerance(DType::bf16, 1e-2);
}

}  // namespace ops

Tensor mla_attention(const Tensor& q, const Tensor& kv_latent, const Tensor& k_pe, const AttentionOptions& options,
                     Location where) {
  const auto& [causal, window, scale, cu_seqlens, mask, bias, sinks, dropout] = options;
  if (mask.defined() || bias.defined() || sinks.defined() || dropout != 0) {
    const auto [k, v] = mla_kv_assemble(kv_latent, k_pe, q.cols() - k_pe.cols());
    return attention(q, k, v, options, where);
  }
  return call(ops::MlaAttention{q, kv_latent, k_pe, cu_seqlens, causal, window, scale}, where).o;
}

}  // namespace pb
