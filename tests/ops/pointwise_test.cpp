// Ops made from one formula, and the accuracy of the functions that formulas use.
#define PB_CUDA_KERNELS PB_WITH_CUDA  // as pullback_add_ops would, for pointwise_ops.cu

#include <pullback/check/check.h>
#include <pullback/pullback.h>

#include <numbers>

#include "pointwise_ops.h"
#include "testing.h"

using namespace pb;
using Values = std::vector<double>;

namespace {

/// It has no CUDA file, and uses the operators and functions that the built-in ops do not.
struct Medley : Pointwise<Medley> {
  Input x;
  In<"...", strided, saved, constant> level;
  Input shift;
  Output y{};
  PB_OP("medley", x, level, shift, y);

  PB_FORMULA value(auto v, auto l, auto s) const { return where(l > 0 && !(l > 1), 0.1, 0.3) * erfc(v) + s; }
  PB_FORMULA slopes(auto v, auto l, auto /*s*/) const {
    return std::tuple{where(l <= 0 || l > 1, 0.3, 0.1) * -2 * std::numbers::inv_sqrtpi * exp(-square(v)), 1};
  }
};

}  // namespace

namespace pb::detail {
template <>
[[maybe_unused]] void add_cuda_kernels<Medley>(OpDef& /*def*/) {}
}  // namespace pb::detail

namespace {

/// Both signs of numbers from the least subnormal to the greatest, many near 1, and the special values.
std::vector<float> sweep() {
  std::vector<float> all{0, NAN, INFINITY, 0.5, 1, 1.5, 2.5, 88.7F, 88.8F, 103.5F, 8388609};
  for (double x = 1.5e-45; x < 3e38; x *= 1.37) all.push_back(static_cast<float>(x));
  for (int i = 1; i < 1500; ++i) all.push_back(static_cast<float>(i) * 0.00731F);
  for (std::size_t i = all.size(); i-- > 0;) all.push_back(-all[i]);
  return all;
}

/// The first element of an fp32 result that is further from the fp64 one than `ulps` units in the last place.
std::string first_inaccurate(const Tensor& got, const Tensor& exact, double ulps) {
  const std::vector<float> results = got.to_vector<float>(), expected = exact.to_vector<float>();
  for (std::size_t i = 0; i < results.size(); ++i) {
    const double a = results[i], b = expected[i], unit = std::max(std::abs(b) * 0x1p-23, 0x1p-149);
    const bool good = std::isnan(b) ? std::isnan(a) : a == b || (std::isfinite(b) && std::abs(a - b) <= ulps * unit);
    if (!good) return text("element ", i, " is ", a, ", not ", b);
  }
  return {};
}

Tensor in_fp64(const Tensor& x) { return x.copy({DType::fp64, Device::cpu}); }

}  // namespace

DEVICE_TEST_CASE("a user's pointwise op passes its samples, with and without GPU kernels of its own") {
  CHECK((op_def<user::Blend>().vjp.cuda != nullptr) == (PB_WITH_CUDA != 0));
  CHECK_EQ(check_op(op_def<user::Blend>(), {.device = device}).failures(), "");
  CHECK_EQ(check_op(op_def<Medley>(), {.device = device}).failures(), "");
}

DEVICE_TEST_CASE("a pointwise op agrees with separate ops on any layout, whichever gradients are wanted") {
  const TensorOptions options{.device = device};
  // More than one thread's share on the CPU, with rows that are no multiple of a block.
  const Tensor a = normal({301, 131}, options).transposed(), b = normal({131, 1}, options);
  const Tensor gate = normal({2, 131, 304}, options).narrowed(2, 1, 301), cotangent = normal({2, 131, 301}, options);
  const std::array inputs{a, b, gate};
  for (unsigned wanted = 1; wanted < 8; ++wanted) {
    for (unsigned k = 0; k < 3; ++k) inputs[k].set_wants_grad((wanted >> k & 1U) != 0);
    const auto run = [&](bool fused) {
      Tape tape;
      const Tensor y = fused ? user::blend(a, b, gate) : a + sigmoid(gate) * (b - a);
      return std::pair{y, tape.backward({{y, cotangent}})};
    };
    const auto [y, gradients] = run(true);
    const auto [expected_y, expected] = run(false);
    CHECK(testing::relative_error(y, expected_y) < 1e-6);
    for (const Tensor& input : inputs) {
      if (input.wants_grad()) CHECK(testing::relative_error(gradients[input], expected[input]) < 1e-5);
    }
  }
  CHECK(user::blend(zeros({0, 3}, options), zeros({3}, options), zeros({}, options)).shape() == Shape{0, 3});
}

TEST_CASE("numbers keep their digits when formulas run as ops in fp64") {
  const TensorOptions fp64{DType::fp64};
  Medley op{.x = zeros({2}, fp64), .level = tensor({0.5, 2.0}), .shift = zeros({}, fp64), .y = empty({2}, fp64)};
  op.forward();
  CHECK(op.y.to_vector() == Values{0.1, 0.3});
}

DEVICE_TEST_CASE("fp32 functions are within a few ulp over the whole range, and at infinity and NaN") {
  const std::vector<float> all = sweep();
  const Tensor x = tensor(all, {std::ssize(all)}, device);
  const Registry registry = builtin_ops();
  for (const char* name : {"exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "sin", "cos", "erf", "tanh", "abs", "relu",
                           "softplus", "floor", "round", "sign"}) {
    CAPTURE(std::string(name));
    const auto f = [&](const Tensor& input) { return call(registry.at(name), {{"x", input}}).at("y"); };
    CHECK_EQ(first_inaccurate(f(x), f(in_fp64(x)), 4), "");
  }
  // Below these bounds, sigmoid underflows early, and gelu magnifies the rounding of x / sqrt(2).
  const Tensor moderate = maximum(x, -87), near = maximum(x, -2);
  CHECK_EQ(first_inaccurate(sigmoid(moderate), sigmoid(in_fp64(moderate)), 4), "");
  CHECK_EQ(first_inaccurate(gelu(near), gelu(in_fp64(near)), 8), "");
  CHECK(sigmoid(tensor({-INFINITY, -200.0F}, device)).to_vector() == Values{0, 0});
}

DEVICE_TEST_CASE("pow and remainder follow fp64 for every sign and size") {
  const std::vector<float> all = sweep();
  const Tensor x = tensor(all, {std::ssize(all), 1}, device);
  const Tensor others = tensor({0.0F, 1.0F, 2.0F, 3.0F, 0.5F, -0.5F, -1.0F, -2.0F, 4.0F, -3.0F, 2.5F, -0.3F, 37.0F,
                                8388609.0F, 1e30F, INFINITY, -INFINITY, NAN},
                               device);
  CHECK_EQ(first_inaccurate(pow(x, others), pow(in_fp64(x), in_fp64(others)), 4), "");
  CHECK_EQ(first_inaccurate(remainder(x, others), remainder(in_fp64(x), in_fp64(others)), 0), "");
  for (const double power : others.to_vector()) {
    CAPTURE(power);
    CHECK_EQ(first_inaccurate(pow(x, power), pow(in_fp64(x), power), 4), "");
  }
}

TEST_CASE("a remainder is exact where the quotient rounds up to a whole number") {
  std::vector<float> a, b;
  for (const float divisor : {0.1F, -0.7F, 3.0F, 1e-40F, 1.1e30F}) {
    for (int n = 1; n < 1 << 26; n += n / 8 + 1) {
      const float multiple = static_cast<float>(n) * divisor;
      for (const float x : {std::nextafter(multiple, 0.0F), multiple, std::nextafter(multiple, 2 * multiple)}) {
        a.insert(a.end(), {x, -x});
        b.insert(b.end(), 2, divisor);
      }
    }
  }
  const Tensor x = tensor(a, {std::ssize(a)}), y = tensor(b, {std::ssize(b)});
  CHECK_EQ(first_inaccurate(remainder(x, y), remainder(in_fp64(x), in_fp64(y)), 0), "");
}

TEST_CASE("elementwise loops reach every element of permuted, sliced and broadcast tensors") {
  const Tensor numbers = arange(1 << 18);  // each element is its own offset
  const std::pair<Shape, Shape> layouts[] = {
      {{67, 300}, {1, 70}},    {{2, 75, 49}, {3675, 1, 75}}, {{2, 3, 3001}, {9003, 1, 3}}, {{3001, 3}, {0, 1}},
      {{3001, 3}, {1, 0}},     {{3, 50, 64}, {64, 192, 1}},  {{9, 4100}, {4103, 1}},       {{5000}, {2}},
      {{900, 2, 3}, {4, 0, 1}}};
  for (const auto& layout : layouts) {
    const Shape &shape = layout.first, &strides = layout.second;
    Values offsets(shape.numel());
    for (Index i = 0; i < shape.numel(); ++i) {
      Index rest = i;
      for (int axis = shape.rank() - 1; axis >= 0; rest /= shape[axis--]) {
        offsets[i] += static_cast<double>(rest % shape[axis] * strides[axis]);
      }
    }
    for (const DType dtype : {DType::fp32, DType::fp64}) {
      CAPTURE(text(shape, " by ", strides, " in ", dtype));
      const Tensor x = numbers.copy({dtype}).view(shape, strides), dense = x.copy({dtype});
      CHECK((dense.to_vector() == offsets));
      CHECK(((2 * x - dense).to_vector() == offsets));
      if (std::ranges::count(strides, 0) > 0) continue;
      const Tensor target = zeros(numbers.shape(), {dtype});
      assign(target.view(shape, strides), dense);
      Values expected(target.numel());
      for (const double offset : offsets) expected[static_cast<std::size_t>(offset)] = offset;
      CHECK((target.to_vector() == expected));
    }
  }
}

TEST_CASE("exact powers are exact on the CPU") {
  CHECK(pow(tensor({2.0F, -3.0F, 10.0F, 49.0F}), tensor({10.0F, 5.0F, 7.0F, 1.5F})).to_vector() ==
        Values{1024, -243, 1e7, 343});
}

DEVICE_TEST_CASE("a slope that is a condition stops an infinite cotangent") {
  const Tensor x = tensor({-1.0F, 4.0F}, device).set_wants_grad();
  Tape tape;
  CHECK(tape.backward(sum(sqrt(relu(x)) + sqrt(clamp(x, 0))))[x].to_vector() == Values{0, 0.5});
}

DEVICE_TEST_CASE("second derivatives vanish at saturation and beside kinks, and third ones hold at zero") {
  const auto derivative = [](auto&& self, int order, const auto& f, const Tensor& x) -> Tensor {
    if (order == 0) return f(x);
    Tape tape;
    const Gradients gradients = tape.backward(sum(self(self, order - 1, f, x) + 0 * x));
    return gradients[x];
  };
  const Registry registry = builtin_ops();
  const auto of = [&](const char* name, int order, const Tensor& x) {
    const auto f = [&](const Tensor& input) { return call(registry.at(name), {{"x", input}}).at("y"); };
    return derivative(derivative, order, f, x).to_vector();
  };
  const Tensor far = tensor({-1e18F, -3e4F, -200.0F, 200.0F, 3e4F, 1e18F}, device).set_wants_grad();
  for (const char* name : {"relu", "abs", "erf", "tanh", "sigmoid", "softplus", "silu", "gelu", "gelu_tanh"}) {
    CAPTURE(std::string(name));
    CHECK(of(name, 2, far) == Values(6, 0));
  }
  const Tensor zero = zeros({1}, {.device = device}).set_wants_grad();
  CHECK(of("tanh", 3, zero)[0] == doctest::Approx(-2));
  CHECK(of("sigmoid", 3, zero)[0] == doctest::Approx(-0.125));
  CHECK(of("softplus", 2, zero)[0] == doctest::Approx(0.25));
  for (int order = 1; order <= 4; ++order) {
    CHECK(
        derivative(derivative, order, [](const Tensor& x) { return pow(x, 2); }, zero).item() == (order == 2 ? 2 : 0));
  }
}
