// The functions of formulas in fp32, on Eigen's packets. Each is within a few ulp, and has the C library's limits and
// NaNs. Eigen's own exp, tanh and sigmoid stop short of their limits, and it has no fast pow or erfc, so those are
// here.
#include <pullback/backends/cpu/eigen.h>
#include <pullback/ops/detail/formula.h>

#include <bit>
#include <numbers>

// A packet that Eigen has no type for is never passed between files.
#pragma GCC diagnostic ignored "-Wpsabi"

namespace pb::formula::block {
namespace {

namespace eigen = Eigen::internal;

using Packet = eigen::packet_traits<float>::type;
static_assert(sizeof(Packet) >= 16, "pullback needs a processor for which Eigen has SIMD packets");
using Ints [[gnu::vector_size(sizeof(Packet))]] = std::int32_t;
using Doubles [[gnu::vector_size(2 * sizeof(Packet))]] = double;
constexpr int width = sizeof(Packet) / sizeof(float);
constexpr float least_normal = std::numeric_limits<float>::min(), infinity = std::numeric_limits<float>::infinity();

/// A user's op that is compiled without AVX has just stored its block 16 bytes at a time, and a wider load would stall.
Packet load(const float* from) {
#if defined(EIGEN_VECTORIZE_AVX) && !defined(EIGEN_VECTORIZE_AVX512)
  return _mm256_loadu2_m128(from + 4, from);
#else
  return eigen::ploadu<Packet>(from);
#endif
}

template <class F, class... Blocks>
[[gnu::always_inline, gnu::flatten]] inline Floats each_packet(const F& f, const Blocks&... blocks) {
  Floats results;
#pragma GCC unroll 4
  for (int i = 0; i < size; i += width) eigen::pstoreu(results.items + i, f(load(blocks.items + i)...));
  return results;
}

Packet splat(float x) { return eigen::pset1<Packet>(x); }
Ints bits(Packet x) { return std::bit_cast<Ints>(x); }
Packet from_bits(Ints x) { return std::bit_cast<Packet>(x); }
Packet with_sign_of(Packet size, Packet x) { return from_bits(bits(size) | (bits(x) & INT32_MIN)); }

/// These keep NaN.
Packet at_most(Packet x, float limit) { return eigen::pmin(x, splat(limit)); }
Packet at_least(Packet x, float limit) { return eigen::pmax(x, splat(limit)); }

/// By Horner's rule, with the highest power's coefficient first.
template <class V, class T, class... Rest>
V polynomial(const V& x, T highest, Rest... rest) {
  V sum = highest - V{};
  ((sum = sum * x + rest), ...);
  return sum;
}

/// The integer nearest to a small x. Adding 1.5 * 2^23 leaves it in the low bits.
struct Nearest {
  explicit Nearest(Packet x) : shifted(x + 0x1.8p23F) {}
  Packet value() const { return shifted - 0x1.8p23F; }
  Ints integer() const { return bits(shifted) - bits(splat(0x1.8p23F)); }
  Packet shifted;
};

/// 2^n, for n from -126 to 127; 0 for -127, and infinity for 128.
Packet two_to(Ints n) { return from_bits((n + 127) << 23); }

/// exp(x) = 2^n (1 + rest), by Taylor's series at x - n log 2.
struct Exponential {
  explicit Exponential(Packet x) {
    const Nearest nearest(x * std::numbers::log2e_v<float>);
    const Packet r = x - nearest.value() * 0.693359375F + nearest.value() * 2.12194440e-4F;  // the first is exact
    n = nearest.integer();
    const Packet r2 = r * r;  // Estrin's scheme, whose chain of operations is half as long as Horner's
    rest = r + r2 * polynomial(r2, polynomial(r, 1.0F / 5040, 1.0F / 720), polynomial(r, 1.0F / 120, 1.0F / 24),
                               polynomial(r, 1.0F / 6, 0.5F));
  }
  /// In two steps, so that it can overflow and underflow.
  Packet value() const { return (1 + rest) * two_to(n >> 1) * two_to(n - (n >> 1)); }
  /// For x from -88 to 89. It is 0 below -87.7, and infinite above 88.4.
  Packet normal_value() const { return (1 + rest) * two_to(n); }
  /// For x from -87 to 88.
  Packet minus_one() const { return two_to(n) * rest + (two_to(n) - 1); }

  Ints n;
  Packet rest;
};

Packet exp_of(Packet x) { return Exponential(at_least(at_most(x, 89), -104)).value(); }

Packet log_of(Packet x) {
  const Ints subnormal = x < least_normal;  // which Eigen takes for the least normal number
  return eigen::plog<Packet>(subnormal ? x * 0x1p23F : x) - (subnormal ? splat(15.9423852F) : splat(0));
}

/// For x >= 0. With t = 2 / (2 + x), the polynomial is a minimax fit to erfc(x) exp(x^2) / t, within 5e-8 of it.
Packet erfc_of(Packet x) {
  const Packet t = 2 / (2 + x);
  const Packet u = t - 0.5F, u2 = u * u;
  const Packet even = polynomial(u2, -0.0590950586F, 0.0953285769F, -0.171868071F, 0.558939219F, 0.510791361F);
  const Packet odd = polynomial(u2, 0.048322957F, -0.103000313F, 0.145740896F, 0.687160969F);
  return Exponential(at_least(-x * x, -88)).normal_value() * (t * (even + u * odd));
}

/// 2^(b log2 |a|), in fp64 so that exact powers come out exact. The rare edge cases go to the C library.
Packet pow_of(Packet a, Packet b) {
  const Packet base = eigen::pabs(a);
  const Ints exponent = (bits(base) - bits(splat(std::numbers::sqrt2_v<float> / 2))) >> 23;
  const Doubles m = __builtin_convertvector(from_bits(bits(base) - (exponent << 23)), Doubles), s = (m - 1) / (m + 1);
  const Doubles half_log = s * polynomial(s * s, 1.0 / 13, 1.0 / 11, 1.0 / 9, 1.0 / 7, 1.0 / 5, 1.0 / 3, 1.0);
  const Doubles power = __builtin_convertvector(b, Doubles) *
                        (__builtin_convertvector(exponent, Doubles) + half_log * (2 * std::numbers::log2e));
  const Packet rough = __builtin_convertvector(power, Packet);
  const Ints ordinary = (base >= least_normal) & (base < infinity) & (eigen::pabs(rough) < 125);
  const Nearest n(ordinary ? rough : splat(0));
  const Doubles r = (power - __builtin_convertvector(n.value(), Doubles)) * std::numbers::ln2;
  const Doubles fraction =
      polynomial(r, 1.0 / 362880, 1.0 / 40320, 1.0 / 5040, 1.0 / 720, 1.0 / 120, 1.0 / 24, 1.0 / 6, 0.5, 1.0, 1.0);
  Packet result = ordinary ? __builtin_convertvector(fraction, Packet) * two_to(n.integer()) : splat(0);

  const Ints whole = eigen::print(b) == b, odd = whole & (eigen::print<Packet>(b * 0.5F) * 2 != b);
  result = (a < 0) & ~whole ? splat(std::numeric_limits<float>::quiet_NaN()) : odd ? with_sign_of(result, a) : result;
  const Ints unusual = ~(ordinary | ((a == 0) & (b > 0)));
  if (!eigen::predux_any(from_bits(unusual))) return result;
  for (int i = 0; i < width; ++i) {
    if (unusual[i] != 0) result[i] = std::pow(a[i], b[i]);
  }
  return result;
}

/// Exactly `floored_remainder`. Below 2^23 the rounded quotient's floor is right or one too large, and fp64 holds its
/// product with b. Larger quotients, infinities and NaNs go to the C library.
Packet remainder_of(Packet a, Packet b) {
  const Packet dividend = eigen::pabs(a), divisor = eigen::pabs(b),
               quotient = eigen::pfloor<Packet>(dividend / divisor);
  const Doubles product = __builtin_convertvector(quotient, Doubles) * __builtin_convertvector(divisor, Doubles);
  const Packet left = __builtin_convertvector(__builtin_convertvector(dividend, Doubles) - product, Packet);
  const Packet rest = with_sign_of(left < 0 ? left + divisor : left, a);
  Packet result = ((rest != 0) & ((rest < 0) != (b < 0))) ? rest + b : rest;
  const Ints unusual = ~((quotient < 0x1p23F) & (divisor < infinity));
  if (!eigen::predux_any(from_bits(unusual))) return result;
  for (int i = 0; i < width; ++i) {
    if (unusual[i] != 0) result[i] = floored_remainder(a[i], b[i]);
  }
  return result;
}

}  // namespace

Floats exp(const Floats& x) noexcept { return each_packet(exp_of, x); }
Floats log(const Floats& x) noexcept { return each_packet(log_of, x); }
Floats log1p(const Floats& x) noexcept { return each_packet(eigen::plog1p<Packet>, x); }
Floats sin(const Floats& x) noexcept { return each_packet(eigen::psin<Packet>, x); }
Floats cos(const Floats& x) noexcept { return each_packet(eigen::pcos<Packet>, x); }
Floats floor(const Floats& x) noexcept { return each_packet(eigen::pfloor<Packet>, x); }
Floats round(const Floats& x) noexcept { return each_packet(eigen::print<Packet>, x); }

Floats sqrt(const Floats& x) noexcept {  // Eigen's is approximate
  Floats roots;
  for (int i = 0; i < size; ++i) roots.items[i] = std::sqrt(x.items[i]);
  return roots;
}

Floats expm1(const Floats& x) noexcept {
  const auto f = [](Packet v) {
    const Exponential e(at_least(at_most(v, 89), -20));
    return v > 20 ? e.value() : v == 0 ? v : e.minus_one();
  };
  return each_packet(f, x);
}

Floats sigmoid(const Floats& x) noexcept {
  return each_packet([](Packet v) { return 1 / (1 + Exponential(at_least(at_most(-v, 89), -20)).normal_value()); }, x);
}

Floats sigmoid_slope(const Floats& x) noexcept {
  const auto f = [](Packet v) {
    const Packet small = Exponential(at_least(-eigen::pabs(v), -88)).normal_value();
    return small / ((1 + small) * (1 + small));
  };
  return each_packet(f, x);
}

Floats tanh(const Floats& x) noexcept {
  const auto f = [](Packet v) {
    const Packet e = Exponential(2 * at_most(eigen::pabs(v), 10)).minus_one();
    return with_sign_of(e / (e + 2), v);
  };
  return each_packet(f, x);
}

Floats erfc(const Floats& x) noexcept {
  const auto f = [](Packet v) {
    const Packet tail = erfc_of(eigen::pabs(v));
    return v < 0 ? 2 - tail : tail;
  };
  return each_packet(f, x);
}

Floats erf(const Floats& x) noexcept {
  const auto f = [](Packet v) {
    const Packet series = polynomial(v * v, 1.0F / 9360, -1.0F / 1320, 1.0F / 216, -1.0F / 42, 0.1F, -1.0F / 3, 1.0F);
    const Packet distance = eigen::pabs(v);
    return distance < 0.6F ? v * 1.12837917F * series : with_sign_of(1 - erfc_of(distance), v);
  };
  return each_packet(f, x);
}

Floats pow(const Floats& a, const Floats& b) noexcept {
  const float power = b.items[0];
  Ints differs{};
  for (int i = 0; i < size; i += width) differs |= load(b.items + i) != power;
  if (!eigen::predux_any(from_bits(differs))) {
    if (power == 1) return a;
    if (power == -1) return each_packet([](Packet v) { return 1 / v; }, a);
    if (power == -2) return each_packet([](Packet v) { return (1 / v) * (1 / v); }, a);
    if (std::abs(power) == 0.5F) {
      // Unlike their square roots, the powers of -0 and of minus infinity are positive.
      const Floats roots =
          sqrt(each_packet([](Packet v) { return (v == 0 || v == -infinity) ? eigen::pabs(v) : v; }, a));
      return power > 0 ? roots : each_packet([](Packet v) { return 1 / v; }, roots);
    }
  }
  return each_packet(pow_of, a, b);
}

Floats remainder(const Floats& a, const Floats& b) noexcept { return each_packet(remainder_of, a, b); }

}  // namespace pb::formula::block
