// Matrices in fp8 (e4m3): their products, and the passes that make them from bf16.
#pragma once

#include <pullback/backends/cuda/runtime.h>
#include <pullback/core/tensor.h>
#include <pullback/ops/glu_activation.h>

namespace pb::cuda {

/// Each row is its bytes times its scale. A scale is a power of two; or 0 for zeros, or NaN if a value is not finite.
struct Fp8Matrix {  // NOLINT(bugprone-exception-escape): as Tensor's assignment
  Tensor bytes;     ///< uint8 [rows, K], dense, with K a multiple of 16.
  Tensor scales{};  ///< fp32 [rows]; all 1 if undefined.

  static Fp8Matrix allocate(Index rows, Index cols);
};

/// c = a b^T + bias, summed in fp32 and rounded once. c is dense [M, N], and N a multiple of 16. b's scales are all
/// equal. It is fastest if a has no scales: there is then no bias, b needs only its first scale, and c may be fp32.
void fp8_gemm(Stream stream, const Buffer& c, const Fp8Matrix& a, const Fp8Matrix& b, const Tensor& bias = {});

/// The same as one call of cuBLASLt. False if that has no kernel for it.
bool try_cublas_fp8(Stream stream, const Buffer& c, const Fp8Matrix& a, const Fp8Matrix& b, const Tensor& bias = {});

/// A dense bf16 matrix whose rows are still to be multiplied by `scales`, if those are defined.
struct ScaledRows {  // NOLINT(bugprone-exception-escape): as Tensor's assignment
  Tensor values, scales{};
};

/// to = from + bias, where `from` may also be fp32, or `to` itself.
void apply_scales(Stream stream, const Buffer& to, const ScaledRows& from, const Tensor& bias);

/// q(x), with a scale for each row.
Fp8Matrix quantize_rows(Stream stream, const Tensor& x);

/// q(h), where h is swiglu of the halves of `both`, with silu or gelu_tanh.
Fp8Matrix quantize_swiglu(Stream stream, const ScaledRows& both, GluActivation activation);

/// dW = q(g)^T q(x) sums over tokens, so it cannot have a scale for each. They go into x: with g's bytes as they are,
/// dW = `scale` bytes^T e4m3(`factors` x), where `scale` is the largest product of a token's two scales.
struct TokenShifts {  // NOLINT(bugprone-exception-escape): as Tensor's assignment
  Tensor factors, scale;
};
TokenShifts token_shifts(Stream stream, const Tensor& g_scales, const Tensor& x_scales);

/// What swiglu's VJP writes. Any may be undefined.
struct SwigluGradients {  // NOLINT(bugprone-exception-escape): as Tensor's assignment
  Tensor gradient;        ///< Of both halves, in bf16.
  Fp8Matrix quantized;    ///< q of that.
  Tensor h;               ///< In bf16. It may be the cotangent's memory.
  Tensor shifted_h;       ///< The bytes e4m3(`shifts.factors` h).
};
void swiglu_vjp(Stream stream, const SwigluGradients& to, const ScaledRows& both, const ScaledRows& cotangent,
                GluActivation activation, const TokenShifts& shifts);

/// The operands of dW: the transposes of g's bytes and of x, with zeros for further tokens. x is in bf16, or else
/// bytes that are shifted already.
std::pair<Fp8Matrix, Fp8Matrix> transposed_operands(Stream stream, const Tensor& g_bytes, const Tensor& x,
                                                    const TokenShifts& shifts);

}  // namespace pb::cuda
