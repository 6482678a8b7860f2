// The ops behind nn/optimizer.h. Each takes whole lists of tensors, so that a model needs only a few launches, and
// reads what changes between steps from tensors, so that nothing waits for the device.
#pragma once

#include <pullback/autograd/call.h>

namespace pb {
namespace ops {

/// norm = sqrt(the sum of the squares of every element of every part).
struct GlobalNorm {
  InList<"...", frozen, wide> parts;
  Out<"", constant, wide> norm{};
  PB_OP("global_norm", parts, norm);

  static constexpr bool native_fp32 = true;
  void shapes(Dims& d) const;
  void cpu();
  void cuda(Stream stream);
  static void samples(Samples& s);
};

/// One step of AdamW (Loshchilov and Hutter, "Decoupled weight decay regularization"), with t = steps + 1:
///   g = gradient min(1, clip_norm / norm)     m = beta1 m + (1 - beta1) g     v = beta2 v + (1 - beta2) g^2
///   w = w (1 - lr weight_decay) - lr (m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t)) + eps)     steps = t
/// With `masters`, w is the master, and the weight becomes its rounded copy. A `clip_norm` of 0 turns clipping off.
/// If `norm` is not finite, nothing changes. Give `steps`, which all weights share, or `counts`, with the steps of
/// each.
struct AdamWStep {
  InList<"...", mutated> weights;
  InList<"...", mutated, wide, optional> masters;
  InList<"...", mutated, wide> m, v;
  InList<"...", constant, wide> gradients;
  In<"", constant, wide> lr, norm;
  In<"", mutated, optional, DType::int64> steps{};
  InList<"", mutated, optional, DType::int64> counts{};
  double beta1 = 0.9, beta2 = 0.999, eps = 1e-8, weight_decay = 0, clip_norm = 0;
  PB_OP("adamw", weights, masters, m, v, gradients, lr, norm, steps, counts, beta1, beta2, eps, weight_decay,
        clip_norm);

  static constexpr bool native_fp32 = true;
  void shapes(Dims& d) const;
  void cpu();
  void cuda(Stream stream);
  static void samples(Samples& s);
};

/// One step of SGD. `masters`, `clip_norm` and `norm` act as in `adamw`. With no `velocities`, u = g.
///   g = gradient min(1, clip_norm / norm) + weight_decay w     u = momentum u + g     w = w - lr u
struct SgdStep {
  InList<"...", mutated> weights;
  InList<"...", mutated, wide, optional> masters, velocities;
  InList<"...", constant, wide> gradients;
  In<"", constant, wide> lr, norm;
  double momentum = 0, weight_decay = 0, clip_norm = 0;
  PB_OP("sgd", weights, masters, velocities, gradients, lr, norm, momentum, weight_decay, clip_norm);

  static constexpr bool native_fp32 = true;
  void shapes(Dims& d) const;
  void cpu();
  void cuda(Stream stream);
  static void samples(Samples& s);
};

}  // namespace ops

/// The L2 norm of fp32 or fp64 tensors taken as one vector, summed in a fixed order. It has no gradient.
inline Tensor global_norm(const std::vector<Tensor>& parts, Location where = {}) {
  return call(ops::GlobalNorm{.parts = parts}, where).norm;
}

}  // namespace pb
