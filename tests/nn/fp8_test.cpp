// What fp8 computes, from the rounding of one value to a decoder.
#include <pullback/autograd/tape.h>
#include <pullback/autograd/unfused.h>
#include <pullback/nn/layers.h>
#include <pullback/nn/projection.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/fake_quantize.h>
#include <pullback/ops/fp8_support.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/random.h>
#include <pullback/ops/reduce.h>

#include <cmath>

#include "lm/small_model.h"
#include "testing.h"

using namespace pb;
using testing::identical;
using testing::relative_error;

namespace {

bool lacks_fp8(Device device) { return !detail::why_no_fp8(TensorOptions{DType::bf16, device}).empty(); }

Tensor on_host_in_fp64(const Tensor& t) { return t.detached().copy({DType::fp64, Device::cpu}); }

}  // namespace

DEVICE_TEST_CASE("fake_quantize gives the values of e4m3, under any power of two") {
  // The largest value, ties to even, a tie that only rounding to bf16 makes, subnormals, and underflow.
  const std::vector<double> given{448, 432, 17, 19, 17.01, -0.3, 1.1, 0x1p-6, 0x5p-10, 0x3p-10, 0x1.1p-10, 0x1p-10, 0};
  const std::vector<double> wanted{448, 448, 16, 20, 16, -0.3125, 1.125, 0x1p-6, 0x1p-8, 0x1p-8, 0x1p-9, 0, 0};
  const auto row = [&](const std::vector<double>& values) {
    return to(tensor(values, {1, std::ssize(values)}), TensorOptions{DType::fp32, device});
  };
  for (const double scale : {1.0, 0x1p-60, 0x1p50}) {
    CHECK(identical(fake_quantize(row(given) * scale, Rounding::fp8_rows), row(wanted) * scale));
  }
  // Above 448 the scale doubles, and so does the smallest step.
  CHECK(identical(fake_quantize(row({450, 0x1p-9, 0x1p-8}), Rounding::fp8_rows), row({448, 0, 0x1p-8})));

  const Tensor two_rows = row({448, 1, 0x1p-12, 0x1p-20}).reshaped({2, 2});
  CHECK(identical(fake_quantize(two_rows, Rounding::fp8_rows), two_rows));
  CHECK(identical(fake_quantize(two_rows, Rounding::fp8_tensor), row({448, 1, 0, 0}).reshaped({2, 2})));
}

DEVICE_TEST_CASE("an fp8 layer multiplies rounded operands, but gives its adapter and bias unrounded gradients") {
  if (lacks_fp8(device)) return;
  const TensorOptions options{DType::bf16, device};
  Projection layer(normal({48, 64}, options), normal({48}, options));
  layer.add_lora(8, 0.5);
  assign(layer.lora().b, normal({48, 8}, options));
  layer.set_frozen(false);
  const Tensor x = normal({40, 64}, options).set_wants_grad(), g = normal({40, 48}, options);
  const auto results = [&] {
    Tape tape;
    const Tensor y = layer(x);
    const Gradients gradients = tape.backward({{y, g}});
    NamedTensors all{{"y", y.detached()}, {"x", gradients[x]}};
    for (const auto& [name, parameter] : layer.parameters()) all[name] = gradients[parameter];
    return all;
  };
  layer.set_fp8();
  const NamedTensors got = results();

  const Tensor x64 = on_host_in_fp64(x), g64 = on_host_in_fp64(g), w64 = on_host_in_fp64(layer.merged_weight());
  const Tensor bias = on_host_in_fp64(layer.bias());
  const auto products = [&](const Tensor& in, const Tensor& w, const Tensor& out) {
    return NamedTensors{{"y", linear(in, w, bias)}, {"x", matmul(out, w)}, {"weight", matmul(out.transposed(), in)}};
  };
  const NamedTensors exact = products(x64, w64, g64);
  for (const auto& [name, rounded] :
       products(fake_quantize(x64, Rounding::fp8_rows), fake_quantize(w64, Rounding::fp8_tensor),
                fake_quantize(g64, Rounding::fp8_rows))) {
    INFO(name);
    CHECK_LT(relative_error(got.at(name), rounded), 8e-3);
    CHECK_GT(relative_error(got.at(name), exact.at(name)), 2.5e-2);
  }
  const Tensor dw = exact.at("weight") * 0.5;
  CHECK_LT(relative_error(got.at("bias"), sum(g64, 0)), 8e-3);
  CHECK_LT(relative_error(got.at("lora_A.weight"), matmul(on_host_in_fp64(layer.lora().b).transposed(), dw)), 8e-3);
  CHECK_LT(relative_error(got.at("lora_B.weight"), linear(dw, on_host_in_fp64(layer.lora().a))), 8e-3);

  const Unfused unfused;
  for (const auto& [name, result] : results()) CHECK_MESSAGE(relative_error(result, got.at(name)) < 8e-3, name);
}

DEVICE_TEST_CASE("fp8 hides no NaN or infinity") {
  if (lacks_fp8(device)) return;
  const TensorOptions options{DType::bf16, device};
  const auto is_finite = [](const Tensor& t) { return std::isfinite(sum(on_host_in_fp64(t)).item()); };
  for (const double bad : {double{NAN}, HUGE_VAL}) {
    for (const std::string_view place : {"x", "weight", "g"}) {
      INFO(bad, " in ", std::string(place));
      const Linear layer(32, 48, options, {.fp8 = true});
      const Tensor x = normal({20, 32}, options).set_wants_grad(), g = normal({20, 48}, options);
      fill((place == "x" ? x : place == "g" ? g : layer.weight).detached().narrowed(0, 3, 1).narrowed(1, 5, 1), bad);
      Tape tape;
      const Tensor y = layer(x);
      const Gradients gradients = tape.backward({{y, g}});
      CHECK_EQ(is_finite(y), place == "g");
      if (place != "x") CHECK(!is_finite(gradients[x]));
      if (place != "weight") CHECK(!is_finite(gradients[layer.weight]));
    }
  }
}

DEVICE_TEST_CASE("layers use fp8 only in training mode") {
  if (lacks_fp8(device)) return;
  const TensorOptions options{DType::bf16, device};
  const Linear layer(32, 48, options, {.fp8 = true});
  Projection projection(layer.weight, layer.bias);
  projection.set_fp8();
  const Tensor x = normal({20, 32}, options), plain = linear(x, layer.weight, layer.bias);
  CHECK(identical(layer(x), projection(x)));
  CHECK_GT(relative_error(layer(x), plain), 2.5e-2);
  CHECK_ERROR(layer(plain), "x must have 32 columns");
  layer.set_training(false);
  projection.set_training(false);
  CHECK(identical(layer(x), plain));
  CHECK(identical(projection(x), plain));
}

TEST_CASE("fp8 names the card that lacks it") {
  CHECK(detail::why_no_fp8(DeviceInfo{.name = "A10", .capability = 86}).ends_with("A10 is sm_86"));
  for (const int capability : {89, 90, 120}) CHECK(detail::why_no_fp8(DeviceInfo{.capability = capability}).empty());
}

GPU_TEST_CASE("on the GPU, fp8 refuses fp32") {
  const Linear layer(32, 32, {DType::fp32, Device::cuda}, {.fp8 = true});
  CHECK_ERROR(layer(layer.weight), "fp8 needs a model in bf16");
  CHECK_ERROR(Projection(layer.weight).set_fp8(), "fp8 needs a model in bf16");
}

DEVICE_TEST_CASE("a decoder sets the projections that gain by fp8, and evaluates without it") {
  if (lacks_fp8(device)) return;
  const TensorOptions options{DType::bf16, device};
  lm::DecoderConfig config = testing::small_config;
  CHECK_ERROR(lm::Decoder(config, options).set_fp8(), "multiples of 16");
  config.width = 32, config.head_size = 8, config.layers.resize(1);
  for (const auto& [ffn, count] : {std::pair{48, 7}, {40, 4}, {16, 4}}) {
    config.ffn = ffn;
    const lm::Decoder decoder = testing::lively_decoder(config, options);
    const Tensor ids = randint({2, 9}, 0, config.vocabulary, device), plain = decoder(ids);
    const std::size_t tensors = decoder.state().size();
    decoder.set_fp8();
    CHECK_EQ(std::ranges::count_if(decoder.projections(), [](const auto& entry) { return entry.second->is_fp8(); }),
             count);
    CHECK_EQ(decoder.state().size(), tensors);
    CHECK_GT(relative_error(decoder(ids), plain), 2e-2);
    decoder.set_training(false);
    CHECK(identical(decoder(ids), plain));
  }
}
