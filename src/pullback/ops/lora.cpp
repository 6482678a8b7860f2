#include <pullback/ops/linear_weight.h>

namespace pb {
namespace ops {

void LoraLinear::shapes(Dims& /*d*/) const { detail::weight_of(*this).validate(); }

void LoraLinear::compose() { y = detail::weight_of(*this).compose(x); }

void LoraLinear::samples(Samples& s) {
  s.test("M=2x5 K=16 N=24 R=8 +bias +lora_a +lora_b lora_scale=0.3");
  s.test("M=7 K=13 N=5 R=1 +lora_a +lora_b");
  s.test("M= K=9 N=8 +bias");
  s.test("M=33 K=24 N=17 R=3 +bias +lora_a +lora_b +key lora_scale=2 lora_dropout=0.25");
  s.test("M=5x13 K=16 N=8 R=8 +bias +lora_a +lora_b lora_scale=0.3");
  s.test("M=67 K=16 N=8 R=3 +lora_a +lora_b +key lora_dropout=0.25");
  s.large("M=2049 K=1536 N=264 R=16 +bias +lora_a +lora_b lora_scale=2");
  s.refuses("M=2 K=4 N=4 R=2 +lora_b", "lora_a is missing");
  s.refuses("M=2 K=4 N=4 R=0 +lora_a +lora_b", "rank");
  s.refuses("M=2 K=4 N=4 R=2 +lora_a +lora_b lora_dropout=0.5", "needs a key");
  s.refuses("M=2 K=4 N=4 R=2 +lora_a +lora_b +key lora_dropout=1.5", "lora_dropout");
}

}  // namespace ops

Tensor lora_linear(const Tensor& x, const Tensor& weight, const Tensor& bias, const Lora& lora, Location where) {
  const Tensor key = detail::LinearWeight{.lora = lora}.with_next_key().key;
  return call(ops::LoraLinear{x, weight, bias, lora.a, lora.b, key, lora.scale, lora.dropout}, where).y;
}

}  // namespace pb
