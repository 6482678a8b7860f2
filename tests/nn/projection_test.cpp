#include <pullback/autograd/tape.h>
#include <pullback/nn/optimizer.h>
#include <pullback/nn/projection.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/random.h>
#include <pullback/ops/reduce.h>

#include "testing.h"

using namespace pb;
using testing::identical;
using testing::relative_error;

namespace {

/// 24 outputs from 40 inputs, with a bias.
Projection small_layer(bool quantized, TensorOptions options) {
  const Tensor weight = normal({24, 40}, options), bias = normal({24}, options);
  return quantized ? Projection(nf4_quantize(weight), options.dtype, bias) : Projection(weight, bias);
}

std::string names(const NamedTensors& tensors) {
  std::vector<std::string> all;
  for (const auto& [name, tensor] : tensors) all.push_back(tensor.wants_grad() ? name + '*' : name);
  return comma_separated(all);
}

}  // namespace

TEST_CASE("a projection keeps the tensors that it is given, and an adapter freezes them") {
  const Tensor weight = normal({24, 40}), bias = normal({24});
  Projection dense(weight, bias);
  CHECK(dense.state().at("weight").is(weight));
  CHECK_EQ(names(dense.state()), "bias*, weight*");
  dense.add_lora(4, 2);
  CHECK_EQ(names(dense.state()), "bias, lora_A.weight*, lora_B.weight*, weight");

  const Nf4Tensor nf4 = nf4_quantize(weight);
  Projection quantized(nf4, DType::bf16);
  quantized.add_lora(4, 2);
  CHECK(quantized.state().at("weight").is(nf4.packed));
  CHECK_EQ(names(quantized.state()), "lora_A.weight*, lora_B.weight*, weight, weight.absmax");
  CHECK_EQ(quantized.parameter_count(), 4 * (24 + 40));
  CHECK_EQ(quantized.lora().a.dtype(), DType::bf16);
}

TEST_CASE("a projection refuses tensors and adapters that do not fit") {
  CHECK_ERROR(Projection(normal({4})), "float matrix");
  CHECK_ERROR(Projection(normal({4, 8}), normal({8})), "bias must be fp32[4]");
  Nf4Tensor nf4 = nf4_quantize(normal({4, 8}));
  CHECK_ERROR(Projection(nf4, DType::bf16, normal({4})), "bias must be bf16[4]");
  CHECK_ERROR(Projection(nf4, DType::int32), "float type");
  nf4.shape = {4, 9};
  CHECK_ERROR(Projection(nf4, DType::fp32), "packed must be uint8[18]");

  Projection layer(normal({4, 8}));
  CHECK_ERROR(layer.add_lora(0, 1), "rank");
  CHECK_ERROR(layer.add_lora(2, 1, -0.1), "dropout");
  CHECK_EQ(names(layer.state()), "weight*");
  layer.add_lora(2, 1);
  CHECK_ERROR(layer.add_lora(2, 1), "already");
}

DEVICE_TEST_CASE("a new adapter changes nothing, and a trained one equals the merged weight") {
  const TensorOptions options{DType::fp32, device};
  for (const bool quantized : {false, true}) {
    Projection layer = small_layer(quantized, options);
    const Tensor x = normal({15, 40}, options), weight = layer.decoded_weight(), base = linear(x, weight, layer.bias());
    CHECK(relative_error(layer(x), base) < 1e-6);
    layer.add_lora(8, 0.7);
    CHECK(relative_error(layer(x), base) < 1e-6);
    const auto [low, high] = std::ranges::minmax(layer.lora().a.to_vector());
    CHECK(std::max(-low, high) <= 0.15812);  // 40^-1/2
    CHECK(std::min(-low, high) > 0.14);

    Sgd optimizer(layer.parameters(), {.lr = 0.1});
    for (int step = 0; step < 2; ++step) {
      Tape tape;
      optimizer.step(tape.backward(sum(layer(x))));
    }
    CHECK(relative_error(layer(x), base) > 0.1);
    CHECK(relative_error(layer(x), linear(x, layer.merged_weight(), layer.bias())) < 1e-5);
    CHECK(identical(layer.decoded_weight(), weight));
  }
}

DEVICE_TEST_CASE("a projection's dropout reaches only the adapter, and only in training") {
  const TensorOptions options{DType::fp32, device};
  for (const bool quantized : {false, true}) {
    Projection layer = small_layer(quantized, options);
    layer.add_lora(3, 0.7, 0.4);
    const Lora& lora = layer.lora();
    assign(lora.b, normal(lora.b.shape(), options));
    const Tensor x = normal({3, 11, 40}, options).set_wants_grad(), g = normal({3, 11, 24}, options);
    const Tensor weight = layer.decoded_weight();
    const auto results = [&](const std::function<Tensor()>& f) {
      seed(5);
      Tape tape;
      const Tensor y = f();
      const Gradients gradients = tape.backward(sum(y * g));
      return std::array{y, gradients[x], gradients[lora.a], gradients[lora.b]};
    };
    const auto expected = results(
        [&] { return linear(x, weight, layer.bias()) + 0.7 * linear(linear(dropout(x, 0.4), lora.a), lora.b); });
    const auto got = results([&] { return layer(x); });
    const auto recomputed = results([&] { return recompute([&] { return layer(x); }); });
    for (std::size_t i = 0; i < got.size(); ++i) {
      CHECK(relative_error(got[i], expected[i]) < 1e-5);
      CHECK(identical(recomputed[i], got[i]));
    }
    layer.set_training(false);
    CHECK(relative_error(layer(x), linear(x, layer.merged_weight(), layer.bias())) < 1e-5);
  }
}

DEVICE_TEST_CASE("a tape over many NF4 projections keeps no decoded weight, and gives the base no gradient") {
  constexpr Index depth = 12, width = 256, rows = 4, rank = 2, fp32_bytes = 4;
  const TensorOptions options{DType::fp32, device};
  std::vector<Projection> layers;
  for (Index i = 0; i < depth; ++i) {
    layers.emplace_back(nf4_quantize(normal({width, width}, options, 0, 0.06)), DType::fp32, zeros({width}, options));
    layers.back().add_lora(rank, 1);
  }
  const Tensor x = normal({rows, width}, options);
  const auto forward = [&] {
    Tensor h = x;
    for (const Projection& layer : layers) h = layer(h);
    return sum(h);
  };
  const Index before = memory_stats(device).live;
  const auto added = [&] { return memory_stats(device).live - before; };
  constexpr Index decoded = width * width * fp32_bytes, activation = rows * width * fp32_bytes;

  SUBCASE("with whole adapters") {
    reset_peak_memory(device);
    Tape tape;
    const Tensor loss = forward();
    CHECK(added() >= (depth - 1) * activation);
    CHECK(added() < decoded / 2);
    const Gradients gradients = tape.backward(loss);
    CHECK_EQ(gradients.size(), 2 * depth);
    CHECK(added() < decoded / 2);
    // On the GPU, the peak also counts a workspace whose size cuBLASLt chooses.
    if (device == Device::cpu) CHECK(memory_stats(device).peak - before < 2 * decoded);
  }
  SUBCASE("with A frozen, it keeps no x either") {
    for (const Projection& layer : layers) layer.lora().a.set_wants_grad(false);
    Tape tape;
    const Tensor loss = forward();
    CHECK(added() < 3 * activation);
    CHECK_EQ(tape.backward(loss).size(), depth);
  }
}
