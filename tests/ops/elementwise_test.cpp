// Samples show that an op agrees with its own reference. These show that the reference is the function it is named for.
#include <pullback/pullback.h>

#include "testing.h"

using namespace pb;
using Values = std::vector<double>;

static_assert(!std::is_convertible_v<const char*, Location>, "gelu(x, \"tanh\") must not compile");

DEVICE_TEST_CASE("unary functions have their textbook values") {
  const Tensor x = tensor({0.5F}, device);
  const std::pair<Tensor, double> expected[] = {
      {exp(x), 1.6487213},        {expm1(x), 0.64872127},    {log(x), -0.69314718}, {log1p(x), 0.40546511},
      {sqrt(x), 0.70710678},      {rsqrt(x), 1.4142136},     {square(x), 0.25},     {sin(x), 0.47942554},
      {cos(x), 0.87758256},       {erf(x), 0.52049988},      {relu(x), 0.5},        {tanh(x), 0.46211716},
      {sigmoid(x), 0.62245933},   {softplus(x), 0.97407698}, {silu(x), 0.31122967}, {gelu(x), 0.34573123},
      {gelu_tanh(x), 0.34571401},
  };
  for (const auto& [y, value] : expected) CHECK(y.item() == doctest::Approx(value).epsilon(1e-6));
  CHECK(relu(-x).item() == 0);
  CHECK(abs(-x).item() == 0.5);
}

DEVICE_TEST_CASE("arithmetic and comparisons broadcast") {
  const Tensor a = reshape(tensor({2.0F, 4.0F}, device), {2, 1}), b = tensor({1.0F, 2.0F}, device);
  CHECK((a + b).to_vector() == Values{3, 4, 5, 6});
  CHECK((a - b).to_vector() == Values{1, 0, 3, 2});
  CHECK((a * b).to_vector() == Values{2, 4, 4, 8});
  CHECK((a / b).to_vector() == Values{2, 1, 4, 2});
  CHECK(testing::relative_error(pow(a, b), reshape(tensor({2, 4, 4, 16}), {2, 2})) < 1e-6);
  CHECK((1 - b).to_vector() == Values{0, -1});
  CHECK(maximum(b, 1.5).to_vector() == Values{1.5, 2});
  CHECK(minimum(b, 1.5).to_vector() == Values{1, 1.5});
  CHECK((a < b).to_vector() == Values{0, 0, 0, 0});
  CHECK((a <= b).to_vector() == Values{0, 1, 0, 0});
  CHECK((a > b).to_vector() == Values{1, 0, 1, 1});
  CHECK((a >= b).to_vector() == Values{1, 1, 1, 1});
  CHECK((a == b).to_vector() == Values{0, 1, 0, 0});
  CHECK((a != b).to_vector() == Values{1, 0, 1, 1});
  CHECK(where(a > b, a, -1).to_vector() == Values{2, -1, 4, 4});
  CHECK(std::isnan(maximum(full({}, NAN, b.options()), 1).item()));
  CHECK(std::isnan(minimum(1, full({}, NAN, b.options())).item()));
}

DEVICE_TEST_CASE("mixed dtypes promote, and integers stay exact") {
  const Tensor ids = tensor({7, -100}, device), half = ones({2}, {DType::bf16, device});
  CHECK(text(ids + 1) == "int32[2]");
  CHECK(text(ids * half) == "bf16[2]");
  CHECK(text(half * 0.1) == "bf16[2]");
  CHECK(text(half + ones({}, {.device = device})) == "fp32[2]");
  CHECK((ids * 0.5).to_vector() == Values{3.5, -50});
  CHECK((ids / 2).to_vector() == Values{3.5, -50});
  CHECK(((ids != -100) + (ids > 0)).to_vector() == Values{2, 0});
  CHECK((ids + (Index{1} << 40)).to_vector<Index>()[0] == (Index{1} << 40) + 7);
  CHECK_ERROR(ids + ((Index{1} << 53) + 1), "add", "number must be whole and at most");
  CHECK((tensor({(Index{1} << 60) + 1}, device) - 1).item<Index>() == Index{1} << 60);
}

DEVICE_TEST_CASE("gradients at ties and at zero are the usual ones") {
  const Tensor a = tensor({0.0F, 2.0F}, device).set_wants_grad(), b = tensor({0.0F, 3.0F}, device).set_wants_grad();
  {
    Tape tape;
    const Gradients gradients = tape.backward(sum(maximum(a, b)));
    CHECK(gradients[a].to_vector() == Values{0.5, 0});
    CHECK(gradients[b].to_vector() == Values{0.5, 1});
  }
  Tape tape;
  const Gradients gradients = tape.backward(sum(pow(a, b)));
  CHECK(testing::relative_error(gradients[a], tensor({0, 12})) < 1e-6);
  CHECK(testing::relative_error(gradients[b], tensor({0.0, 8 * std::log(2.0)})) < 1e-6);
}

GPU_TEST_CASE("a gradient follows its tensor back across devices and dtypes") {
  const Tensor x = tensor({1.0, 2.0}).set_wants_grad();
  Tape tape;
  const Tensor gradient = tape.backward(sum(square(to(x, {DType::bf16, Device::cuda}))))[x];
  CHECK(testing::identical(gradient, tensor({2.0, 4.0})));
}

LARGE_TEST_CASE("elementwise ops and copies reach past 2^31 elements") {
  const TensorOptions options{DType::bf16, Device::cuda};
  const Tensor x = zeros({262144, 8960}, options), row = normal({8960}, options);
  assign(x.narrowed(0, 262143, 1), row);
  x.set_wants_grad();
  Tape tape;
  const Tensor last = slice(square(x + row), 0, -1, 262144);
  CHECK(testing::identical(reshape(last, {8960}), square(row * 2)));
  CHECK(testing::relative_error(tape.backward(sum(last))[x].narrowed(0, 262143, 1).reshaped({8960}), row * 4) == 0);
}

DEVICE_TEST_CASE("clamp keeps NaN, and passes the gradient on its bounds") {
  const Tensor x = tensor({-2.0F, -1.0F, 0.0F, 1.0F, 2.0F}, device).set_wants_grad();
  CHECK(clamp(x, 0).to_vector<int>() == std::vector{0, 0, 0, 1, 2});
  CHECK(clamp(x, {}, 0).to_vector<int>() == std::vector{-2, -1, 0, 0, 0});
  CHECK(testing::identical(clamp(tensor({-5, 2, 9}, device), 0, 3), tensor({0, 2, 3})));
  CHECK(std::isnan(clamp(tensor({NAN}, device), 0, 1).item()));
  CHECK_ERROR(clamp(x, NAN), "clamp", "in order");
  Tape tape;
  CHECK(tape.backward(sum(clamp(x, -1, 1)))[x].to_vector<int>() == std::vector{0, 1, 1, 1, 0});
}

DEVICE_TEST_CASE("floor, ceil, round and sign give constants, and keep an integer's dtype") {
  const Tensor x = tensor({-2.5F, -0.5F, 0.0F, 0.5F, 1.5F, 2.75F}, device).set_wants_grad();
  CHECK(floor(x).to_vector() == Values{-3, -1, 0, 0, 1, 2});
  CHECK(ceil(x).to_vector() == Values{-2, 0, 0, 1, 2, 3});
  CHECK(round(x).to_vector() == Values{-2, 0, 0, 0, 2, 3});
  CHECK(sign(x).to_vector() == Values{-1, -1, 0, 1, 1, 1});
  CHECK(sign(tensor({NAN}, device)).item() == 0);
  const Tensor ids = tensor({(Index{1} << 60) + 1, Index{0}, Index{-3}}, device);
  for (const Tensor& same : {floor(ids), ceil(ids), round(ids)}) CHECK(testing::identical(same, ids));
  CHECK(testing::identical(sign(ids), tensor<Index>({1, 0, -1})));
  Tape tape;
  CHECK(tape.backward(sum(x - floor(x) + ceil(x) * round(x) * sign(x)))[x].to_vector() == Values(6, 1));
}

DEVICE_TEST_CASE("a remainder has the sign of the divisor") {
  const Tensor a = tensor({7, -7, 7, -7, 7, INT32_MIN}, device), b = tensor({3, 3, -3, -3, 0, -1}, device);
  CHECK(testing::identical(remainder(a, b), tensor({1, 2, -2, -1, 0, 0})));
  CHECK(remainder(tensor({5.5F, -5.5F}, device), 2).to_vector() == Values{1.5, 0.5});
  CHECK(std::isnan(remainder(tensor({1.0F}, device), 0).item()));
  CHECK_ERROR(remainder(a, 0), "remainder", "must not be 0");
}

DEVICE_TEST_CASE("logical functions take any dtype, and broadcast") {
  const Tensor a = reshape(tensor({0.0F, 0.25F}, device), {2, 1}), b = tensor({false, true}, device);
  CHECK(text(logical_and(a, b)) == "bool[2, 2]");
  CHECK(logical_and(a, b).to_vector() == Values{0, 0, 0, 1});
  CHECK(logical_or(a, b).to_vector() == Values{0, 1, 1, 1});
  CHECK(logical_xor(a, b).to_vector() == Values{0, 1, 1, 0});
  CHECK(logical_not(a).to_vector() == Values{1, 0});
  CHECK(logical_not(b).to_vector() == Values{1, 0});
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    const Tensor x = to(tensor({3e38F, NAN, INFINITY, -INFINITY}, device), dtype);
    CHECK(isnan(x).to_vector() == Values{0, 1, 0, 0});
    CHECK(isfinite(x).to_vector() == Values{1, 0, 0, 0});
  }
  CHECK(isnan(b).to_vector() == Values{0, 0});
  CHECK(isfinite(b).to_vector() == Values{1, 1});
}

DEVICE_TEST_CASE("a cast to integers truncates and saturates in every lane") {
  const std::vector<float> edges{-0.9F,   1.9F,   -7.5F,    0x1.fffffep30F, 0x1p31F, -0x1p31F, -3e9F,
                                 0x1p63F, -1e19F, INFINITY, -INFINITY,      NAN,     -NAN};
  const Tensor x = clone(broadcast_to(tensor(edges, {13}, device), {9, 13}));
  const auto every_row = [&](const std::vector<Index>& row) {
    return broadcast_to(tensor(row, {13}), {9, 13}).to_vector<Index>();
  };
  constexpr Index high = INT32_MAX, low = INT32_MIN, highest = INT64_MAX, lowest = INT64_MIN;
  CHECK(to(x, DType::int32).to_vector<Index>() ==
        every_row({0, 1, -7, high - 127, high, low, low, high, low, high, low, 0, 0}));
  CHECK(to(x, DType::int64).to_vector<Index>() ==
        every_row({0, 1, -7, high - 127, high + 1, low, -3000000000, highest, lowest, highest, lowest, 0, 0}));
}

DEVICE_TEST_CASE("where chooses whole elements of every size, and nothing of the other") {
  const TensorOptions options{.device = device};
  const Tensor condition = normal({131}, options) > 0, a = round(uniform({131}, options, 0, 200));
  const std::vector<double> holds = condition.to_vector();
  for (const DType dtype : {DType::fp32, DType::bf16, DType::int64, DType::uint8}) {
    const Tensor other = full({131}, is_float(dtype) ? NAN : 255, a.options(dtype));
    const std::vector<double> got = where(condition, to(a, dtype), other).to_vector(), chosen = a.to_vector();
    for (std::size_t i = 0; i < got.size(); ++i) {
      CHECK((holds[i] != 0 ? got[i] == chosen[i] : is_float(dtype) ? std::isnan(got[i]) : got[i] == 255));
    }
  }
}
