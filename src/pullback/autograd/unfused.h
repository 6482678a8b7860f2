// Running fused ops as their parts.
#pragma once

#include <pullback/core/scoped.h>

namespace pb {

/// While one lives, this thread's `call` runs an op's `compose` in place of its kernels, so that tapes and observers
/// see the parts. An op with a `held` field stays whole. Keep it until backward if a block is recomputed.
class Unfused {
 public:
  explicit Unfused(bool on = true);
  static bool active();

 private:
  Scoped<bool> scoped_;
};

}  // namespace pb
