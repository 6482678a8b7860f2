// Matrix products.
#pragma once

#include <pullback/autograd/call.h>

namespace pb {
namespace ops {

/// y = a b, with the leading axes broadcast. With `widen`, y is at least fp32.
struct Matmul {
  In<"*A M K", strided, saved_for<"b">> a;
  In<"*B K N", strided, saved_for<"a">> b;
  bool widen = false;
  Out<"*S M N", strided> y{};
  PB_OP("matmul", a, b, widen, y);
  static constexpr bool native_fp32 = true;

  /// An operand with y's leading axes.
  Tensor batched(const Tensor& operand) const;
  void shapes(Dims& d) const;
  void cpu();
  void cuda(Stream stream);
  void vjp();
  static void samples(Samples& s);
};

/// y = x weight^T + bias. The gradients of weight and bias are at least fp32.
struct Linear {
  In<"*N K", strided, own_grad, saved_for<"weight">> x;
  In<"O K", strided, own_grad, saved_for<"x">> weight;
  In<"O", optional, own_grad> bias{};
  Out<"*N O", strided> y{};
  PB_OP("linear", x, weight, bias, y);
  static constexpr bool native_fp32 = true;

  void cpu();
  void cpu_vjp();
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  void vjp();
  static void samples(Samples& s);
};

}  // namespace ops

/// As NumPy's: a vector counts as a row on the left and as a column on the right, and that axis is dropped.
Tensor matmul(const Tensor& a, const Tensor& b, Location where = {});
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {}, Location where = {});

}  // namespace pb
