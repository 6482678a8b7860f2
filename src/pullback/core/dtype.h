// Element types.
#pragma once

#include <pullback/core/error.h>

#include <array>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define PB_HOST_DEVICE __host__ __device__
#else
#define PB_HOST_DEVICE
#endif

namespace pb {

/// Every size, stride and offset.
using Index = std::int64_t;

PB_HOST_DEVICE constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
PB_HOST_DEVICE constexpr Index round_up(Index a, Index multiple) { return ceil_div(a, multiple) * multiple; }

/// The upper half of an fp32, on both devices. It widens implicitly and rounds to nearest even.
struct BFloat16 {
  std::uint16_t bits;

  BFloat16() = default;
  PB_HOST_DEVICE explicit BFloat16(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    std::uint32_t word = 0;
    std::memcpy(&word, &value, sizeof word);
    const bool nan = (word & 0x7FFFFFFFU) > 0x7F800000U;
    bits = static_cast<std::uint16_t>(nan ? 0x7FFFU : (word + 0x7FFFU + ((word >> 16) & 1U)) >> 16);
#endif
  }
  PB_HOST_DEVICE operator float() const {  // NOLINT(google-explicit-constructor)
    const std::uint32_t word = std::uint32_t{bits} << 16;
    float value = 0;
    std::memcpy(&value, &word, sizeof value);
    return value;
  }
};

enum class DType : std::uint8_t { fp64, fp32, bf16, int64, int32, uint8, boolean };

/// All that the runtime knows of a dtype. The enum's order means nothing.
struct DTypeTraits {
  const char* name;
  int bytes;
  enum Kind : std::uint8_t { floating, signed_integer, unsigned_integer, truth } kind;
  int digits;  ///< Bits of precision.
};

/// By `DType`.
inline constexpr std::array<DTypeTraits, 7> dtype_traits{{{"fp64", 8, DTypeTraits::floating, 53},
                                                          {"fp32", 4, DTypeTraits::floating, 24},
                                                          {"bf16", 2, DTypeTraits::floating, 8},
                                                          {"int64", 8, DTypeTraits::signed_integer, 63},
                                                          {"int32", 4, DTypeTraits::signed_integer, 31},
                                                          {"uint8", 1, DTypeTraits::unsigned_integer, 8},
                                                          {"bool", 1, DTypeTraits::truth, 1}}};

constexpr DTypeTraits traits_of(DType dtype) { return dtype_traits[static_cast<std::size_t>(dtype)]; }

/// An enum with such a function can be printed, parsed, and used as an op's attribute.
constexpr auto names_of(DType /*tag*/) {
  std::array<const char*, dtype_traits.size()> names{};
  for (std::size_t i = 0; i < names.size(); ++i) names[i] = dtype_traits[i].name;
  return names;
}

template <class E>
concept NamedEnum = std::is_enum_v<E> && requires(E value) { names_of(value); };

template <NamedEnum E>
std::string to_string(E value) {
  return names_of(value).at(static_cast<std::size_t>(value));
}

/// The value called `name`. `what` names the setting in the error.
template <NamedEnum E>
E parse_enum(std::string_view name, std::string_view what) {
  const auto names = names_of(E{});
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (name == names[i]) return static_cast<E>(i);
  }
  fail<InputError>(what, " must be one of ", comma_separated(names), "; got \"", name, "\"");
}

constexpr Index size_of(DType dtype) { return traits_of(dtype).bytes; }
constexpr bool is_float(DType dtype) { return traits_of(dtype).kind == DTypeTraits::floating; }

/// The dtype that sums of `dtype` run in: at least fp32.
constexpr DType widened(DType dtype) { return dtype == DType::fp64 ? DType::fp64 : DType::fp32; }

/// The dtype of mixed arithmetic: any float wins over an integer, and otherwise the wider one.
constexpr DType promoted(DType a, DType b) {
  if (is_float(a) != is_float(b)) return is_float(a) ? a : b;
  return traits_of(a).digits >= traits_of(b).digits ? a : b;
}

/// The less precise of two floats.
constexpr DType coarser(DType a, DType b) { return promoted(a, b) == a ? b : a; }

template <class T>
consteval DType dtype_of() {
  if constexpr (std::is_same_v<T, double>)
    return DType::fp64;
  else if constexpr (std::is_same_v<T, float>)
    return DType::fp32;
  else if constexpr (std::is_same_v<T, BFloat16>)
    return DType::bf16;
  else if constexpr (std::is_same_v<T, std::int64_t>)
    return DType::int64;
  else if constexpr (std::is_same_v<T, std::int32_t>)
    return DType::int32;
  else if constexpr (std::is_same_v<T, std::uint8_t>)
    return DType::uint8;
  else {
    static_assert(std::is_same_v<T, bool>, "not the element type of any dtype");
    return DType::boolean;
  }
}

/// Calls `f.operator()<T>()` for the T among `Types` that is `dtype`'s element type.
template <class... Types, class F>
void with_type(DType dtype, const F& f) {
  const bool found = ((dtype == dtype_of<Types>() && (f.template operator()<Types>(), true)) || ...);
  require(found, dtype, " is not supported here");
}

template <class F>
void with_any_type(DType dtype, const F& f) {
  with_type<double, float, BFloat16, std::int64_t, std::int32_t, std::uint8_t, bool>(dtype, f);
}

/// The one rule for changing an element's type. Integers truncate and saturate, and NaN becomes 0.
template <class To, class From>
PB_HOST_DEVICE To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (std::is_same_v<From, BFloat16>) {
    return convert<To>(static_cast<float>(value));
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    return BFloat16(static_cast<float>(value));
  } else if constexpr (std::is_same_v<To, bool>) {
    return value != From{0};
  } else if constexpr (std::is_floating_point_v<To> || (std::is_integral_v<From> && sizeof(From) <= sizeof(To))) {
    return static_cast<To>(value);
  } else {
    constexpr To highest = std::is_signed_v<To> ? static_cast<To>(~0ULL >> (65 - 8 * sizeof(To))) : To{255};
    constexpr To lowest = std::is_signed_v<To> ? static_cast<To>(-highest - 1) : To{0};
    if (value >= static_cast<From>(highest)) return highest;
    if (value > static_cast<From>(lowest)) return static_cast<To>(value);
    return value <= static_cast<From>(lowest) ? lowest : To{0};
  }
}

}  // namespace pb
