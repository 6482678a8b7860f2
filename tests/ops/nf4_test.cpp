#include <pullback/autograd/tape.h>
#include <pullback/io/safetensors.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/nf4.h>
#include <pullback/ops/random.h>

#include <cmath>

#include "testing.h"

using namespace pb;
using testing::identical;
using testing::relative_error;

namespace {

using Bytes = std::vector<std::uint8_t>;

/// The number after "nested_offset" in the JSON that `state` holds.
double nested_offset(const Tensor& state) {
  const Bytes bytes = state.to_vector<std::uint8_t>();
  const std::string json(bytes.begin(), bytes.end());
  return std::stod(json.substr(json.find(':', json.find("nested_offset")) + 1));
}

}  // namespace

DEVICE_TEST_CASE("nf4_quantize writes the bytes that bitsandbytes wrote") {
  const Safetensors dense("tests/cases/tiny-qwen2/model.safetensors");
  const Safetensors theirs("tests/cases/tiny-qwen2/bnb-4bit/model.safetensors");
  int layers = 0;
  for (const std::string& name : dense.names()) {
    if (!theirs.contains(name + ".nested_absmax")) continue;
    INFO(name);
    ++layers;
    const auto part = [&](const char* suffix) { return theirs.load(name + suffix, device); };
    const Nf4Tensor ours = nf4_quantize(dense.load(name, device));
    CHECK(ours.packed.to_vector<std::uint8_t>() == part("").to_vector<std::uint8_t>());
    CHECK(identical(tensor(nf4_levels, {16}), part(".quant_map")));
    // Their maxima went through eight bits.
    const Tensor absmax = nf4_expand_absmax(part(".absmax"), part(".nested_quant_map"), part(".nested_absmax"),
                                            nested_offset(part(".quant_state.bitsandbytes__nf4")));
    CHECK(relative_error(absmax, ours.absmax) < 5e-3);
  }
  CHECK(layers >= 7);
}

DEVICE_TEST_CASE("nf4_quantize sends a tie down, and the next float up") {
  std::vector<float> weights{1, -1};
  Bytes expected{0xF0};
  for (std::size_t i = 0; i < 15; ++i) {
    const float midpoint = (nf4_levels[i] + nf4_levels[i + 1]) / 2;
    weights.insert(weights.end(), {midpoint, std::nextafter(midpoint, 1.0F)});
    expected.push_back(static_cast<std::uint8_t>(i << 4 | (i + 1)));
  }
  CHECK(nf4_quantize(tensor(weights, {32}, device)).packed.to_vector<std::uint8_t>() == expected);
}

DEVICE_TEST_CASE("a strided weight with a zero block and an odd count quantises as if dense and padded with zeros") {
  const TensorOptions options{DType::fp32, device};
  const Tensor dense = normal({7, 23}, options), padded = zeros({192}, options);
  fill(dense.reshaped({161}).narrowed(0, 64, 64), 0);
  assign(padded.narrowed(0, 0, 161), dense.reshaped({161}));
  const Nf4Tensor got = nf4_quantize(dense.transposed().copy().transposed()), whole = nf4_quantize(padded);
  CHECK(identical(got.packed, whole.packed.narrowed(0, 0, 81)));
  CHECK(identical(got.absmax, whole.absmax));

  const Bytes bytes = got.packed.to_vector<std::uint8_t>();
  CHECK(Bytes(bytes.begin() + 32, bytes.begin() + 64) == Bytes(32, 0x77));
  CHECK_EQ(bytes.back() & 15, 7);
  CHECK_EQ(got.absmax.to_vector()[1], 0);
  CHECK(identical(nf4_dequantize(got), nf4_dequantize(whole).narrowed(0, 0, 161).reshaped({7, 23})));
  CHECK(relative_error(nf4_dequantize(got), dense) < 0.15);
}

DEVICE_TEST_CASE("NF4 keeps a zero in a block whose maximum has no finite reciprocal") {
  const Tensor weight = tensor({1e-40F, 0.0F, -1e-40F}, device);
  CHECK(identical(nf4_dequantize(nf4_quantize(weight)), weight));
}

DEVICE_TEST_CASE("nf4_dequantize reads the high nibble first, and rounds to fp32 before any other dtype") {
  const Nf4Tensor weight{tensor<std::uint8_t>({0x1E, 0x97}, device), tensor({0.3F}, device), {3}};
  const Tensor expected = tensor({nf4_levels[1] * 0.3F, nf4_levels[14] * 0.3F, nf4_levels[9] * 0.3F});
  for (const DType dtype : {DType::fp64, DType::fp32, DType::bf16}) {
    if (dtype == DType::fp64 && device == Device::cuda) continue;
    CHECK(identical(nf4_dequantize(weight, dtype), expected.copy({dtype})));
  }
}

DEVICE_TEST_CASE("nf4_expand_absmax rounds the product and then the sum, over several groups") {
  const Tensor codes = randint({600}, 0, 256, device).copy({DType::uint8, device});
  const Tensor levels = normal({256}, {.device = device}), scales = normal({3}, {.device = device});
  const Bytes code = codes.to_vector<std::uint8_t>();
  const std::vector<double> level = levels.to_vector(), scale = scales.to_vector();
  std::vector<float> expected(code.size());
  for (std::size_t b = 0; b < code.size(); ++b)
    expected[b] = static_cast<float>(level[code[b]] * scale[b / 256]) + 0.3F;
  CHECK(identical(nf4_expand_absmax(codes, levels, scales, 0.3), tensor(expected, {600})));

  CHECK_ERROR(nf4_expand_absmax(codes, levels, scales, 0.3, 128), "scales must be fp32[5]");
  CHECK_ERROR(nf4_expand_absmax(codes, scales, scales, 0.3), "levels must be fp32[256]");
  CHECK_ERROR(nf4_expand_absmax(levels, levels, scales, 0.3), "codes must be a uint8");
  CHECK_ERROR(nf4_expand_absmax(codes, levels, scales, 0.3, 0), "block_size");
  CHECK_ERROR(nf4_expand_absmax(codes, levels, scales, NAN), "offset");
}

TEST_CASE("NF4 functions refuse what their ops cannot see") {
  CHECK_ERROR(nf4_quantize(tensor({1.0, 1e300})), "element 1", "not finite in fp32");
  // 15 elements fill as many bytes as 16, so only the shape tells the widths apart.
  const Nf4Tensor weight = nf4_quantize(normal({1, 16}));
  CHECK_ERROR(nf4_linear(normal({2, 15}), weight), "x must have 16 columns");
  CHECK_ERROR(nf4_linear(normal({2, 16}), nf4_quantize(normal({16}))), "must be a matrix");

  const Lora lora{normal({2, 4}), normal({3, 2})};
  const Tensor x = normal({5, 4}), trained = normal({3, 4}).set_wants_grad();
  const Tape tape;
  CHECK_ERROR(lora_linear(x, trained, {}, lora), "freeze it");
  CHECK_ERROR(lora_linear(x, 2 * trained, {}, lora), "the tape tracks weight");
}
