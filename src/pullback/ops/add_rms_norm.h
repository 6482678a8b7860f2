// A residual connection and the norm that follows it.
#pragma once

#include <pullback/ops/norm.h>

namespace pb {
namespace ops {

/// sum = x + residual, and y = rms_norm(sum, weight). With `residual_weight`, as in Gemma, what is added to x is
/// rms_norm(residual, residual_weight). With `scale`, the sum is multiplied by it. `eps` and `zero_centered` hold for
/// both norms. Results and gradients have the bits of the separate ops.
struct AddRmsNorm {
  In<"*N D", own_grad> x, residual;
  In<"D", saved, wide_grad> weight;
  double eps = 1e-6;
  In<"D", saved, optional, wide_grad> residual_weight{};
  In<"1", saved, optional, frozen> scale{};
  bool zero_centered = false;
  Out<"*N D"> y{};
  Out<"*N D", saved, optional_grad> sum{};
  Aux<"*N D", optional> kept{};  ///< `residual` itself, which only the VJP of its norm needs.
  PB_OP("add_rms_norm", x, residual, weight, eps, residual_weight, scale, zero_centered, y, sum, kept);

  void shapes(Dims& d) const;
  void compose();
  bool cuda_applies() const;
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  static void samples(Samples& s);
};

/// y = rms_norm(x, weight), and `skip` = x: where a branch leaves a residual stream that is already summed. The VJP
/// adds the cotangent of `skip` in the norm's own pass. Results and gradients have the bits of the separate ops.
struct BranchRmsNorm {
  In<"*N D", saved> x;
  In<"D", saved, wide_grad> weight;
  double eps = 1e-6;
  bool zero_centered = false;
  Out<"*N D"> y{};
  Out<"*N D", view_of<"x">, optional_grad> skip{};
  PB_OP("branch_rms_norm", x, weight, eps, zero_centered, y, skip);

  void shapes(Dims& d) const;
  void compose();
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  static void samples(Samples& s);
};

}  // namespace ops

struct AddRmsNormOptions {
  RmsNormOptions norms{};
  Tensor residual_weight{};  ///< [D]: `residual` is normalised with it before it is added.
  Tensor scale{};            ///< [1]: a constant factor of the sum.
};

struct AddRmsNormResult {
  Tensor y, sum;
};

/// x and `residual` have one shape.
AddRmsNormResult add_rms_norm(const Tensor& x, const Tensor& residual, const Tensor& weight, double eps = 1e-6,
                              Location where = {});
AddRmsNormResult add_rms_norm(const Tensor& x, const Tensor& residual, const Tensor& weight,
                              const AddRmsNormOptions& options, Location where = {});
/// `add_rms_norm` with nothing to add: `sum` is a view of x, to be used in its place.
AddRmsNormResult branch_rms_norm(const Tensor& x, const Tensor& weight, const RmsNormOptions& options = {},
                                 Location where = {});

}  // namespace pb
