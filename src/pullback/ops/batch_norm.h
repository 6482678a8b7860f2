// Normalisation of tensors whose second axis holds the channels, such as images.
#pragma once

#include <pullback/autograd/call.h>

namespace pb {
namespace ops {

/// y = (x - mean) / sqrt(variance + eps) * weight + bias, for each channel (Ioffe and Szegedy, "Batch normalization").
/// `mean` and `variance` are the running statistics if those are given, as in evaluation. Otherwise they are the
/// batch's own, over all axes but C, and the variance is the biased one. As outputs they are constants, from which the
/// caller can update the running statistics: the op itself writes to no input.
struct BatchNorm {
  In<"N C *S", saved, strided> x;
  In<"C", optional, saved, own_grad> weight{}, bias{};
  In<"C", optional, saved, frozen, wide> running_mean{}, running_var{};
  double eps = 1e-5;
  Out<"N C *S", cheap, strided> y{};
  Out<"C", constant, saved, wide> mean{}, variance{};
  PB_OP("batch_norm", x, weight, bias, running_mean, running_var, eps, y, mean, variance);
  static constexpr bool native_fp32 = true;

  void shapes(Dims& d) const;
  void cpu();
  void cpu_vjp();
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  void compose();
  static void samples(Samples& s);
};

/// y = (x - mean) / sqrt(variance + eps) * weight + bias, with the mean and the biased variance of each of `groups`
/// runs of channels in each x[n] (Wu and He, "Group normalization").
struct GroupNorm {
  In<"N C *S", saved> x;
  In<"C", optional, saved, own_grad> weight{}, bias{};
  Index groups = 1;
  double eps = 1e-5;
  Out<"N C *S", cheap> y{};
  Aux<"N G", wide> mean{}, variance{};
  PB_OP("group_norm", x, weight, bias, groups, eps, y, mean, variance);
  static constexpr bool native_fp32 = true;

  void shapes(Dims& d) const;
  void cpu();
  void cpu_vjp();
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  void compose();
  static void samples(Samples& s);
};

}  // namespace ops

struct BatchNormOptions {
  bool training = false;  ///< Normalise by the batch's statistics, and update the running ones.
  double momentum = 0.1;  ///< The batch's share in that update.
  double eps = 1e-5;
};

/// x is [N, C, ...], and the other tensors are [C]. In training the running statistics may be absent; if not, they are
/// overwritten with (1 - momentum) running + momentum batch, where the batch's variance is the unbiased one. A block
/// that the backward pass recomputes does not update them again, and a channel whose statistics are not finite keeps
/// the old ones, so that a skipped step leaves no NaN behind.
Tensor batch_norm(const Tensor& x, const Tensor& running_mean, const Tensor& running_var, const Tensor& weight = {},
                  const Tensor& bias = {}, const BatchNormOptions& options = {}, Location where = {});

Tensor group_norm(const Tensor& x, Index groups, const Tensor& weight = {}, const Tensor& bias = {}, double eps = 1e-5,
                  Location where = {});

}  // namespace pb
