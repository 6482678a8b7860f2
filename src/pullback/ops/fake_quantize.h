// Rounding to a narrow format without leaving a wide one, which is how fp8 products are defined and checked.
#pragma once

#include <pullback/autograd/call.h>

namespace pb {

/// The fp8 formats round to bf16 and then to e4m3, both to nearest even, under a scale for each row or one for the
/// tensor. The scale is the smallest power of two that brings the largest magnitude to at most 448. If that magnitude
/// is not finite, all that share its scale become NaN.
enum class Rounding : std::uint8_t { none, bf16, fp8_rows, fp8_tensor };
constexpr auto names_of(Rounding /*tag*/) { return std::array{"none", "bf16", "fp8_rows", "fp8_tensor"}; }

namespace ops {

/// y = x rounded as `value` says, in x's dtype. The VJP is a straight-through estimator: it ignores that rounding, and
/// gives the cotangent, rounded as `cotangent` says. "fp8_rows" and "fp8_tensor" round to bf16 and then to e4m3, under
/// a power-of-two scale for each row or for the tensor. Micikevicius et al., "FP8 formats for deep learning".
struct FakeQuantize {
  In<"*M K"> x;
  Rounding value = Rounding::none, cotangent = Rounding::none;
  Out<"*M K"> y{};
  PB_OP("fake_quantize", x, value, cotangent, y);

  /// The largest magnitude among the elements that share each one's scale. It broadcasts to x.
  Tensor largest() const;
  void cpu();
  void cuda(Stream stream);
  void vjp();
  static void samples(Samples& s);
};

}  // namespace ops

Tensor fake_quantize(const Tensor& x, Rounding value, Rounding cotangent = Rounding::none, Location where = {});

}  // namespace pb
