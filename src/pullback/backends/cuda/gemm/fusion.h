// The choice between our own GEMM with an epilogue, and cuBLASLt with a pass of its own.
#pragma once

#include <pullback/backends/cuda/gemm/autotune.h>
#include <pullback/core/settings.h>

#include <functional>
#include <optional>
#include <string_view>

namespace pb::cuda {

/// All that the choice depends on.
struct Fusion {
  std::string_view name;  ///< A literal.
  Index rows, cols, depth, variant = 0;
  auto operator<=>(const Fusion&) const = default;
  double flop() const { return 2 * static_cast<double>(rows * cols) * static_cast<double>(depth); }
};

/// The fastest of several ways to do the same work, which training times at its first sight of a shape. Empty if
/// they have not been timed, and cannot be now.
std::optional<std::size_t> fastest_way(Stream stream, const Fusion& fusion, const Candidates& ways);

/// Calls `run` with `general`, for cuBLASLt, or with the card's tuned path. In training, a new shape is timed both
/// ways first, so `run` must give the same results however often it is called.
void run_on_fastest_path(Stream stream, const Fusion& fusion, const std::function<void(KernelPath)>& run);

/// The same, with the path as a template argument.
template <class F>
void run_fused_or_not(Stream stream, const Fusion& fusion, const F& run) {
  run_on_fastest_path(stream, fusion, [&](KernelPath path) {
    if (path == KernelPath::sm90) return run.template operator()<KernelPath::sm90>();
    if (path == KernelPath::sm80) return run.template operator()<KernelPath::sm80>();
    run.template operator()<KernelPath::general>();
  });
}

}  // namespace pb::cuda
