// Classification losses. Each is a mean over the rows whose target is not `ignore_index`, and 0 if there are none.
// Ignored rows may hold anything. Any other target outside [0, V) is an error.
#pragma once

#include <pullback/autograd/call.h>

namespace pb {
namespace ops {

/// loss = mean(logsumexp(logits) - logits[target]).
struct CrossEntropy {
  In<"*N V", saved> logits;
  In<"*N", DType::int32, saved> targets;
  Index ignore_index = -100;
  Out<"", wide> loss{};
  PB_OP("cross_entropy", logits, targets, ignore_index, loss);
  static constexpr bool native_fp32 = true;

  void shapes(Dims& d) const;
  void cpu();
  void cpu_vjp();
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  static void samples(Samples& s);
};

/// The cross-entropy of the logits x weight^T, which exist only for a chunk of rows at a time, in at least fp32. The
/// forward pass turns each chunk into the wanted gradients at once, so the VJP only scales them.
struct LinearCrossEntropy {
  In<"*N D"> x;
  In<"V D", wide_grad> weight;
  In<"*N", DType::int32> targets;
  Index ignore_index = -100;
  Out<"", wide> loss{};
  Aux<"*N D", wide, optional> dx{};
  Aux<"V D", wide, optional> dweight{};
  PB_OP("linear_cross_entropy", x, weight, targets, ignore_index, loss, dx, dweight);
  static constexpr bool native_fp32 = true;

  /// `count` rows of x from `first`, with zeros for the ignored ones, in which a NaN would reach the weight's gradient.
  Tensor counted_rows(Index first, Index count) const;
  void shapes(Dims& d) const;
  void cpu();
  void cpu_vjp();
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  void compose();
  static void samples(Samples& s);
};

}  // namespace ops

Tensor cross_entropy(const Tensor& logits, const Tensor& targets, Index ignore_index = -100, Location where = {});
Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& targets, Index ignore_index = -100,
                            Location where = {});

}  // namespace pb
