#include <pullback/core/generator.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/lora.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/random.h>

#include <cmath>

namespace pb {

void detail::check_lora(const Lora& lora, const Tensor& key) {
  require(lora.a.defined() == lora.b.defined(), "lora_a and lora_b go together, but ",
          lora.a.defined() ? "lora_b" : "lora_a", " is missing");
  require(!lora.a.defined() || lora.a.size(0) >= 1, "the rank must be at least 1, but lora_a is ", lora.a);
  require(std::isfinite(lora.scale), "lora_scale must be finite, got ", lora.scale);
  require(lora.dropout >= 0 && lora.dropout <= 1, "lora_dropout must be between 0 and 1, got ", lora.dropout);
  require(!lora.a.defined() || lora.dropout == 0 || key.defined(), "lora_dropout needs a key");
}

Tensor detail::dropout_key(const Lora& lora) {
  return lora.a.defined() && lora.dropout > 0 ? next_key(lora.a.device()) : Tensor();
}

namespace ops {

void LoraLinear::shapes(Dims& /*d*/) const { detail::check_lora({lora_a, lora_b, lora_scale, lora_dropout}, key); }

void LoraLinear::compose() {
  y = linear(x, weight, bias);
  if (!lora_a.defined()) return;
  const Tensor kept = lora_dropout > 0 ? Tensor(call(Dropout{.x = x, .key = key, .p = lora_dropout}).y) : Tensor(x);
  y = y + linear(linear(kept, lora_a) * lora_scale, lora_b);
}

void LoraLinear::samples(Samples& s) {
  s.test("M=2x5 K=16 N=24 R=8 +bias +lora_a +lora_b lora_scale=0.3");
  s.test("M=7 K=13 N=5 R=1 +lora_a +lora_b");
  s.test("M= K=9 N=8 +bias");
  s.test("M=33 K=24 N=17 R=3 +bias +lora_a +lora_b +key lora_scale=2 lora_dropout=0.25");
  s.large("M=2049 K=1536 N=264 R=16 +bias +lora_a +lora_b lora_scale=2");
  s.refuses("M=2 K=4 N=4 R=2 +lora_b", "lora_a is missing");
  s.refuses("M=2 K=4 N=4 R=0 +lora_a +lora_b", "rank");
  s.refuses("M=2 K=4 N=4 R=2 +lora_a +lora_b lora_dropout=0.5", "needs a key");
  s.refuses("M=2 K=4 N=4 R=2 +lora_a +lora_b +key lora_dropout=1.5", "lora_dropout");
}

}  // namespace ops

Tensor lora_linear(const Tensor& x, const Tensor& weight, const Tensor& bias, const Lora& lora, Location where) {
  return call(ops::LoraLinear{.x = x,
                              .weight = weight,
                              .bias = bias,
                              .lora_a = lora.a,
                              .lora_b = lora.b,
                              .key = detail::dropout_key(lora),
                              .lora_scale = lora.scale,
                              .lora_dropout = lora.dropout},
              where)
      .y;
}

}  // namespace pb
