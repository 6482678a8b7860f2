// What the rotary ops ask of a kernel, on either device.
#pragma once

#include <pullback/ops/mla.h>

namespace pb {

/// Turns the first or the last 2 Pairs channels of each head, and keeps the others.
struct Rotation {
  Tensor cos, sin, positions;
  Index start = 0;     ///< The first channel that turns.
  RopeStyle from, to;  ///< Where the pairs are read, and where they are written.
  const char* fault;   ///< The GPU's message for a position outside the tables.
  float sign = 1;      ///< Of sin.

  /// The VJP.
  Rotation transposed() const { return {cos, sin, positions, start, to, from, fault, -sign}; }
  Index channels() const { return 2 * cos.cols(); }
  /// The first channel that does not turn.
  Index kept_start() const { return start == 0 ? channels() : 0; }
};

template <bool InPlace>
Rotation rotation_of(const ops::Rotary<InPlace>& op) {
  const char* fault =
      InPlace ? "rope_: positions holds {0}, outside [0, {1})" : "rope: positions holds {0}, outside [0, {1})";
  return {op.cos, op.sin, op.positions, 0, op.style, op.style, fault};
}

template <bool InPlace>
Rotation rotation_of(const ops::MlaQRotary<InPlace>& op) {
  const char* fault = InPlace ? "mla_q_rope_: positions holds {0}, outside [0, {1})"
                              : "mla_q_rope: positions holds {0}, outside [0, {1})";
  return {op.cos, op.sin, op.positions, op.d_nope, RopeStyle::interleaved, RopeStyle::half, fault};
}

/// Where to write the transform of a cotangent: over it, if nothing else can see it.
inline Tensor room_for(const Tensor& cotangent) {
  return cotangent.is_sole_owner() ? cotangent : empty(cotangent.shape(), cotangent.options());
}

}  // namespace pb
