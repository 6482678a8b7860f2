// Learning rates over time.
#pragma once

#include <pullback/core/dtype.h>

namespace pb {

enum class Decay : std::uint8_t { cosine, linear, constant };
constexpr auto names_of(Decay /*tag*/) { return std::array{"cosine", "linear", "constant"}; }

/// Rises in a line to `peak` at step `warmup`, decays to `peak * floor` at step `steps`, and stays there.
struct Schedule {
  double peak = 1e-3;
  Index warmup = 0;
  Index steps = 1;
  Decay decay = Decay::cosine;
  double floor = 0.1;

  /// The rate of a step, counted from 1.
  double operator()(Index step) const;
};

}  // namespace pb
