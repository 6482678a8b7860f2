// A physics-informed neural network (Raissi et al., 2019): it learns the motion of a damped oscillator,
//   u'' + 2 d u' + w^2 u = 0,  u(0) = 1,  u'(0) = 0,
// from the equation alone. The loss holds second derivatives of the network, so its gradient is a third derivative.
#include <pullback/nn/layers.h>
#include <pullback/nn/schedule.h>
#include <pullback/nn/stepper.h>
#include <pullback/pullback.h>

#include <cmath>
#include <iostream>

namespace {

constexpr double damping = 1, frequency = 6;

struct Motion : pb::Module {
  static constexpr pb::Index width = 32;

  explicit Motion(pb::TensorOptions options)
      : first(child("first", pb::Linear(1, width, options))),
        second(child("second", pb::Linear(width, width, options))),
        last(child("last", pb::Linear(width, 1, options))) {}

  /// From times [N, 1] in [0, 1] to positions. The form meets both initial conditions, whatever the weights.
  pb::Tensor operator()(const pb::Tensor& t) const {
    return 1 + 4 * square(t) * last(tanh(second(tanh(first(2 * t - 1)))));
  }

  pb::Child<pb::Linear> first, second, last;
};

/// The left side of the equation at each time. Each tape records the backward pass of the one inside it.
pb::Tensor residual(const Motion& motion, const pb::Tensor& times) {
  const pb::Tensor t = times.detached().set_wants_grad();
  pb::Tape for_acceleration;
  pb::Tape for_velocity;
  const pb::Tensor u = motion(t);
  // Each position depends on its own time alone, so the gradient of the sum holds all their derivatives.
  const pb::Tensor velocity = for_velocity.gradients(sum(u), {t})[0];
  const pb::Tensor acceleration = for_acceleration.gradients(sum(velocity), {t})[0];
  return acceleration + 2 * damping * velocity + frequency * frequency * u;
}

pb::Tensor closed_form(const pb::Tensor& t) {
  const double damped = std::sqrt(frequency * frequency - damping * damping);
  return exp(-damping * t) * (cos(damped * t) + damping / damped * sin(damped * t));
}

pb::Tensor even_times(pb::Index count, pb::Device device) {
  return (cumsum(pb::ones({count, 1}, {.device = device}), 0) - 1) / (count - 1);
}

}  // namespace

int main() try {
  const pb::Device device = pb::default_device();
  pb::seed(0);
  const Motion motion({.device = device});
  pb::AdamW optimizer(motion.parameters(), {.beta2 = 0.99, .weight_decay = 0});
  const auto loss = [&](std::span<const pb::Tensor> in) { return mean(square(residual(motion, in[0]))); };
  pb::Stepper stepper(motion, optimizer, loss, {.graph = true});  // it opens the outermost tape

  const pb::Tensor times = even_times(64, device);
  const pb::Schedule schedule{.peak = 2e-2, .warmup = 100, .steps = 3000, .floor = 0.001};
  for (pb::Index step = 1; step <= schedule.steps; ++step) {
    optimizer.set_lr(schedule(step));
    stepper.step({times});
    if (step % 500 == 0) std::cout << "step " << step << ": mean squared residual " << stepper.loss().item() << '\n';
  }

  const pb::Tensor t = even_times(1000, device);
  const double error = max(abs(motion(t) - closed_form(t))).item();
  std::cout << "largest distance from the closed form: " << error << " on " << device << '\n';
  return error <= 1e-3 ? 0 : 1;
} catch (const pb::Error& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
