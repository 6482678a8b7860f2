#include <pullback/autograd/tape.h>
#include <pullback/ops/gather.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/one_hot.h>
#include <pullback/ops/reduce.h>

#include "testing.h"

using namespace pb;
using Values = std::vector<double>;

DEVICE_TEST_CASE("gather and embedding give known values") {
  const Tensor table = tensor(std::array{10, 11, 12, 20, 21, 22}, {2, 3}, device);
  for (const DType dtype : {DType::bf16, DType::int64, DType::uint8}) {
    const Tensor x = table.copy(table.options(dtype));
    CHECK(gather(x, 1, tensor(std::array{2, 0, 1, 1}, {2, 2}, device)).to_vector() == Values{12, 10, 21, 21});
    CHECK(gather(x, 0, tensor(std::array{1, 0, 1}, {1, 3}, device)).to_vector() == Values{20, 11, 22});
  }
  const Tensor rows = embedding(table.copy(table.options(DType::fp32)), tensor<Index>({1, 0}, device));
  CHECK(rows.to_vector() == Values{20, 21, 22, 10, 11, 12});
}

// A bf16 sum of ones stops at 256, and no bf16 holds these counts.
DEVICE_TEST_CASE("the gradients of a repeated index add up in fp32") {
  std::vector<int> values(5003, 2);
  for (std::size_t i = 0; i < values.size(); i += 5) values[i] = 0;
  const Tensor ids = tensor(values, {5003}, device);
  const auto gradient = [&](const Shape& shape, const auto& read) {
    const Tensor table = ones(shape, {DType::bf16, device}).set_wants_grad();
    Tape tape;
    return tape.backward(sum(read(table)))[table].to_vector();
  };
  CHECK(gradient({3}, [&](const Tensor& x) { return gather(x, 0, ids); }) == Values{1001, 0, 4002});
  CHECK(gradient({3, 4}, [&](const Tensor& weight) { return embedding(weight, ids); }) ==
        Values{1001, 1001, 1001, 1001, 0, 0, 0, 0, 4002, 4002, 4002, 4002});
}

DEVICE_TEST_CASE("a tied weight gets the sum of its two gradients in fp32") {
  const Tensor weight = ones({1, 8}, {DType::bf16, device}).set_wants_grad();
  const Tensor x = full({1, 8}, 0x1p-10, weight.options()), ids = zeros({257}, {DType::int32, device});
  Tape tape;
  const Tensor rows = embedding(weight, ids), logit = linear(x, weight);
  const Gradients gradients =
      tape.backward({{rows, ones(rows.shape(), rows.options())}, {logit, ones(logit.shape(), logit.options())}});
  CHECK(gradients.size() == 1);
  CHECK(gradients[weight].to_vector() == Values(8, 257 + 0x1p-10));
}

DEVICE_TEST_CASE("an id out of range is an error that leaves the device usable") {
  const Tensor weight = ones({4, 8}, {DType::fp32, device}).set_wants_grad();
  const auto step = [&](Index id) {
    Tape tape;
    return sum(tape.backward(sum(embedding(weight, tensor<Index>({1, id}, device))))[weight]).item();
  };
  CHECK_ERROR(step(4), "embedding", "ids holds 4", "[0, 4)");
  CHECK_ERROR(step(INT32_MIN), "embedding", "ids holds -2147483648");
  CHECK_ERROR(step(Index{1} << 32), "embedding", "ids holds");  // its low half alone would be legal
  CHECK(step(3) == 16);
}

DEVICE_TEST_CASE("one_hot marks each id, in the dtype asked for") {
  const Tensor ids = tensor<Index>({2, 0}, device);
  for (const DType dtype : {DType::fp32, DType::bf16, DType::int64, DType::boolean}) {
    CHECK(testing::identical(one_hot(ids, 3, dtype), tensor(std::vector{0, 0, 1, 1, 0, 0}, {2, 3}).copy({dtype})));
  }
  CHECK_ERROR(one_hot(tensor<Index>({Index{1} << 32}, device), 3).to_vector(), "one_hot", "outside [0, 3)");
}
