// The activations of gated linear units.
#pragma once

#include <array>
#include <cstdint>

namespace pb {

/// What a gate passes through, in SwiGLU, GeGLU and the plain GLU.
enum class GluActivation : std::uint8_t { silu, gelu_tanh, sigmoid };
constexpr auto names_of(GluActivation /*tag*/) { return std::array{"silu", "gelu_tanh", "sigmoid"}; }

namespace detail {

/// Each is sigmoid(a (linear + cubic a^2)), times a if `scaled`.
struct GluForm {
  /// Where a^2 is larger the sigmoid is 0 or 1 to the last bit, so kernels hold it here, and nothing overflows.
  static constexpr double largest_square = 900;

  double linear = 1, cubic = 0;
  bool scaled = true;
};

constexpr GluForm form_of(GluActivation activation) {
  constexpr double root = 1.5957691216057308;  // 2 sqrt(2 / pi)
  if (activation == GluActivation::gelu_tanh) return {.linear = root, .cubic = root * 0.044715};
  return {.scaled = activation == GluActivation::silu};
}

}  // namespace detail
}  // namespace pb
