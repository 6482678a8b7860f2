// The arithmetic of the ops that are made of matrix products, at any size.
#pragma once

#include <pullback/core/op_def.h>

namespace pb {

/// What the maths needs, with no recomputation that a kernel could do without.
struct Flop {
  double forward = 0, backward = 0;
};

/// Of a call that has run. Zero for other ops, and where the count depends on values, as with packed attention.
Flop flop_of(OpRef call);

}  // namespace pb
