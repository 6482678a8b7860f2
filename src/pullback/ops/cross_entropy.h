// Classification losses. By default each is a mean over the rows whose target is not `ignore_index`, and 0 if there are
// none. Ignored rows may hold anything. Any other target outside [0, V) is an error.
#pragma once

#include <pullback/autograd/call.h>

namespace pb {

/// What becomes of the losses of the rows.
enum class LossReduction : std::uint8_t { mean, sum, none };
constexpr auto names_of(LossReduction /*tag*/) { return std::array{"mean", "sum", "none"}; }

namespace ops {

/// With p = softmax(logits), e = `label_smoothing`, and w = `weight` or 1, a row with the target t has the loss
///   -(1 - e) w[t] log p[t] - e mean(w log p)
/// and an ignored row has 0. The `reduction` "none" gives these, "sum" their sum, and "mean" their sum over that of
/// w[t].
struct CrossEntropy {
  In<"*N V", saved> logits;
  In<"*N", DType::int32, saved> targets;
  Index ignore_index = -100;
  In<"V", optional, saved, frozen, wide> weight{};
  double label_smoothing = 0;
  LossReduction reduction = LossReduction::mean;
  Out<"*R", wide> loss{};
  PB_OP("cross_entropy", logits, targets, ignore_index, weight, label_smoothing, reduction, loss);
  static constexpr bool native_fp32 = true;

  bool cuda_applies() const { return !weight.defined() && label_smoothing == 0; }
  void shapes(Dims& d) const;
  void cpu();
  void cpu_vjp();
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  void forward();
  void vjp();
  static void samples(Samples& s);
};

/// The cross-entropy of the logits x weight^T, which exist only for a chunk of rows at a time, in at least fp32. The
/// forward pass turns each chunk into the wanted gradients at once, so the VJP only scales them. With a `logit_cap`
/// c, each logit z is soft-capped to c tanh(z / c), as in Gemma.
struct LinearCrossEntropy {
  In<"*N D"> x;
  In<"V D", wide_grad> weight;
  In<"*N", DType::int32> targets;
  Index ignore_index = -100;
  std::optional<double> logit_cap{};
  Out<"", wide> loss{};
  Aux<"*N D", wide, optional> dx{};
  Aux<"V D", wide, optional> dweight{};
  PB_OP("linear_cross_entropy", x, weight, targets, ignore_index, logit_cap, loss, dx, dweight);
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

struct CrossEntropyOptions {
  Tensor weight{};  ///< Of each class.
  Index ignore_index = -100;
  LossReduction reduction = LossReduction::mean;
  double label_smoothing = 0;
};

Tensor cross_entropy(const Tensor& logits, const Tensor& targets, Index ignore_index = -100, Location where = {});
Tensor cross_entropy(const Tensor& logits, const Tensor& targets, const CrossEntropyOptions& options,
                     Location where = {});
Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& targets, Index ignore_index = -100,
                            Location where = {});
Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& targets, Index ignore_index,
                            std::optional<double> logit_cap, Location where = {});

}  // namespace pb
