#include <pullback/autograd/tape.h>
#include <pullback/core/generator.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/norm.h>
#include <pullback/ops/random.h>
#include <pullback/ops/unary.h>
#include <pullback/ops/view.h>

#include "testing.h"

using namespace pb;
using testing::relative_error;

DEVICE_TEST_CASE("the norms give known values") {
  const Tensor x = tensor({1.0F, 7.0F}, device), weight = tensor({10.0F, 20.0F}, device);  // mean(x^2) = 25, var = 9
  CHECK(relative_error(rms_norm(x, weight, 0), tensor({2, 28})) < 1e-6);
  CHECK(relative_error(rms_norm(x, weight, 75), tensor({1, 14})) < 1e-6);
  CHECK(relative_error(layer_norm(x, {}, {}, 0), tensor({-1, 1})) < 1e-6);
  CHECK(relative_error(layer_norm(x, weight, x, 16), tensor({-5, 19})) < 1e-6);
}

DEVICE_TEST_CASE("rms_norm with a residual has the bits of the separate ops, whichever inputs are frozen") {
  seed(1);
  const Index many = device == Device::cuda ? 2500 : 9;  // more than a grid takes at once
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    for (const Shape& shape : {Shape{5, 7}, Shape{many, 1152}, Shape{3, 4099}, Shape{3, 20008}, Shape{0, 8}}) {
      const auto draw = [&](const Shape& sizes) { return normal(sizes, {dtype, device}); };
      for (const int wanted : {1, 2, 4, 3, 7}) {  // a bit for each input
        const std::vector inputs{draw(shape), draw(shape), draw({shape[1]})};
        const Tensor &residual = inputs[0], &x = inputs[1], &weight = inputs[2], dy = draw(shape);
        std::vector<Tensor> leaves;
        for (int i = 0; i < 3; ++i) {
          if ((wanted >> i & 1) != 0) leaves.push_back(Tensor(inputs[i]).set_wants_grad());
        }
        for (const Tensor& scale : {draw({1}), Tensor()}) {
          INFO(text(x, " wanted ", wanted, scale.defined() ? " scaled" : ""));
          const RmsNormOptions options{.zero_centered = !scale.defined()};
          const auto results = [&](bool fused) {
            Tape tape;
            Tensor y = fused ? residual_rms_norm(residual, x, weight, options, scale)
                             : residual + rms_norm(x, weight, options);
            if (!fused && scale.defined()) y = y * scale;
            const Gradients gradients = tape.backward({{y, dy}});
            std::vector all{y};
            for (const Tensor& leaf : leaves) all.push_back(gradients[leaf].copy(x.options()));
            return all;
          };
          const std::vector<Tensor> whole = results(true), parts = results(false);
          for (std::size_t i = 0; i < whole.size(); ++i) CHECK_MESSAGE(testing::identical(whole[i], parts[i]), i);
        }
      }
    }
  }
  const Tensor row = ones({8}, {DType::bf16, device});
  CHECK_ERROR(residual_rms_norm(ones({8}, {DType::fp32, device}), row, row), "residual must be bf16 (as is x)");
}

DEVICE_TEST_CASE("rms_norm of a zero row is zero, with a gradient of 1 / sqrt(eps)") {
  const Tensor x = zeros({8}, {DType::bf16, device}).set_wants_grad(), one = ones({8}, x.options());
  Tape tape;
  const Tensor y = rms_norm(x, one);
  CHECK(y.to_vector() == std::vector(8, 0.0));
  CHECK(relative_error(tape.backward({{y, one}})[x], full({8}, 1000)) < 1e-6);
}

DEVICE_TEST_CASE("a zero-centered rms_norm adds the 1 in fp32") {
  // 1 + 3 / 1024 is 1 in bf16. Times 1.5, the norm of this row's first elements, it rounds up to 1.5 + 1 / 128.
  const TensorOptions options{DType::bf16, device};
  const Tensor x = tensor({3, 3, 3, 3, 0, 0, 0, 0, 0}).copy(options), weight = full({9}, 3.0 / 1024, options);
  CHECK(rms_norm(x, weight, {.eps = 0, .zero_centered = true}).to_vector()[0] == 1.5 + 1.0 / 128);
}

DEVICE_TEST_CASE("gated_rms_norm takes a SiLU gate from a wider matrix, and an fp32 weight in bf16") {
  seed(1);
  const TensorOptions narrow{DType::bf16, device};
  for (const auto& [size, first] : {std::pair{128, 24}, {128, 3}, {6, 8}}) {
    INFO(text("heads of ", size, " from column ", first));
    const Shape shape{2, 37, 4, size};
    const Tensor x = normal(shape, narrow).set_wants_grad(), dy = normal(shape, narrow);
    const Tensor stacked = normal({2, 37, 4 * size + 40}, narrow).set_wants_grad();
    const Tensor weight = normal({size}, {DType::fp32, device}).set_wants_grad();
    const auto results = [&, first = first, size = size](bool fused) {
      Tape tape;
      const Tensor gate = reshape(slice(stacked, 2, first, first + 4 * size), shape), z = widened(gate);
      const Tensor y = fused ? gated_rms_norm(x, gate, weight, {.eps = 0.1, .silu = true})
                             : to(rms_norm(widened(x), weight, 0.1) * z * sigmoid(z), DType::bf16);
      const Gradients gradients = tape.backward({{y, dy}});
      return std::vector{y, gradients[x].copy(narrow), gradients[stacked].copy(narrow), gradients[weight]};
    };
    const std::vector<Tensor> whole = results(true), parts = results(false);
    // Rounding the weight, or the norm before its gate, would cost 2e-3.
    for (std::size_t i = 0; i < whole.size(); ++i) CHECK_MESSAGE(relative_error(whole[i], parts[i]) < 5e-4, i);
  }
  const Tensor row = ones({4}, {DType::fp32, device});
  CHECK_ERROR(gated_rms_norm(row, row, ones({4}, narrow)), "weight must be fp32 (as is x), got bf16[4]");
}
