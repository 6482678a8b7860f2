#pragma once

#include <pullback/core/scoped.h>
#include <pullback/core/settings.h>

namespace pb::testing {

/// Leaves deterministic mode for a scope, to reach the kernels that users get by default.
struct Nondeterministic : Pinned {
  Nondeterministic() { set_deterministic(false); }
  ~Nondeterministic() { set_deterministic(true); }
};

}  // namespace pb::testing
