#include <pullback/check/gradcheck.h>
#include <pullback/pullback.h>

#include "testing.h"

using namespace pb;
using testing::identical;
using Values = std::vector<double>;

DEVICE_TEST_CASE("arange counts as Python's range does") {
  CHECK(identical(arange(3, device), tensor<Index>({0, 1, 2})));
  CHECK(arange(-2, 5, 3, device).to_vector() == Values{-2, 1, 4});
  CHECK(arange(4, 0, -2, device).to_vector() == Values{4, 2});
  CHECK(arange(3, 1, 1, device).shape() == Shape{0});
  CHECK(arange(1, 3, -5, device).shape() == Shape{0});
  CHECK_ERROR(arange(0, 3, 0, device), "arange", "step");
  CHECK_ERROR(arange(INT64_MIN, 3, 1, device), "arange", "2^52");
}

DEVICE_TEST_CASE("the functions that move elements give known values, and keep the dtype") {
  for (const DType dtype : {DType::bf16, DType::int64, DType::uint8}) {
    const Tensor x = to(reshape(arange(1, 7, 1, device), {2, 3}), dtype), patch = full({2, 1}, 9, x.options());
    const auto is = [&](const Tensor& got, const Shape& shape, const Values& values) {
      return identical(got, tensor(values, shape).copy({dtype}));
    };
    CHECK(is(stack({x, flip(x, 0)}, -1), {2, 3, 2}, {1, 4, 2, 5, 3, 6, 4, 1, 5, 2, 6, 3}));
    CHECK(is(flip(x, -1), {2, 3}, {3, 2, 1, 6, 5, 4}));
    CHECK(is(roll(x, 4, 1), {2, 3}, {3, 1, 2, 6, 4, 5}));
    CHECK(is(roll(x, -1, 1), {2, 3}, {2, 3, 1, 5, 6, 4}));
    CHECK(is(slice_update(x, 1, -2, patch), {2, 3}, {1, 9, 3, 4, 9, 6}));
    CHECK(is(repeat(x, {1, 2}), {2, 6}, {1, 2, 3, 1, 2, 3, 4, 5, 6, 4, 5, 6}));
    CHECK(is(repeat(slice(x, 1, 0, 1), {2, 1, 2}), {2, 2, 2}, {1, 1, 4, 4, 1, 1, 4, 4}));
    CHECK(is(repeat(x, {0, 2}), {0, 6}, {}));
    CHECK(is(tril(x), {2, 3}, {1, 0, 0, 4, 5, 0}));
    CHECK(is(triu(x, 1), {2, 3}, {0, 2, 3, 0, 0, 6}));
    CHECK(is(tril(x, INT64_MIN), {2, 3}, Values(6, 0)));
    CHECK(identical(tril(x, INT64_MAX), x));
  }
  CHECK(identical(tril(ones({2, 2}, {DType::boolean, device})), tensor(std::array{true, false, true, true}, {2, 2})));
}

TEST_CASE("the functions that move elements are differentiable") {
  const auto moved = [](const Tensor& x, const Tensor& row) {
    return std::vector{stack({x, x}, 1), slice_update(x, 0, 1, row), flip(x, 1),
                       roll(x, 2, 0),    repeat(x, {2, 1, 3}),       tril(x, -1),
                       triu(x)};
  };
  CHECK(gradcheck(moved, {normal({3, 4}, {DType::fp64}), normal({1, 4}, {DType::fp64})}).passed());
}

TEST_CASE("the functions that move elements name themselves and the caller in errors") {
  const Tensor x = ones({2, 3});
  CHECK_ERROR(stack({}), "stack", "empty", "arrange_test.cpp");
  CHECK_ERROR(stack({x, ones({3, 2})}), "stack", "one shape");
  CHECK_ERROR(slice_update(x, 1, 2, ones({2, 2})), "slice_update", "do not fit");
  CHECK_ERROR(slice_update(x, 1, 0, ones({1, 2})), "slice_update", "must match");
  CHECK_ERROR(flip(x, 2), "flip", "out of range");
  CHECK_ERROR(roll(x, 1, -3), "roll", "out of range");
  CHECK_ERROR(repeat(x, {2}), "repeat", "each axis");
  CHECK_ERROR(repeat(x, {2, -1}), "repeat", "at least 0");
  CHECK_ERROR(triu(ones({3})), "triu", "two axes");
}
