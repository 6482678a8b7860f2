#include <pullback/pullback.h>

#include <cmath>

#include "testing.h"

using namespace pb;
using testing::identical;
using testing::relative_error;
using Values = std::vector<double>;

DEVICE_TEST_CASE("var and stddev keep their digits far from zero, and are 0 for equal elements") {
  const Tensor x = tensor(std::array<float, 8>{1e4, 1e4 + 2, 1e4 + 4, 1e4 + 6, 7, 7, 7, 7}, {2, 4}, device);
  CHECK(relative_error(var(x, 1), tensor({20.0 / 3, 0.0})) < 1e-4);
  CHECK(var(full({1031}, 0.1, x.options())).item() < 1e-14);
  x.set_wants_grad();
  Tape tape;
  const Tensor deviation = stddev(x, 1, false, 0);
  CHECK(relative_error(deviation, tensor({std::sqrt(5), 0.0})) < 1e-4);
  const Tensor slopes = tensor(std::array<double, 8>{-3, -1, 1, 3}, {2, 4}) / (4 * std::sqrt(5));
  CHECK(relative_error(tape.backward(sum(deviation))[x], slopes) < 1e-4);
}

DEVICE_TEST_CASE("logsumexp does not overflow, and passes on infinities and NaN") {
  const Tensor x =
      tensor(std::array<float, 10>{1e3, 1e3, -INFINITY, -INFINITY, INFINITY, INFINITY, NAN, 0, 0, NAN}, {5, 2}, device);
  const Values y = logsumexp(x, 1).to_vector();
  CHECK(y[0] == doctest::Approx(1e3 + std::log(2)).epsilon(1e-7));
  CHECK(y[1] == -HUGE_VAL);
  CHECK(y[2] == HUGE_VAL);
  CHECK(std::isnan(y[3]));
  CHECK(std::isnan(y[4]));
}

DEVICE_TEST_CASE("the gradient of prod is the product of the other elements, zeros or not") {
  const Tensor x = tensor(std::array<float, 9>{2, 3, 4, 2, 0, 4, 0, 3, 0}, {3, 3}, device).set_wants_grad();
  Tape tape;
  const Tensor y = prod(x, 1);
  CHECK(y.to_vector() == Values{24, 0, 0});
  CHECK(tape.backward(sum(y))[x].to_vector() == Values{12, 8, 6, 0, 8, 0, 0, 0, 0});
  CHECK(prod(tensor({1 << 30, -3, 1 << 30}, device)).item<Index>() == -3 * (Index{1} << 60));

  // The product underflows, but two of its slopes do not.
  const Tensor small = tensor({0x1p-100F, 0x1p-100F, 2.0F}, device).set_wants_grad();
  Tape second;
  CHECK(second.backward(prod(small))[small].to_vector() == Values{0x1p-99, 0x1p-99, 0});

  // The other factors alone would overflow.
  const Tensor large =
      tensor(std::array{0.0F, 0x1p70F, 0x1p70F, 0x1p-100F, 0x1p70F, 0x1p70F}, {2, 3}, device).set_wants_grad();
  Tape third;
  const Tensor products = prod(large, 1);
  CHECK(products.to_vector() == Values{0, 0x1p40});
  CHECK(third.backward(sum(products))[large].to_vector() == Values{HUGE_VAL, 0, 0, HUGE_VAL, 0x1p-30, 0x1p-30});
}

DEVICE_TEST_CASE("any and all count NaN as true, and hold for no elements as in logic") {
  const Tensor x = tensor(std::array<float, 6>{0, 0, 0, NAN, 0.5, -1}, {3, 2}, device);
  CHECK(identical(any(x, 1), tensor({false, true, true})));
  CHECK(identical(all(x, 1), tensor({false, false, true})));
  CHECK(all(x == x, 0).to_vector() == Values{1, 0});
  CHECK(any(zeros({0}, x.options())).item() == 0);
  CHECK(all(zeros({0}, x.options())).item() == 1);
}
