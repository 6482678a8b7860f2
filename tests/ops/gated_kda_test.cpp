// The samples hold `gated_kda` to fp64, within what bf16 allows. Its parts run the same products, so they agree
// closely.
#include <pullback/pullback.h>

#include "testing.h"

namespace pb {
namespace {

struct Problem {
  Index size, heads;
  std::optional<double> lower_bound;
  std::vector<int> offsets;  ///< Five tokens of padding follow.
  double outlier = 1;        ///< Scales a few elements of x.
};

void check_against_parts(const Problem& p) {
  INFO(text("K = ", p.size, ", lower_bound = ", p.lower_bound.value_or(0)));
  const TensorOptions narrow{DType::bf16, Device::cuda}, wide{DType::fp32, Device::cuda};
  const Shape shape{1, p.offsets.back() + 5, p.heads, p.size};
  const Tensor cu_seqlens = tensor(p.offsets, {std::ssize(p.offsets)}, Device::cuda), d_o = normal(shape, narrow);
  NamedTensors in{{"q", l2_norm(normal(shape, narrow))},
                  {"k", l2_norm(normal(shape, narrow))},
                  {"v", normal(shape, narrow)},
                  {"x", normal(shape, narrow)},
                  {"A_log", uniform({p.heads}, wide, -0.5, 1)},
                  {"dt_bias", uniform({p.heads, p.size}, wide, -6, -1)},
                  {"beta", uniform({1, shape[1], p.heads}, narrow)}};
  const Tensor outliers = in["x"].narrowed(1, 60, 2);
  assign(outliers, outliers * p.outlier);
  for (auto& [name, input] : in) input.set_wants_grad();

  const auto solve = [&](bool in_parts) {
    const Unfused unfused(in_parts);
    Tape tape;
    const KdaGateInputs gate{in["x"], in["A_log"], in["dt_bias"], p.lower_bound};
    const Tensor o = gated_kda(in["q"], in["k"], in["v"], gate, in["beta"], {.cu_seqlens = cu_seqlens}).o;
    const Gradients gradients = tape.backward(std::vector<Seed>{{o, d_o}});
    NamedTensors results{{"o", o}};
    for (const auto& [name, input] : in) results[name] = gradients[input];
    return results;
  };
  const NamedTensors fused = solve(false), parts = solve(true);
  for (const auto& entry : parts) {
    INFO(entry.first);
    CHECK_LE(testing::relative_error(fused.at(entry.first), entry.second), 1e-3);
  }
}

GPU_TEST_CASE("gated_kda has the results of its parts, also where x is in the hundreds") {
  for (const Index size : {64, 128, 144}) {
    for (const std::optional<double> lower_bound : {std::optional<double>(), {-5.0}}) {
      for (const double outlier : {1, 500}) check_against_parts({size, 6, lower_bound, {0, 0, 1, 129, 300}, outlier});
    }
  }
}

// Short enough for a race detector, with more chunks than blocks.
GPU_TEST_CASE("races: gated_kda, packed") {
  check_against_parts({64, 54, -5, {0, 3, 3, 200}});
  check_against_parts({128, 27, {}, {0, 3, 3, 200}});
  const KernelPath limit = kernel_limit();
  set_kernel_limit(std::min(limit, KernelPath::sm80));
  CHECK_NOTHROW(check_against_parts({128, 6, {}, {0, 3, 3, 200}}));
  set_kernel_limit(limit);
}

}  // namespace
}  // namespace pb
