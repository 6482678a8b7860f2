#include <pullback/pullback.h>

#include "testing.h"

using namespace pb;
using Values = std::vector<double>;

DEVICE_TEST_CASE("matmul and linear have their textbook values") {
  const Tensor a = reshape(tensor({1.0F, 2.0F, 3.0F, 4.0F}, device), {2, 2}), v = tensor({1.0F, 10.0F}, device);
  CHECK(matmul(a, a).to_vector() == Values{7, 10, 15, 22});
  CHECK(matmul(a, v).to_vector() == Values{21, 43});
  CHECK(matmul(v, a).to_vector() == Values{31, 42});
  CHECK(text(matmul(v, v)) == "fp32[]");
  CHECK(matmul(reshape(a, {2, 1, 2}), a).shape() == Shape{2, 1, 2});
  CHECK(linear(v, a, v).to_vector() == Values{22, 53});
  CHECK_ERROR(matmul(a, ones({3, 2}, a.options())), "matmul: b must have shape", "K = 2");
}

DEVICE_TEST_CASE("a product over no terms is zero, and leaves the bias") {
  const TensorOptions options{.device = device};
  CHECK(matmul(empty({2, 0}, options), empty({0, 2}, options)).to_vector() == Values(4, 0));
  CHECK(linear(empty({2, 0}, options), empty({1, 0}, options), full({1}, 3, options)).to_vector() == Values{3, 3});

  const Tensor weight = ones({1, 2}, options).set_wants_grad();
  Tape tape;
  CHECK(tape.backward(sum(linear(empty({0, 2}, options), weight)))[weight].to_vector() == Values{0, 0});
}

DEVICE_TEST_CASE("a product of transposed, offset and broadcast views equals the sum of its terms") {
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    const Tensor pool = normal({1 + 300 * 520}, {dtype, device});
    const Tensor a = pool.view({300, 72}, {1, 304}, 1), b = pool.view({72, 520}, {520, 1}),
                 c = pool.view({72, 520}, {0, 1}, 1);
    for (const Tensor& right : {b, c}) {
      const auto exact = [](const Tensor& x) { return to(x, {DType::fp64, Device::cpu}); };
      const Tensor expected = sum(unsqueeze(exact(a), -1) * exact(right), 1);
      CHECK(testing::relative_error(call(ops::Matmul{.a = a, .b = right, .widen = true}).y, expected) < 1e-5);
    }
  }
}

GPU_TEST_CASE("fp32 products are IEEE unless TF32 is allowed") {
  const Tensor a = normal({256, 256}, {.device = Device::cuda}), host = to(a, {DType::fp64, Device::cpu});
  const Tensor expected = matmul(host, host);
  CHECK(testing::relative_error(matmul(a, a), expected) < 1e-6);
  set_tf32_allowed(true);
  const double error = testing::relative_error(matmul(a, a), expected);
  set_tf32_allowed(false);
  CHECK((error > 1e-5 && error < 2e-3));
}
