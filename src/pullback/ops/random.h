// Random tensors and dropout. Each op is a function of its key, and gives the same numbers on both devices.
#pragma once

#include <pullback/autograd/call.h>
#include <pullback/core/generator.h>

#include <cmath>

namespace pb {
namespace ops {

/// Element i of a draw comes from words i % 4 (and its neighbour) of block i / 4. Values are worked out in fp64 and
/// rounded to fp32, so neither the device's arithmetic nor a dtype of fp64 changes them.
namespace distribution {

struct Uniform {
  double low, high;
  PB_HOST_DEVICE float operator()(const RandomBits& bits, int word) const {
    return static_cast<float>(std::fma(high - low, static_cast<double>(unit_interval(bits.word[word])), low));
  }
};

/// The Box-Muller transform.
struct Normal {
  double mean, deviation;
  PB_HOST_DEVICE float operator()(const RandomBits& bits, int word) const {
    const double radius = std::sqrt(-2 * std::log((bits.word[word & 2] + 0.5) * 0x1p-32));
    const double turns = bits.word[word | 1] * 0x1p-32 - (word % 2) * 0.25;
    return static_cast<float>(std::fma(radius * std::cos(6.283185307179586 * turns), deviation, mean));
  }
};

/// These two take a whole block for each element.
PB_HOST_DEVICE inline float gumbel(const RandomBits& bits) {
  return static_cast<float>(-std::log(-std::log((bits.word[0] + 0.5) * 0x1p-32)));
}

/// The remainder of 64 bits, so no value is favoured by more than a share (high - low) / 2^64.
PB_HOST_DEVICE inline Index integer(const RandomBits& bits, Index low, Index high) {
  const std::uint64_t drawn = std::uint64_t{bits.word[0]} << 32 | bits.word[1], first = static_cast<std::uint64_t>(low);
  return static_cast<Index>(first + drawn % (static_cast<std::uint64_t>(high) - first));
}

}  // namespace distribution

/// From `low` up to `high`, which rounding can reach.
struct Uniform {
  In<"2", DType::int64> key;
  Shape shape;
  DType dtype = DType::fp32;
  double low = 0, high = 1;
  Out<"*S"> y{};
  PB_OP("uniform", key, shape, dtype, low, high, y);
  static constexpr bool native_fp32 = true;

  void shapes(Dims& d) const;
  void cpu();
  void cuda(Stream stream);
  static void samples(Samples& s);
};

struct Normal {
  In<"2", DType::int64> key;
  Shape shape;
  DType dtype = DType::fp32;
  double mean = 0, deviation = 1;
  Out<"*S"> y{};
  PB_OP("normal", key, shape, dtype, mean, deviation, y);
  static constexpr bool native_fp32 = true;

  void shapes(Dims& d) const;
  void cpu();
  void cuda(Stream stream);
  static void samples(Samples& s);
};

/// Whole numbers from `low` to `high` - 1.
struct Randint {
  In<"2", DType::int64> key;
  Shape shape;
  Index low = 0, high = 2;
  Out<"*S", DType::int64> y{};
  PB_OP("randint", key, shape, low, high, y);

  void shapes(Dims& d) const;
  void cpu();
  void cuda(Stream stream);
  static void samples(Samples& s);
};

/// ids[n] = k with probability softmax(logits[n])[k], drawn as the greatest of the logits plus Gumbel noise. -inf is
/// never drawn. A row that holds NaN or +inf, or only -inf, is an error.
struct Categorical {
  In<"*N K", constant> logits;
  In<"2", DType::int64> key;
  Out<"*N", DType::int64> ids{};
  PB_OP("categorical", logits, key, ids);

  void shapes(Dims& d) const { require(d["K"] > 0, "logits has no classes to choose from: it is ", logits); }
  void cpu();
  void cuda(Stream stream);
  static void samples(Samples& s);
};

/// y = 0 with probability p, and x / (1 - p) otherwise. The VJP draws the mask again from the key.
struct Dropout {
  In<"*S"> x;
  In<"2", DType::int64, saved> key;
  double p = 0.5;
  Out<"*S"> y{};
  PB_OP("dropout", x, key, p, y);
  static constexpr bool native_fp32 = true;

  double scale() const { return p < 1 ? 1 / (1 - p) : 0; }
  void shapes(Dims& /*d*/) const { require(p >= 0 && p <= 1, "p must be between 0 and 1, got ", p); }
  void cpu();
  void cuda(Stream stream);
  void vjp() { x.grad = call(Dropout{.x = y.grad, .key = key, .p = p}).y; }
  static void samples(Samples& s);
};

}  // namespace ops

/// Each takes the next key of this thread's generator; see `seed`.
Tensor uniform(const Shape& shape, TensorOptions options = {}, double low = 0, double high = 1, Location where = {});
Tensor normal(const Shape& shape, TensorOptions options = {}, double mean = 0, double deviation = 1,
              Location where = {});
/// int64, from `low` to `high` - 1.
Tensor randint(const Shape& shape, Index low, Index high, Device device = Device::cpu, Location where = {});
/// An int64 class for each row of `logits`, which need not be normalised.
Tensor categorical(const Tensor& logits, Location where = {});
/// With p = 0, x itself.
Tensor dropout(const Tensor& x, double p, Location where = {});

}  // namespace pb
