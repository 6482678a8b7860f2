// The one form in which kernels see `batch_norm` and `group_norm`, and the steps that both devices take. The forward
// pass reads x twice; the VJP reads x and the cotangent twice. All else works on one number for each plane.
#pragma once

#include <pullback/ops/arithmetic.h>
#include <pullback/ops/batch_norm.h>
#include <pullback/ops/reduce.h>

namespace pb::detail {

/// x as [batch, groups, width, size]. A plane is the `size` elements of one channel of one x[n]. A set is the planes
/// that share a mean and a variance: those of one channel `across_batch`, and otherwise those of one group of x[n].
struct Planes {
  Index batch, groups, width, size;
  bool across_batch;

  PB_HOST_DEVICE Index count() const { return batch * groups * width; }
  PB_HOST_DEVICE Index sets() const { return across_batch ? groups : batch * groups; }
  PB_HOST_DEVICE Index set_size() const { return (across_batch ? batch : width) * size; }
  PB_HOST_DEVICE Index channel(Index plane) const { return plane % (groups * width); }
  PB_HOST_DEVICE Index set(Index plane) const { return across_batch ? plane % groups : plane / width; }
};

struct ChannelNorm {
  explicit ChannelNorm(ops::BatchNorm& op) : ChannelNorm(op, op.x.size(1), 1, true) {
    running_mean = op.running_mean, running_var = op.running_var;
  }
  explicit ChannelNorm(ops::GroupNorm& op) : ChannelNorm(op, op.groups, op.x.size(1) / op.groups, false) {}

  /// With u = (x - mean) / sqrt(variance + eps) and g the cotangent, a device's `Kernels` have:
  ///   find_moments()          sets mean and variance
  ///   normalize()             y = u weight + bias
  ///   plane_sums()            returns [2, batch, channels]: the sums of g, and of g u. `across_batch`, the second axis
  ///                           may cut a channel into any other parts
  ///   input_gradient(pooled)  dx = (g weight - (pooled[0] + u pooled[1]) / set_size) / sqrt(variance + eps), where
  ///                           `pooled` is [2, sets], or absent for zeros
  template <class Kernels>
  void forward(const Kernels& kernels) const {
    if (running_mean.defined()) {
      assign(mean, running_mean);
      assign(variance, running_var);
    } else {
      kernels.find_moments();
    }
    kernels.normalize();
  }

  template <class Kernels>
  void backward(const Kernels& kernels) const {
    const bool through_moments = x.wants_grad() && !running_mean.defined();
    Tensor pooled;
    if (through_moments || weight.wants_grad() || bias.wants_grad()) {
      const Tensor parts = kernels.plane_sums();
      const Tensor sums = parts.reshaped({2, parts.size(1), planes.groups, planes.width});
      const Tensor totals = sum(sums, 1, true);
      if (bias.wants_grad()) bias.grad = totals.narrowed(0, 0, 1).reshaped(bias.shape());
      if (weight.wants_grad()) weight.grad = totals.narrowed(0, 1, 1).reshaped(weight.shape());
      if (through_moments) {
        pooled = planes.across_batch ? totals : sums;
        if (weight.defined()) pooled = pooled * weight.reshaped({planes.groups, planes.width});
        if (planes.width > 1) pooled = sum(pooled, -1);
      }
    }
    if (x.wants_grad()) kernels.input_gradient(pooled);
  }

  Field &x, &weight, &bias, &y;
  Buffer mean, variance;
  Tensor running_mean, running_var;
  double eps;
  Planes planes;

 private:
  template <class Op>
  ChannelNorm(Op& op, Index groups, Index width, bool across_batch)
      : x(op.x),
        weight(op.weight),
        bias(op.bias),
        y(op.y),
        mean(op.mean),
        variance(op.variance),
        eps(op.eps),
        planes{x.size(0), groups, width, x.shape().slice(2, x.rank()).numel(), across_batch} {}
};

}  // namespace pb::detail
