// Initialisers, as in torch.nn.init. Each overwrites a float tensor with a draw from this thread's generator, made in
// fp32, so that one seed gives one model on every device and, up to rounding, in every dtype.
//
// A weight is [outputs, inputs, kernel...]. Its fan-in is inputs times the kernel's size, and its fan-out likewise.
#pragma once

#include <pullback/core/tensor.h>

#include <numbers>

namespace pb {

/// A variance of 2 gain^2 / (fan-in + fan-out) (Glorot and Bengio, 2010).
void xavier_uniform_(const Tensor& weight, double gain = 1, Location where = {});
void xavier_normal_(const Tensor& weight, double gain = 1, Location where = {});

enum class Fan : std::uint8_t { in, out };

struct KaimingOptions {
  double gain = std::numbers::sqrt2;  ///< For ReLU. A leaky one takes sqrt(2 / (1 + slope^2)).
  Fan fan = Fan::in;                  ///< `in` keeps the variance of activations, and `out` that of gradients.
};

/// A variance of gain^2 / fan (He et al., 2015).
void kaiming_uniform_(const Tensor& weight, const KaimingOptions& options = {}, Location where = {});
void kaiming_normal_(const Tensor& weight, const KaimingOptions& options = {}, Location where = {});

struct TruncNormalOptions {
  double mean = 0, deviation = 1;  ///< Of the distribution before it is truncated.
  double low = -2, high = 2;       ///< Values, and not counts of deviations.
};

/// The normal distribution, given that it lies between `low` and `high`.
void trunc_normal_(const Tensor& tensor, const TruncNormalOptions& options = {}, Location where = {});

/// As a matrix [outputs, fan-in], `gain` times orthonormal rows, or columns if they are fewer (Saxe et al., 2014).
void orthogonal_(const Tensor& weight, double gain = 1, Location where = {});

}  // namespace pb
