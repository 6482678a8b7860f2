// Softmax and its logarithm. An entry of -inf has probability 0; a row with no other entry gives NaN.
#pragma once

#include <pullback/autograd/call.h>

namespace pb {
namespace ops {

/// y = exp(x) / sum(exp(x)), over the last axis.
struct Softmax {
  In<"*N D"> x;
  Out<"*N D", saved> y{};
  PB_OP("softmax", x, y);
  static constexpr bool native_fp32 = true;

  void cpu();
  void cpu_vjp();
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  void vjp();
  static void samples(Samples& s);
};

/// y = x - log(sum(exp(x))), over the last axis.
struct LogSoftmax {
  In<"*N D"> x;
  Out<"*N D", saved> y{};
  PB_OP("log_softmax", x, y);
  static constexpr bool native_fp32 = true;

  void cpu();
  void cpu_vjp();
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  void vjp();
  static void samples(Samples& s);
};

}  // namespace ops

Tensor softmax(const Tensor& x, Axis axis = -1, Location where = {});
Tensor log_softmax(const Tensor& x, Axis axis = -1, Location where = {});

}  // namespace pb
