#include <pullback/ops/detail/padding.h>
#include <pullback/ops/detail/samples.h>
#include <pullback/ops/gated_attention.h>
#include <pullback/ops/swiglu.h>

namespace pb {
namespace {

Tensor attend_then_gate(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& gate,
                        const AttentionOptions& options, Location where = {}) {
  const Tensor mixed = attention(q, k, v, options, where);
  return swiglu(detail::with_zero_padding(gate, options.cu_seqlens), mixed, GluActivation::sigmoid, where);
}

}  // namespace

namespace ops {

void GatedAttention::shapes(Dims& d) const { Attention{q, k, v, cu_seqlens, causal, window, scale}.shapes(d); }

void GatedAttention::compose() { o = attend_then_gate(q, k, v, gate, {causal, window, scale, cu_seqlens}); }

void GatedAttention::samples(Samples& s) {
  detail::pad_after_sequences(s, {"q", "k", "v", "gate", "o"});
  s.test("B=2 Tq=5 Tk=7 Hq=4 Hkv=2 Dqk=5 Dv=3 causal=true scale=0.3");
  s.test("B=1 Tq=9 Tk=9 Hq=2 Hkv=1 Dqk=8 Dv=8 window=4", [](Draw& d) {  // gates that are shut, and wide open
    d.map("gate", [](Index i, double x) { return i % 2 ? x : 500 * x; });
  });
  s.test("B=1 Tq=20 Tk=20 Hq=2 Hkv=1 Dqk=256 Dv=256 Offsets=3 +cu_seqlens causal=true", detail::offsets({0, 7, 17}));
  s.test("B=2 Tq=3 Tk=0 Hq=2 Hkv=1 Dqk=8 Dv=8").exact();
  for (const char* heads :
       {" Dqk=32 Dv=32", " Dqk=96 Dv=80", " Dqk=128 Dv=128", " Dqk=192 Dv=128", " Dqk=256 Dv=256"}) {
    s.large(text("B=6 Tq=400 Tk=433 Hq=12 Hkv=4 causal=true", heads));
    s.large(text("B=1 Tq=500 Tk=500 Hq=4 Hkv=2 Offsets=5 +cu_seqlens causal=true", heads),
            detail::offsets({0, 130, 130, 131, 300}));
  }
  s.refuses("B=1 Tq=3 Tk=3 Hq=3 Hkv=2 Dqk=8 Dv=8", "multiple");
  detail::refuse_bad_offsets(s, "Tq=9 Tk=9 Hq=1 Hkv=1 Dqk=64 Dv=64");

  constexpr double pairs = 4.0 * 16 * 2048 * 2048;  // as in Qwen3.5 4B
  s.bench("gated_attention", "B=4 Tq=2048 Tk=2048 Hq=16 Hkv=4 Dqk=256 Dv=256 causal=true")
      .work({.flop = pairs * 2 * 256}, {.flop = pairs * 5 * 256});
  for (Sample& sample : s.all) sample.tolerance(DType::bf16, 1e-2);
}

}  // namespace ops

Tensor gated_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& gate,
                       const AttentionOptions& options, Location where) {
  const auto& [causal, window, scale, cu_seqlens, mask, bias, sinks, dropout] = options;
  if (mask.defined() || bias.defined() || sinks.defined() || dropout != 0) {
    return attend_then_gate(q, k, v, gate, options, where);
  }
  return call(ops::GatedAttention{q, k, v, gate, cu_seqlens, causal, window, scale}, where).o;
}

}  // namespace pb
