#include <pullback/nn/init.h>
#include <pullback/pullback.h>

#include "testing.h"

using namespace pb;
using namespace pb::testing;

namespace {

double root_mean_square(const Tensor& x) { return std::sqrt(mean(square(x)).item()); }
auto about(double value) { return doctest::Approx(value).epsilon(0.015).scale(0); }

}  // namespace

DEVICE_TEST_CASE("Xavier's and Kaiming's initialisers scale by the fans") {
  seed(1);
  const Tensor w = empty({128, 32, 3, 3}, {DType::fp32, device});  // the fans are 288 and 1152
  const auto check = [&](double deviation, bool is_uniform) {
    CHECK(root_mean_square(w) == about(deviation));
    const double peak = max(abs(w)).item() / deviation;
    CHECK((is_uniform ? peak == about(std::sqrt(3)) : peak > 3));
  };
  xavier_uniform_(w, 2);
  check(2 / std::sqrt(720), true);
  xavier_normal_(w);
  check(1 / std::sqrt(720), false);
  kaiming_uniform_(w);
  check(1 / 12.0, true);
  kaiming_normal_(w, {.fan = Fan::out});
  check(1 / 24.0, false);
}

DEVICE_TEST_CASE("trunc_normal_ has the moments of the truncated distribution, in the tails too") {
  seed(2);
  const Tensor x = empty({40000}, {DType::fp32, device});
  trunc_normal_(x);
  CHECK(root_mean_square(x) == about(0.87963));
  CHECK(max(abs(x)).item() <= 2);
  trunc_normal_(x, {.deviation = 0.02});
  CHECK(root_mean_square(x) == about(0.02));
  CHECK(max(abs(x)).item() < 0.11);
  trunc_normal_(x, {.mean = 1, .low = 11, .high = HUGE_VAL});
  CHECK(min(x).item() >= 11);
  CHECK(mean(x - 11).item() == about(0.098093));
}

DEVICE_TEST_CASE("orthogonal_ gives orthogonal rows or columns") {
  seed(3);
  for (const Shape& shape : {Shape{37, 37}, Shape{5, 3, 4}, Shape{11, 2, 3}, Shape{1, 1}}) {
    const Tensor w = empty(shape, {DType::fp32, device});
    orthogonal_(w, 2);
    Tensor rows = reshape(w, {shape[0], -1});
    if (rows.size(0) > rows.size(1)) rows = transpose(rows);
    const Index count = rows.size(0);
    const Tensor expected = zeros({count, count});
    fill(expected.view({count}, {count + 1}), 4);
    CHECK_LT(relative_error(matmul(rows, transpose(rows)), expected), 1e-6);
  }
}

TEST_CASE("an initialiser depends only on the seed, takes an empty tensor, and refuses what it cannot fill") {
  const Tensor a = empty({3, 4}), b = empty({3, 4}, {DType::fp64}).set_wants_grad();
  for (const Tensor& w : {a, b}) seed(4), kaiming_normal_(w);
  CHECK(a.to_vector() == b.to_vector());
  CHECK_NOTHROW(orthogonal_(empty({0, 3})));
  CHECK_ERROR(xavier_uniform_(empty({3})), "xavier_uniform_", "fp32[3]", text("init_test.cpp:", __LINE__));
  CHECK_ERROR(kaiming_normal_(empty({3, 3}, {DType::int64})), "float tensor");
  CHECK_ERROR(xavier_normal_(a, -1), "gain");
  CHECK_ERROR(trunc_normal_(a, {.low = 1, .high = 1}), "low below high");
  CHECK_ERROR(trunc_normal_(a, {.mean = 100}), "give no values");
}
