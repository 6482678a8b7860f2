#include <pullback/autograd/recording.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/batch_norm.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/detail/checks.h>
#include <pullback/ops/running_state.h>
#include <pullback/ops/statistics.h>
#include <pullback/ops/unary.h>
#include <pullback/ops/view.h>

namespace pb {
namespace ops {
namespace {

/// x in at least fp32, as [N, groups, C / groups, the rest].
Tensor in_groups(const Tensor& x, Index groups, Index width) {
  return reshape(to(x, widened(x.dtype())), {x.size(0), groups, width, x.shape().slice(2, x.rank()).numel()});
}

/// The statistics broadcast to `grouped`.
template <class Norm>
Tensor normalized(const Norm& op, const Tensor& grouped, const Tensor& center, const Tensor& variance) {
  const Shape channels{grouped.size(1), grouped.size(2), 1};
  Tensor y = (grouped - center) * rsqrt(variance + op.eps);
  if (op.weight.defined()) y = y * reshape(op.weight, channels);
  if (op.bias.defined()) y = y + reshape(op.bias, channels);
  return reshape(to(y, op.x.dtype()), op.x.shape());
}

}  // namespace

void BatchNorm::shapes(Dims& d) const {
  detail::check_eps(eps);
  require(running_mean.defined() == running_var.defined(), "running_mean and running_var must be given together");
  require(running_mean.defined() || (Shape{d["N"]} + d.axes("S")).numel() > 1,
          "a batch's statistics need more than one value for each channel, but x is ", x);
}

void BatchNorm::compose() {
  const Tensor grouped = in_groups(x, x.size(1), 1);
  const bool given = running_mean.defined();
  const Tensor center = given ? clone(to(running_mean, grouped.dtype())) : pb::mean(grouped, {0, 2, 3});
  const Tensor spread = given ? clone(to(running_var, grouped.dtype())) : var(grouped, {0, 2, 3}, false, 0);
  y = normalized(*this, grouped, reshape(center, {x.size(1), 1, 1}), reshape(spread, {x.size(1), 1, 1}));
  mean = center.detached();
  variance = spread.detached();
}

void BatchNorm::samples(Samples& s) {
  s.fill([](Draw& d) { d.uniform("running_var", 0.5, 2); });
  for (const std::string running : {"", " +running_mean +running_var"}) {
    for (const char* sizes : {"N=3 C=5 S=4x6", "N=37 C=8 S=", "N=2 C=3 S=7 eps=0.1", "N=4 C=0 S=3"})
      s.test(sizes + running + " +weight +bias");
    s.test("N=5 C=3 S=2x3x2" + running);
    s.large("N=33 C=48 S=28x28 +weight +bias" + running);
  }
  s.test("N=1 C=2 S=4099 +weight");
  s.test("N=70 C=264 S=1x1");  // channels-last, in two strips and several pieces
  s.test("N=4 C=3 S=10 +bias", [](Draw& d) { d.normal("x", 100, 1); });
  s.test("N=0 C=3 S=4 +weight +bias +running_mean +running_var");
  s.large("N=2 C=3 S=600x700 +weight +bias");
  s.large("N=70001 C=24 S= +weight +bias");
  s.refuses("N=1 C=3 S=1x1", "more than one value");
  s.refuses("N=2 C=3 S=2 +running_mean", "given together");
  s.refuses("N=2 C=3 S=2 eps=-1", "eps");
  constexpr double bytes = 2.0 * 256 * 64 * 56 * 56;
  s.bench("batch_norm", "N=256 C=64 S=56x56 +weight +bias").work({.bytes = 3 * bytes}, {.bytes = 5 * bytes});
}

void GroupNorm::shapes(Dims& d) const {
  detail::check_eps(eps);
  require(groups > 0 && d["C"] % groups == 0, "groups must be positive and divide the ", d["C"], " channels of x, got ",
          groups);
  require(d["C"] > 0 && d.axes("S").numel() > 0, "a group has no elements to normalise: x is ", x);
  d["G"] = groups;
}

void GroupNorm::compose() {
  const Tensor grouped = in_groups(x, groups, x.size(1) / groups);
  y = normalized(*this, grouped, pb::mean(grouped, {2, 3}, true), var(grouped, {2, 3}, true, 0));
}

void GroupNorm::samples(Samples& s) {
  s.test("N=3 C=6 S=4x6 groups=2 +weight +bias");
  s.test("N=2 C=5 S=7 groups=5 eps=0.1 +weight +bias");
  s.test("N=9 C=12 S= groups=3 +weight");
  s.test("N=1 C=2 S=4099");
  s.test("N=2 C=4 S=10 groups=2 +bias", [](Draw& d) { d.normal("x", 100, 1); });
  s.test("N=0 C=4 S=3 groups=2 +weight +bias");
  s.large("N=9 C=96 S=33x31 groups=32 +weight +bias");
  s.large("N=1 C=4 S=600x700 groups=2 +weight +bias");
  s.refuses("N=2 C=6 S=3 groups=4", "groups must");
  s.refuses("N=2 C=6 S=3 groups=0", "groups must");
  s.refuses("N=2 C=6 S=0", "no elements");
  s.refuses("N=2 C=3 S=2 eps=-1", "eps");
}

}  // namespace ops

Tensor batch_norm(const Tensor& x, const Tensor& running_mean, const Tensor& running_var, const Tensor& weight,
                  const Tensor& bias, const BatchNormOptions& options, Location where) {
  const bool has_running = running_mean.defined() && running_var.defined();
  require(has_running || (options.training && !running_mean.defined() && !running_var.defined()),
          "batch_norm: give both running_mean and running_var; only in training may both be absent\n  called at ",
          where);
  ops::BatchNorm op{.x = x, .weight = weight, .bias = bias, .eps = options.eps};
  if (!options.training) {
    // A tape saves copies, since a call in training may update them before backward.
    const auto as_input = [&](const Tensor& running) {
      return to(detail::Recording::current() ? clone(running, where) : running, widened(running.dtype()), where);
    };
    op.running_mean = as_input(running_mean);
    op.running_var = as_input(running_var);
  }
  call(op_ref(op), where);
  if (!options.training || !has_running || !updates_state()) return op.y;

  require(options.momentum >= 0 && options.momentum <= 1, "batch_norm: momentum must be from 0 to 1, got ",
          options.momentum, "\n  called at ", where);
  for (const Tensor& running : {running_mean, running_var}) {
    require(running.shape() == op.mean.shape() && is_float(running.dtype()) && running.device() == x.device() &&
                !running.wants_grad(),
            "batch_norm: the running statistics must be float tensors of shape ", op.mean.shape(), " on ", x.device(),
            " that want no gradient, got ", running, " on ", running.device(), "\n  called at ", where);
  }
  const Untaped untaped;
  const Tensor is_finite = op.variance < HUGE_VAL;
  const auto update = [&](const Tensor& running, const Tensor& batch, double share) {
    const Tensor old = to(running, promoted(running.dtype(), batch.dtype()));
    update_state(running, pb::where(is_finite, old * (1 - options.momentum) + batch * share, old), where);
  };
  const auto count = static_cast<double>((Shape{x.size(0)} + x.shape().slice(2, x.rank())).numel());
  update(running_mean, op.mean, options.momentum);
  update(running_var, op.variance, options.momentum * count / (count - 1));
  return op.y;
}

Tensor group_norm(const Tensor& x, Index groups, const Tensor& weight, const Tensor& bias, double eps, Location where) {
  return call(ops::GroupNorm{.x = x, .weight = weight, .bias = bias, .groups = groups, .eps = eps}, where).y;
}

}  // namespace pb
