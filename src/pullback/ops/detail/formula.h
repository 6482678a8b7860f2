// What a pointwise op's formulas compute with inside a kernel: single numbers on either device, or blocks of SIMD
// packets on the CPU. A plain number in a formula takes the precision of the values around it.
#pragma once

#include <pullback/core/dtype.h>

#include <cmath>
#include <tuple>

namespace pb::formula {

/// The functions of one number that kernels have, each with its plain form.
#define PB_EACH_FUNCTION(X)             \
  X(exp, std::exp(x))                   \
  X(expm1, std::expm1(x))               \
  X(log, std::log(x))                   \
  X(log1p, std::log1p(x))               \
  X(sqrt, std::sqrt(x))                 \
  X(sin, std::sin(x))                   \
  X(cos, std::cos(x))                   \
  X(erf, std::erf(x))                   \
  X(erfc, std::erfc(x))                 \
  X(tanh, std::tanh(x))                 \
  X(sigmoid, 1 / (1 + std::exp(-x)))    \
  X(sigmoid_slope, logistic_density(x)) \
  X(floor, std::floor(x))               \
  X(round, std::rint(x))

/// The same functions on a block of fp32. They are compiled into the library, with its instruction set.
namespace block {

inline constexpr Index size = 32;
struct alignas(32) Floats {
  float items[size];
};

#define PB_DECLARE(name, plain) [[gnu::pure]] Floats name(const Floats& x) noexcept;
PB_EACH_FUNCTION(PB_DECLARE)
#undef PB_DECLARE
[[gnu::pure]] Floats pow(const Floats& a, const Floats& b) noexcept;
[[gnu::pure]] Floats remainder(const Floats& a, const Floats& b) noexcept;

}  // namespace block

/// sigmoid(x) sigmoid(-x), from one exponential.
template <class T>
PB_HOST_DEVICE T logistic_density(T x) {
  const T small = std::exp(-std::fabs(x));
  return small / ((1 + small) * (1 + small));
}

/// a - b floor(a / b), without rounding the quotient. For integers it is 0 if b is.
template <class T>
PB_HOST_DEVICE T floored_remainder(T a, T b) {
  T rest = 0;
  if constexpr (std::is_floating_point_v<T>) {
    rest = std::fmod(a, b);
  } else if (b != 0 && b != -1) {  // the least integer over -1 overflows
    rest = a % b;
  }
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

/// Numbers of type T in the lanes I. A lane is one T, or a packet of them in the compiler's vector type.
template <class T, class Lane, int... I>
struct Values {
  static constexpr bool is_scalar = std::is_same_v<Lane, T>;
  static constexpr std::size_t lane_size = sizeof(Lane) / sizeof(T);  // NOLINT(bugprone-sizeof-expression)
  /// Integers wrap round.
  using Ring = typename std::conditional_t<std::is_integral_v<T>, std::make_unsigned<T>, std::common_type<Lane>>::type;

  struct Condition {
    decltype(Lane{} < Lane{}) lanes[sizeof...(I)];

    friend PB_HOST_DEVICE Condition operator!(const Condition& a) { return {{(a.lanes[I] == 0)...}}; }
    friend PB_HOST_DEVICE Condition operator&&(const Condition& a, const Condition& b) {
      return {{(a.lanes[I] && b.lanes[I])...}};
    }
    friend PB_HOST_DEVICE Condition operator||(const Condition& a, const Condition& b) {
      return {{(a.lanes[I] || b.lanes[I])...}};
    }
  };

  Lane lanes[sizeof...(I)];

  Values() = default;
  // NOLINTNEXTLINE(google-explicit-constructor): it has two arguments or more
  PB_HOST_DEVICE Values(std::in_place_t /*tag*/, std::conditional_t<(I >= 0), Lane, void>... each) : lanes{each...} {}
  template <class Number, std::enable_if_t<std::is_arithmetic_v<Number>, int> = 0>
  PB_HOST_DEVICE Values(Number number) {  // NOLINT(google-explicit-constructor)
    ((lanes[I] = convert<T>(number) - Lane{}), ...);
  }

#define PB_ARITHMETIC(op)                                                      \
  friend PB_HOST_DEVICE Values operator op(const Values& a, const Values& b) { \
    return {std::in_place_t{}, Lane(Ring(a.lanes[I]) op Ring(b.lanes[I]))...}; \
  }
#define PB_COMPARISON(op)                                                         \
  friend PB_HOST_DEVICE Condition operator op(const Values& a, const Values& b) { \
    return {{(a.lanes[I] op b.lanes[I])...}};                                     \
  }
#define PB_FUNCTION(name, plain)                            \
  friend PB_HOST_DEVICE Values name(const Values& values) { \
    if constexpr (is_scalar) {                              \
      const T x = values.lanes[0];                          \
      return plain;                                         \
    } else {                                                \
      return of(block::name(values.floats()));              \
    }                                                       \
  }
  // clang-format off
  PB_ARITHMETIC(+) PB_ARITHMETIC(-) PB_ARITHMETIC(*)
  PB_COMPARISON(<) PB_COMPARISON(<=) PB_COMPARISON(>) PB_COMPARISON(>=) PB_COMPARISON(==) PB_COMPARISON(!=)
  PB_EACH_FUNCTION(PB_FUNCTION)
  // clang-format on
#undef PB_ARITHMETIC
#undef PB_COMPARISON
#undef PB_FUNCTION

          friend PB_HOST_DEVICE Values
          operator-(const Values& x) {
    return {std::in_place_t{}, Lane(-Ring(x.lanes[I]))...};
  }
  friend PB_HOST_DEVICE Values operator/(const Values& a, const Values& b) {
    static_assert(std::is_floating_point_v<T>, "a formula that divides cannot take integers");
    return {std::in_place_t{}, (a.lanes[I] / b.lanes[I])...};
  }
  friend PB_HOST_DEVICE Values where(const Condition& condition, const Values& a, const Values& b) {
    return {std::in_place_t{}, (condition.lanes[I] ? a.lanes[I] : b.lanes[I])...};
  }
  friend PB_HOST_DEVICE Values pow(const Values& a, const Values& b) {
    if constexpr (is_scalar) {
      return std::pow(a.lanes[0], b.lanes[0]);
    } else {
      if (b.are_all(2)) return a * a;  // these two take less time than a call
      if (b.are_all(3)) return a * a * a;
      return of(block::pow(a.floats(), b.floats()));
    }
  }
  friend PB_HOST_DEVICE Values remainder(const Values& a, const Values& b) {
    if constexpr (is_scalar) {
      return floored_remainder(a.lanes[0], b.lanes[0]);
    } else {
      return of(block::remainder(a.floats(), b.floats()));
    }
  }
  friend PB_HOST_DEVICE Values abs(const Values& x) {
    if constexpr (is_scalar && std::is_floating_point_v<T>) {
      return std::fabs(x.lanes[0]);
    } else {
      return where(x <= 0, 0 - x, x);
    }
  }
  friend PB_HOST_DEVICE Values sign(const Values& x) { return where(x > 0, 1, where(x < 0, -1, 0)); }
  friend PB_HOST_DEVICE Values square(const Values& x) { return x * x; }
  // NOLINTBEGIN(misc-redundant-expression): NaN wins
  friend PB_HOST_DEVICE Values maximum(const Values& a, const Values& b) { return where(a > b || a != a, a, b); }
  friend PB_HOST_DEVICE Values minimum(const Values& a, const Values& b) { return where(a < b || a != a, a, b); }
  // NOLINTEND(misc-redundant-expression)
  friend PB_HOST_DEVICE Values clamp(const Values& x, const Values& low, const Values& high) {
    return minimum(maximum(x, low), high);
  }

  /// From and to neighbouring elements in memory.
  static Values load(const T* from) {
    Values values;
    (std::memcpy(&values.lanes[I], from + I * lane_size, sizeof(Lane)), ...);
    return values;
  }
  void store(T* to) const { (std::memcpy(to + I * lane_size, &lanes[I], sizeof(Lane)), ...); }

  bool are_all(T number) const {
    if (lanes[0][0] != number) return false;
    const auto differs = ((lanes[I] != number) | ...);
    std::uint64_t words[sizeof(differs) / 8], any = 0;
    std::memcpy(words, &differs, sizeof(Lane));
    for (const std::uint64_t word : words) any |= word;
    return any == 0;
  }

  static Values of(const block::Floats& floats) { return load(floats.items); }
  block::Floats floats() const {
    block::Floats floats;
    store(floats.items);
    return floats;
  }
};

template <class T>
using Scalar = Values<T, T, 0>;

/// The work of a forward kernel on one element or block.
struct Forward {
  static constexpr std::size_t results = 1;

  template <class Op, class V, class... Rest>
  static PB_HOST_DEVICE std::array<V, 1> apply(const Op& op, const V& first, const Rest&... rest) {
    return {op.value(first, rest...)};
  }
};

/// The work of a VJP: the first `Count` gradients.
template <std::size_t Count>
struct Backward {
  static constexpr std::size_t results = Count;

  template <class Op, class V, class... Saved>
  static PB_HOST_DEVICE std::array<V, Count> apply(const Op& op, const V& cotangent, const Saved&... saved) {
    return chain_each(cotangent, op.slopes(saved...), std::make_index_sequence<Count>());
  }

 private:
  template <class V, class Slope>
  static PB_HOST_DEVICE V chain(const V& cotangent, const Slope& slope) {
    if constexpr (std::is_same_v<Slope, typename V::Condition>) {
      return where(slope, cotangent, 0);
    } else {
      return cotangent * slope;
    }
  }

  template <class V, class Slopes, std::size_t... K>
  static PB_HOST_DEVICE std::array<V, Count> chain_each(const V& cotangent, const Slopes& slopes,
                                                        std::index_sequence<K...> /*inputs*/) {
    if constexpr (std::is_convertible_v<Slopes, V> || std::is_same_v<Slopes, typename V::Condition>) {
      static_assert(Count == 1, "slopes must return one slope for each input that has a gradient");
      return {chain(cotangent, slopes)};
    } else {
      return {chain(cotangent, std::get<K>(slopes))...};
    }
  }
};

}  // namespace pb::formula
