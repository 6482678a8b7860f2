#include <pullback/pullback.h>

#include <cmath>

#include "testing.h"

using namespace pb;
using Values = std::vector<double>;
using Integers = std::vector<Index>;

namespace {

/// 0, 1, 2 and so on.
Tensor counting(const Shape& shape, TensorOptions options) {
  Values values(shape.numel());
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<double>(i);
  return tensor(values, shape).copy(options);
}

}  // namespace

DEVICE_TEST_CASE("reductions give known values over any set of axes") {
  const Tensor x = counting({2, 3, 2}, {DType::fp32, device});
  CHECK(sum(x).item() == 66);
  CHECK(sum(x).rank() == 0);
  CHECK(sum(x, 0).to_vector() == Values{6, 8, 10, 12, 14, 16});
  CHECK(sum(x, -2).to_vector() == Values{6, 9, 24, 27});
  CHECK(sum(x, {2, 0}).to_vector() == Values{14, 22, 30});
  CHECK(sum(x, {2, 0}, true).shape() == Shape{1, 3, 1});
  CHECK(mean(x, {1, 2}).to_vector() == Values{2.5, 8.5});
  CHECK(max(x, {0, 2}).to_vector() == Values{7, 9, 11});
  CHECK(sum_to(x, {3, 1}).to_vector() == Values{14, 22, 30});
  CHECK(sum_to(x, x.shape()).is(x));
}

DEVICE_TEST_CASE("an empty sum is 0 and an empty mean is an error") {
  const Tensor x = empty({2, 0}, {DType::fp32, device});
  CHECK(sum(x, 1).to_vector() == Values{0, 0});
  CHECK_ERROR(mean(x), "mean", "no elements");
}

DEVICE_TEST_CASE("integers and booleans reduce exactly") {
  const Index big = (Index{1} << 53) + 1;
  CHECK(sum(tensor({big, Index{2}}, device)).item<Index>() == big + 2);
  CHECK(max(tensor({big - 1, big}, device)).item<Index>() == big);
  CHECK(sum(tensor({INT32_MAX, INT32_MAX}, device)).item<Index>() == 2 * Index{INT32_MAX});
  CHECK(max(tensor({-5, -2, -9}, device)).item<int>() == -2);
  const Tensor flags = tensor({true, false, true, true}, device);
  CHECK(sum(flags).dtype() == DType::int64);
  CHECK(sum(flags).item() == 3);
  CHECK(mean(flags).item() == 0.75);
  CHECK(max(flags).dtype() == DType::boolean);
  CHECK(max(flags).item() == 1);
  CHECK(cumsum(flags, 0).to_vector<Index>() == Integers{1, 1, 2, 3});
}

DEVICE_TEST_CASE("a sum of a million bf16 values keeps fp32 accuracy") {
  const double term = BFloat16(0.1F);
  const Tensor x = full({1000000, 2}, term, {DType::bf16, device});
  CHECK(sum_to(x, {}, DType::fp32).item() == doctest::Approx(2e6 * term).epsilon(2e-6));
  for (const double total : sum_to(x, {2}, DType::fp32).to_vector())
    CHECK(total == doctest::Approx(1e6 * term).epsilon(2e-6));
  CHECK(sum(x).item() == BFloat16(static_cast<float>(2e6 * term)));
  CHECK(mean(x).item() == term);
  CHECK(cumsum(x, 0).to_vector().back() == BFloat16(static_cast<float>(1e6 * term)));
}

DEVICE_TEST_CASE("max takes the first NaN, or else the first of a tie") {
  for (const Index length : {5, 40000}) {
    Values values(3 * length, -HUGE_VAL);
    values[1] = values[length - 1] = 7;
    values[length] = HUGE_VAL;
    values[length + 2] = values[2 * length - 1] = NAN;
    const Tensor x = tensor(values, {3, length}).copy({DType::fp32, device});
    for (const auto& op : {call(ops::Max{.x = x, .axes = {1}}), call(ops::Max{.x = x.transposed(), .axes = {0}})}) {
      const Values greatest = op.y.to_vector();
      CHECK(op.index.to_vector<Index>() == Integers{1, 2, 0});
      CHECK((greatest[0] == 7 && std::isnan(greatest[1]) && greatest[2] == -HUGE_VAL));
    }
  }
}

DEVICE_TEST_CASE("max keeps a choice that it is given") {
  const Tensor x = tensor({1.0F, 5.0F, 3.0F}, device).set_wants_grad();
  const auto choosing = [&](double index) {
    return call(ops::Max{.x = x, .index = full({}, index, {DType::int64, device})}).y;
  };
  CHECK_ERROR(choosing(3).item(), "max", "index holds 3");
  Tape tape;
  const Tensor y = choosing(2);
  CHECK(y.item() == 3);
  CHECK(tape.backward(y)[x].to_vector() == Values{0, 0, 1});
}

DEVICE_TEST_CASE("cumsum gives known values") {
  const Tensor x = counting({2, 3}, {DType::fp32, device});
  CHECK(cumsum(x, 1).to_vector() == Values{0, 1, 3, 3, 7, 12});
  CHECK(cumsum(x, 0).to_vector() == Values{0, 1, 2, 3, 5, 7});
  CHECK(call(ops::Cumsum{.x = x, .reverse = true}).y.to_vector() == Values{3, 3, 2, 12, 9, 5});
}

DEVICE_TEST_CASE("min, argmin and argmax take the first of a tie, and NaN before all") {
  using Values = std::vector<double>;
  const Tensor x = tensor(std::vector{3.0F, 1.0F, 1.0F, 7.0F, 7.0F, 2.0F}, {2, 3}, device).set_wants_grad();
  CHECK(min(x, 1).to_vector() == Values{1, 2});
  CHECK(argmin(x, 1).to_vector() == Values{1, 2});
  CHECK(argmax(x, 1).to_vector() == Values{0, 0});
  CHECK(argmax(x).item() == 3);
  CHECK(argmin(x, 0, true).shape() == Shape{1, 3});
  Tape tape;
  CHECK(tape.backward(min(x))[x].to_vector() == Values{0, 1, 0, 0, 0, 0});

  const Tensor spoilt = tensor({-INFINITY, NAN, NAN}, device);
  CHECK(std::isnan(min(spoilt).item()));
  CHECK(argmin(spoilt).item() == 1);
  CHECK(min(tensor<Index>({5, INT64_MIN, INT64_MAX}, device)).item<Index>() == INT64_MIN);
  CHECK(argmin(tensor({true, false, false}, device)).item() == 1);
}

DEVICE_TEST_CASE("sum_to is exact on whole numbers, over any axes of any layout") {
  // Rows and columns of every width that the CPU treats differently, in one piece and in several.
  for (const Shape& shape : {Shape{523, 2, 3}, Shape{67, 5, 9}, Shape{3, 1, 2091}, Shape{9, 37, 4}}) {
    const Tensor dense = round(8 * normal(shape, {.device = device}));
    const std::vector<double> terms = dense.to_vector();
    for (int reduced = 0; reduced < 8; ++reduced) {
      Shape target = shape;
      for (int axis = 0; axis < 3; ++axis) target[axis] = (reduced >> axis & 1) != 0 ? 1 : shape[axis];
      std::vector<double> expected(static_cast<std::size_t>(target.numel()));
      for (Index i = 0; i < shape.numel(); ++i) {
        const Index plane = i / shape[2] / shape[1] % target[0], row = i / shape[2] % target[1];
        expected[(plane * target[1] + row) * target[2] + i % target[2]] += terms[i];
      }
      const Tensor rotated = permute(clone(permute(dense, {1, 2, 0})), {2, 0, 1});
      const Tensor with_gaps = slice(pad(dense, 2, 0, 1), 2, 0, shape[2]);
      for (const Tensor& x : {dense, rotated, with_gaps, to(rotated, DType::int64)}) {
        CAPTURE(text(x, " with strides ", x.strides(), " to ", target));
        CHECK(sum_to(x, target).to_vector() == expected);
      }
    }
  }
}
