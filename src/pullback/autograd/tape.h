// Reverse-mode differentiation.
#pragma once

#include <pullback/autograd/gradients.h>

namespace pb {

namespace detail {
class Recording;
}

struct TapeOptions {
  /// Rerun norms and other `cheap` ops in backward, in place of keeping their outputs.
  bool recompute_cheap = false;
};

/// Where backward starts. Move a cotangent in, and a VJP may reuse its memory.
struct Seed {
  Tensor output, cotangent;
};

/// Records this thread's ops until `backward` or the end of the scope. With no tape, nothing is recorded.
/// A tape is used once. To later tapes, its results and gradients are constants. An enclosing tape records its ops and
/// its backward pass too, and so gives higher derivatives.
class Tape : Pinned {
 public:
  explicit Tape(TapeOptions options = {});
  ~Tape();

  /// The gradients of a one-element `loss` with respect to every tensor that `wants_grad`.
  Gradients backward(const Tensor& loss);
  Gradients backward(std::vector<Seed> seeds);
  /// Adds to `total`, in at least fp32. If this throws, `total` may hold a part of the new gradients.
  void backward(const Tensor& loss, Gradients& total);
  void backward(std::vector<Seed> seeds, Gradients& total);
  /// `backward` for `inputs` alone, which may be intermediate results. One that is not reached gets zeros.
  std::vector<Tensor> gradients(const Tensor& loss, const std::vector<Tensor>& inputs);
  std::vector<Tensor> gradients(std::vector<Seed> seeds, const std::vector<Tensor>& inputs);

  /// Makes backward return the gradient of an intermediate result too.
  void watch(const Tensor& intermediate);
  /// Whether a gradient can flow back from `tensor`.
  bool tracks(const Tensor& tensor) const;

 private:
  void finish(std::vector<Seed> seeds, Gradients& total, bool watched_only);

  std::shared_ptr<detail::Recording> recording_;  // shared by nested tapes; null once this one is used
  std::uint64_t used_id_ = 0;                     // then, the recording's
  std::size_t first_node_;
  std::vector<Tensor> watched_;
};

/// Suspends recording on this thread until the scope ends.
class Untaped {
 public:
  Untaped();

 private:
  Scoped<int> scoped_;
};

/// Returns `block()`, but keeps none of its activations: backward runs it again, with the same random numbers.
/// Capture tensors by value, and keep anything captured by reference alive and unchanged until then.
std::vector<Tensor> recompute_all(std::function<std::vector<Tensor>()> block, Location where = {});

/// Whether forward code should have its side effects, such as updating running statistics. It should not when backward
/// runs it again, or in a `Stepper`'s dry run.
bool updates_state();

inline Tensor recompute(std::function<Tensor()> block, Location where = {}) {
  return recompute_all([block = std::move(block)] { return std::vector{block()}; }, where)[0];
}

}  // namespace pb
