#include <pullback/autograd/tape.h>
#include <pullback/core/generator.h>
#include <pullback/ops/add_rms_norm.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/norm.h>
#include <pullback/ops/random.h>

#include "testing.h"

using namespace pb;

DEVICE_TEST_CASE("add_rms_norm has the bits of add and rms_norm, whether or not the sum is used") {
  seed(1);
  const Index many = device == Device::cuda ? 2500 : 9;  // more than a grid takes at once
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    for (const Shape& shape : {Shape{5, 7}, Shape{many, 768}, Shape{many, 1536}, Shape{3, 4099}, Shape{3, 20008}}) {
      const auto draw = [&](const Shape& sizes) { return normal(sizes, {dtype, device}); };
      const Tensor x = draw(shape).set_wants_grad(), residual = draw(shape).set_wants_grad();
      const Tensor weight = draw({shape[1]}).set_wants_grad(), dy = draw(shape), dsum = draw(shape);
      for (const bool uses_sum : {true, false}) {
        INFO(text(x, uses_sum ? " with" : " without", " the sum's cotangent"));
        const auto results = [&](bool fused) {
          Tape tape;
          AddRmsNormResult out =
              fused ? add_rms_norm(x, residual, weight) : AddRmsNormResult{.y = {}, .sum = x + residual};
          if (!fused) out.y = rms_norm(out.sum, weight);
          std::vector<Seed> seeds{{out.y, dy}};
          if (uses_sum) seeds.push_back({out.sum, dsum});
          const Gradients gradients = tape.backward(std::move(seeds));
          return std::vector{out.y, out.sum, gradients[x], gradients[residual], gradients[weight]};
        };
        const std::vector<Tensor> whole = results(true), parts = results(false);
        for (std::size_t i = 0; i < whole.size(); ++i) CHECK_MESSAGE(testing::identical(whole[i], parts[i]), i);
      }
    }
  }
}

DEVICE_TEST_CASE("add_rms_norm with a norm of the residual has the bits of the separate ops") {
  seed(1);
  const Index many = device == Device::cuda ? 2500 : 9;
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    for (const Shape& shape : {Shape{5, 7}, Shape{many, 1152}, Shape{3, 4099}, Shape{3, 20008}}) {
      const auto draw = [&](const Shape& sizes) { return normal(sizes, {dtype, device}); };
      const auto leaf = [&](const Shape& sizes) { return draw(sizes).set_wants_grad(); };
      const Tensor x = leaf(shape), residual = leaf(shape), weight = leaf({shape[1]}), inner = leaf({shape[1]});
      const Tensor dy = draw(shape), dsum = draw(shape);
      for (const bool scaled : {true, false}) {
        INFO(text(x, scaled ? " scaled" : " zero-centered, with no cotangent of the sum"));
        const AddRmsNormOptions options{{.zero_centered = !scaled}, inner, scaled ? draw({1}) : Tensor()};
        const auto by_parts = [&] {
          Tensor sum = x + rms_norm(residual, inner, options.norms);
          if (scaled) sum = sum * options.scale;
          return AddRmsNormResult{rms_norm(sum, weight, options.norms), sum};
        };
        const auto results = [&](bool fused) {
          Tape tape;
          const AddRmsNormResult out = fused ? add_rms_norm(x, residual, weight, options) : by_parts();
          std::vector<Seed> seeds{{out.y, dy}};
          if (scaled) seeds.push_back({out.sum, dsum});
          const Gradients gradients = tape.backward(std::move(seeds));
          return std::vector{out.y, out.sum, gradients[x], gradients[residual], gradients[weight], gradients[inner]};
        };
        const std::vector<Tensor> whole = results(true), parts = results(false);
        for (std::size_t i = 0; i < whole.size(); ++i)
          CHECK_MESSAGE(testing::identical(whole[i].copy(x.options()), parts[i].copy(x.options())), i);
      }
    }
  }
}

DEVICE_TEST_CASE("branch_rms_norm passes x on without a copy") {
  const Tensor x = normal({4, 256}, {DType::bf16, device});
  CHECK(branch_rms_norm(x, ones({256}, x.options())).sum.address() == x.address());
}

DEVICE_TEST_CASE("add_rms_norm keeps only the sum") {
  const Tensor x = normal({64, 256}, {DType::fp32, device}).set_wants_grad(), weight = ones({256}, x.options());
  const Index before = memory_stats(device).live;
  const Tape tape;
  add_rms_norm(clone(x), clone(x), weight);
  CHECK(memory_stats(device).live - before == 4 * x.numel());
}
