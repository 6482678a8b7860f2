#include <pullback/ops/fake_quantize.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/unary.h>

#include <cmath>

namespace pb {
namespace ops {

Tensor FakeQuantize::largest() const {
  if (x.numel() == 0 || value == Rounding::none || value == Rounding::bf16) return x;
  return max(abs(x.detached()), value == Rounding::fp8_rows ? Axes(-1) : Axes(), true);
}

void FakeQuantize::vjp() { x.grad = cotangent == Rounding::none ? Tensor(y.grad) : fake_quantize(y.grad, cotangent); }

void FakeQuantize::samples(Samples& s) {
  s.no_gradcheck("rounding is a step function, and the VJP is defined to ignore it");
  s.fill([](Draw& d) {  // wide enough to reach e4m3's subnormals and zero
    d.map("x", [](Index i, double x) { return std::ldexp(x, static_cast<int>(i * 7 % 23) - 15); });
  });
  s.test("M=3 K=5").exact();
  s.test("M=2x3 K=37 value=bf16 cotangent=fp8_rows").exact();
  s.test("M=2x3 K=37 value=fp8_rows cotangent=fp8_tensor").exact();
  s.test("M=5 K=64 value=fp8_tensor cotangent=bf16").exact();
  s.test("M= K=9 value=fp8_rows", [](Draw& d) { d.uniform("x", 0, 0); }).exact();
  s.large("M=1031 K=520 value=fp8_rows cotangent=fp8_tensor").exact();
}

}  // namespace ops

Tensor fake_quantize(const Tensor& x, Rounding value, Rounding cotangent, Location where) {
  return call(ops::FakeQuantize{.x = x, .value = value, .cotangent = cotangent}, where).y;
}

}  // namespace pb
