#include <pullback/autograd/tape.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/random.h>
#include <pullback/ops/rope.h>
#include <pullback/ops/unary.h>
#include <pullback/ops/view.h>

#include <cmath>
#include <complex>

#include "testing.h"

namespace pb {
namespace {

using testing::identical;

constexpr std::array styles{RopeStyle::half, RopeStyle::interleaved};

/// The two channels of pair `i`.
std::pair<Index, Index> pair_of(RopeStyle style, Index i, Index pairs) {
  return style == RopeStyle::half ? std::pair{i, i + pairs} : std::pair{2 * i, 2 * i + 1};
}

/// The output of `f(x)`, and the gradient of x in x's dtype.
template <class F>
std::pair<Tensor, Tensor> pull_back(const F& f, const Tensor& x, const Tensor& cotangent) {
  const Tensor leaf = x.detached().set_wants_grad();
  Tape tape;
  const Tensor y = f(leaf);
  return {y, tape.backward({{y, cotangent}})[leaf].copy(x.options())};
}

TEST_CASE("rope_tables: given frequencies and a gain") {
  const RopeTables tables = rope_tables(4, std::array{0.5, 0.01}, Device::cpu, 1.5);
  CHECK_EQ(to_string(tables.cos), "fp32[4, 2]");
  CHECK_EQ(tables.cos.row<float>(3)[0], static_cast<float>(1.5 * std::cos(1.5)));
  CHECK_EQ(tables.sin.row<float>(2)[1], static_cast<float>(1.5 * std::sin(0.02)));
  CHECK(identical(rope_tables(9, 4, Device::cpu, 16).sin, rope_tables(9, std::array{1.0, 0.25}, Device::cpu).sin));

  CHECK_ERROR(rope_tables(4, 3, Device::cpu), "rope_tables", "rotary_size");
  CHECK_ERROR(rope_tables(4, 2, Device::cpu, 0), "rope_tables", "theta");
  CHECK_ERROR(rope_tables(-1, 2, Device::cpu), "rope_tables", "length");
  CHECK_ERROR(rope_tables(4, std::array{1.0, HUGE_VAL}, Device::cpu), "rope_tables", "frequencies");
}

DEVICE_TEST_CASE("rope: bf16 keeps its angles up to position 1,000,000, and its other channels") {
  constexpr Index pairs = 3, channels = 8;
  const std::vector<int> positions{257, 4097, 65'537, 999'999, 1'000'000};
  const RopeTables tables = rope_tables(1'000'001, 2 * pairs, device);
  const Tensor x = normal({1, 5, 1, channels}, {DType::bf16, device});
  const std::vector<double> in = x.to_vector();
  for (const RopeStyle style : styles) {
    const Tensor y = rope(x, tables, {.positions = tensor(positions, {1, 5}, device), .style = style});
    CHECK(identical(y.narrowed(3, 2 * pairs, 2), x.narrowed(3, 2 * pairs, 2)));
    const std::vector<double> out = y.to_vector();
    for (Index t = 0; t < 5; ++t) {
      for (Index i = 0; i < pairs; ++i) {
        const auto [low, high] = pair_of(style, i, pairs);
        const std::complex before(in[t * channels + low], in[t * channels + high]);
        const std::complex after(out[t * channels + low], out[t * channels + high]);
        const double angle = positions[t] * std::pow(10000.0, -static_cast<double>(i) / pairs);
        CHECK_LE(std::abs(after - before * std::polar(1.0, angle)), 0x1p-8 * std::abs(before));
      }
    }
  }
}

DEVICE_TEST_CASE("rope: fp32 rounds in one fixed order, with or without vector accesses") {
  for (const Index pairs : {5, 16}) {
    const RopeTables tables = rope_tables(50, 2 * pairs, device);
    const Tensor x = normal({1, 50, 1, 2 * pairs}, {DType::fp32, device});
    const auto in = x.to_vector<float>(), cos = tables.cos.to_vector<float>(), sin = tables.sin.to_vector<float>();
    for (const RopeStyle style : styles) {
      std::vector<float> y(in.size()), dx(in.size());
      for (Index n = 0; n < std::ssize(cos); ++n) {
        const auto [i, j] = pair_of(style, n % pairs, pairs);
        const Index row = n / pairs * 2 * pairs;
        const float a = in[row + i], b = in[row + j], c = cos[n], s = sin[n];
        y[row + i] = std::fma(a, c, -(b * s));
        y[row + j] = std::fma(a, s, b * c);
        dx[row + i] = std::fma(a, c, b * s);
        dx[row + j] = std::fma(a, -s, b * c);
      }
      const auto [output, gradient] =
          pull_back([&](const Tensor& leaf) { return rope(leaf, tables, {.style = style}); }, x, x);
      CHECK(identical(output, tensor(y, x.shape())));
      CHECK(identical(gradient, tensor(dx, x.shape())));
    }
  }
}

DEVICE_TEST_CASE("rope_: the bits of rope, in the input's memory and nowhere else") {
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    for (const Index rotary_size : {10, 32}) {
      const RopeTables tables = rope_tables(7, rotary_size, device);
      for (const RopeStyle style : styles) {
        const RopeOptions options{.style = style};
        const Tensor whole = normal({2, 7, 6, 48}, {dtype, device}), original = whole.copy();
        const Tensor x = whole.narrowed(2, 0, 5), cotangent = normal(x.shape(), x.options());
        const auto [y, dx] = pull_back([&](const Tensor& leaf) { return rope(leaf, tables, options); }, x, cotangent);
        CHECK(identical(
            pull_back([&](const Tensor& leaf) { return rope_(clone(leaf), tables, options); }, x, cotangent).second,
            dx));
        CHECK_EQ(rope_(x, tables, options).address(), x.address());
        CHECK(identical(x, y));
        CHECK(identical(whole.narrowed(2, 5, 1), original.narrowed(2, 5, 1)));
      }
    }
  }
}

DEVICE_TEST_CASE("rope_: works on a reshape of a linear's output") {
  const TensorOptions options{DType::fp32, device};
  const RopeTables tables = rope_tables(5, 4, device);
  const Tensor x = normal({2, 5, 3}, options), weight = normal({8, 3}, options),
               cotangent = normal({2, 5, 2, 4}, options);
  const auto heads = [&](const Tensor& leaf) { return reshape(linear(x, leaf), {2, 5, 2, 4}); };
  CHECK(identical(pull_back([&](const Tensor& leaf) { return rope_(heads(leaf), tables); }, weight, cotangent).second,
                  pull_back([&](const Tensor& leaf) { return rope(heads(leaf), tables); }, weight, cotangent).second));
}

DEVICE_TEST_CASE("rope_: a cotangent that anything else can see is left alone") {
  const RopeTables tables = rope_tables(5, 8, device);
  const Tensor x = normal({1, 5, 2, 8}, {DType::fp32, device}), seed = normal(x.shape(), x.options()),
               kept = seed.copy();
  const auto in_place = [&](const Tensor& leaf) { return rope_(clone(leaf), tables); };
  const auto plain = [&](const Tensor& leaf) { return rope(leaf, tables); };

  pull_back(in_place, x, seed);
  CHECK(identical(seed, kept));

  const Tensor twice = pull_back([&](const Tensor& leaf) { return in_place(leaf) + in_place(leaf); }, x, seed).second;
  CHECK(identical(twice, pull_back(plain, x, seed).second * 2));

  const Tensor leaf = x.detached().set_wants_grad();
  Tape tape;
  std::vector<Seed> broadcast(1);
  broadcast[0] = {in_place(leaf), ones({}, x.options()).expanded(x.shape())};
  const Tensor gradient = tape.backward(std::move(broadcast))[leaf];
  CHECK(identical(gradient, pull_back(plain, x, ones(x.shape(), x.options())).second));
}

DEVICE_TEST_CASE("rope_: every misuse is an error") {
  const RopeTables tables = rope_tables(5, 8, device);
  const Tensor x = normal({1, 5, 2, 8}, {DType::fp32, device}).set_wants_grad(), original = x.copy();
  Tape tape;
  CHECK_ERROR(rope_(x, tables), "rope_", "wants a gradient");
  CHECK_ERROR(rope_(slice(x, 2, 0, 1), tables), "rope_", "wants a gradient");
  CHECK(identical(x, original));
  CHECK_ERROR(rope_(original.expanded({3, 5, 2, 8}), tables), "rope_", "overlap");

  const Tensor base = clone(x);
  rope_(slice(base, 2, 0, 1), tables);
  CHECK_ERROR(base * 2, "rope_", "overwritten");

  const Tensor saved = clone(x), squared = square(saved);
  rope_(saved, tables);
  CHECK_ERROR(tape.backward({{squared, original}}), "square", "rope_", "overwritten");
}

}  // namespace
}  // namespace pb
