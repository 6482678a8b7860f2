#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include "snake.h"

#include <doctest/doctest.h>
#include <pullback/check/gradcheck.h>
#include <pullback/ops/random.h>

using pb::Tensor;

TEST_CASE("a function made with snake has the right gradients") {
  const auto twice = [](const Tensor& x, const Tensor& alpha) { return snake(snake(x, alpha), alpha); };
  const pb::TensorOptions fp64{pb::DType::fp64};
  const pb::Report report = pb::gradcheck(twice, {pb::normal({3, 5}, fp64), pb::uniform({5}, fp64, 0.5, 2)});
  CHECK_MESSAGE(report.passed(), report.failures());
}

TEST_CASE("snake agrees with its unfused form") {
  const auto fused = [](const Tensor& x, const Tensor& alpha) { return snake(x, alpha); };
  const auto unfused = [](const Tensor& x, const Tensor& alpha) { return x + square(sin(alpha * x)) / alpha; };
  const pb::TensorOptions options{.device = PB_CUDA_KERNELS ? pb::default_device() : pb::Device::cpu};
  const Tensor x = pb::normal({256, 1024}, options), alpha = pb::uniform({1024}, options, 0.5, 2);
  const pb::Report report = pb::compare(fused, unfused, {x, alpha});
  CHECK_MESSAGE(report.passed(), report.failures());
}
