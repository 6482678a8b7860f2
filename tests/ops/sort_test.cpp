#include <pullback/pullback.h>

#include <cmath>

#include "testing.h"

using namespace pb;
using testing::identical;
using Values = std::vector<double>;

DEVICE_TEST_CASE("sort is stable in both directions, and NaN of either sign is the greatest") {
  const Tensor line = tensor({2.0F, -NAN, 0.0F, INFINITY, -0.0F, NAN, -1.0F, 2.0F}, device);
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    const Tensor x = to(line, dtype);
    CHECK(sort(x).indices.to_vector() == Values{6, 2, 4, 0, 7, 3, 1, 5});
    CHECK(sort(x, 0, true).indices.to_vector() == Values{1, 5, 3, 0, 7, 2, 4, 6});
    CHECK(topk(x, 3, 0, false).values.to_vector() == Values{-1, 0, 0});
    // Long enough for the GPU's radix sort.
    const Tensor lines = pad(stack({x, flip(x, 0)}), 1, 0, 300, -5);
    CHECK(topk(lines, 8).indices.to_vector() == Values{1, 5, 3, 0, 7, 2, 4, 6, 2, 6, 4, 0, 7, 3, 5, 1});
  }
}

DEVICE_TEST_CASE("integers sort by all their bits") {
  for (const Index padding : {0, 300}) {
    const Tensor x = pad(tensor<Index>({INT64_MAX - 1, INT64_MIN, INT64_MAX, -1}, device), 0, 0, padding);
    CHECK(topk(x, 2).values.to_vector<Index>() == std::vector<Index>{INT64_MAX, INT64_MAX - 1});
    CHECK(topk(x, 2, 0, false).values.to_vector<Index>() == std::vector<Index>{INT64_MIN, -1});
  }
  CHECK(identical(sort(tensor({true, false, true}, device)).values, tensor({false, true, true})));
}

DEVICE_TEST_CASE("randperm gives each number once, in an order that the seed decides on both devices") {
  seed(5);
  const Tensor order = randperm(1000, device);
  CHECK(identical(sort(order).values, arange(1000)));
  CHECK_FALSE(identical(order, arange(1000)));
  CHECK_FALSE(identical(order, randperm(1000, device)));
  seed(5);
  CHECK(identical(order, randperm(1000)));
  CHECK_ERROR(randperm(-1, device), "randperm", "negative");
}

DEVICE_TEST_CASE("scatter keeps the last of a repeated index, and scatter_add sums them, in every dtype") {
  const Tensor index = tensor<Index>({2, 0, 2}, device);
  for (const DType dtype : {DType::fp32, DType::bf16, DType::int64, DType::int32, DType::uint8}) {
    const Tensor x = ones({4}, {dtype, device}), source = to(tensor({3, 4, 5}, device), dtype);
    CHECK(scatter(x, 0, index, source).to_vector() == Values{4, 1, 5, 1});
    CHECK(scatter(x, 0, index, 7).to_vector() == Values{7, 1, 7, 1});
    CHECK(scatter_add(x, 0, index, source).to_vector() == Values{5, 1, 9, 1});
    CHECK(index_select(source, 0, index).to_vector() == Values{5, 3, 5});
    CHECK(x.to_vector() == Values(4, 1));
  }
  // A bf16 sum of ones stops at 256.
  const TensorOptions bf16{DType::bf16, device};
  CHECK(scatter_add(ones({1}, bf16), 0, zeros({1023}, index.options()), ones({1023}, bf16)).item() == 1024);
}

GPU_TEST_CASE("top-k routing runs in a graph, on whatever the scores then hold") {
  for (const Index experts : {8, 300}) {
    const Tensor scores = normal({33, experts}, {DType::fp32, Device::cuda}).set_wants_grad();
    const auto route = [&] {
      Tape tape;
      const auto [values, indices] = topk(scores, 2);
      const Tensor chosen = reshape(indices, {-1});
      const Tensor load = scatter_add(zeros({experts}, chosen.options()), 0, chosen, ones({66}, chosen.options()));
      const Tensor gates = scatter(zeros(scores.shape(), scores.options()), 1, indices, softmax(values));
      const Tensor loss = sum(flip(tril(gates), 0) * load) + logsumexp(var(scores, 0));
      return tape.backward(loss)[scores];
    };
    const Tensor replayed = route();
    const Graph graph([&] { assign(replayed, route()); });
    assign(scores, normal(scores.shape(), scores.options()));
    graph.replay();
    CHECK(identical(replayed, route()));
  }
}
