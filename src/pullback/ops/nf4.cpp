#include <pullback/ops/arithmetic.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/gather.h>
#include <pullback/ops/linear_weight.h>

#include <bit>
#include <cmath>

namespace pb {
namespace {

void check_block_size(Index size) {
  require(size >= 32 && size <= 4096 && std::has_single_bit(static_cast<std::uint64_t>(size)),
          "block_size must be a power of two from 32 to 4096, got ", size);
}

bool is_vector(const Tensor& tensor, DType dtype, Index length) {
  return tensor.defined() && tensor.dtype() == dtype && tensor.shape() == Shape{length};
}

/// ceil(count / group), for any count.
Index groups_of(Index count, Index group) { return count / group + (count % group != 0 ? 1 : 0); }

/// The words of a sample for `count` packed elements.
std::string packed_sizes(Index count, Index block_size) {
  return text("P=", ceil_div(count, 2), " B=", ceil_div(count, block_size), " block_size=", block_size, ' ');
}

std::string weight_sizes(Index n, Index k, Index block_size = 64) {
  return text(packed_sizes(n * k, block_size), "N=", n, " K=", k, " out_features=", n, ' ');
}

void draw_packed(Draw& d) {
  d.integers("packed", 0, 256);
  d.uniform("absmax", 0.5, 3);
}

}  // namespace

void Nf4Tensor::validate() const {
  check_block_size(block_size);
  const Index bytes = groups_of(shape.numel(), 2), blocks = groups_of(shape.numel(), block_size);
  require(is_vector(packed, DType::uint8, bytes), "packed must be uint8[", bytes, "] for an NF4 weight of shape ",
          shape, ", got ", packed);
  require(is_vector(absmax, DType::fp32, blocks), "absmax must be fp32[", blocks, "] for an NF4 weight of shape ",
          shape, " in blocks of ", block_size, ", got ", absmax);
  require(packed.device() == absmax.device(), "packed is on ", packed.device(), ", but absmax is on ", absmax.device());
}

namespace ops {

void Nf4Quantize::shapes(Dims& d) const {
  check_block_size(block_size);
  d["P"] = ceil_div(weight.numel(), 2);
  d["B"] = ceil_div(weight.numel(), block_size);
}

void Nf4Quantize::samples(Samples& s) {
  for (const char* sizes : {"S=24x64", "S=7x19", "S=", "S=5x33 block_size=32", "S=3x2999 block_size=4096"})
    s.test(sizes).exact();
  s.test("S=3x64", [](Draw& d) { d.map("weight", [](Index i, double w) { return i / 64 == 1 ? 0 : w; }); }).exact();
  s.large("S=8960x1536").exact();
  s.refuses("S=64 block_size=48", "block_size");
  for (const double bad : {NAN, -INFINITY}) {
    s.refuses("S=131", "not finite",
              [bad](Draw& d) { d.map("weight", [bad](Index i, double w) { return i == 130 ? bad : w; }); });
  }
}

void Nf4Dequantize::shapes(Dims& d) const {
  Nf4Tensor{packed, absmax, shape, block_size}.validate();
  require(is_float(dtype), "dtype must be a float dtype, got ", dtype);
  d.axes("S") = shape;
  d.options.dtype = dtype;
}

void Nf4Dequantize::samples(Samples& s) {
  s.fill(draw_packed);
  for (const char* dtype : {" dtype=fp32", " dtype=bf16"}) {
    s.test(packed_sizes(24 * 64, 64) + "shape=24,64" + dtype).exact();
    s.test(packed_sizes(7 * 19, 32) + "shape=7,19" + dtype).exact();
    s.test(packed_sizes(3 * 5999, 4096) + "shape=3,5999" + dtype).exact();
    s.test(packed_sizes(1, 64) + "shape=1" + dtype).exact();
  }
  s.refuses("P=31 B=1 shape=64", "packed must be uint8[32]");
  s.refuses("P=32 B=2 shape=64", "absmax must be fp32[1]");
  s.refuses("P=32 B=1 shape=64 dtype=int32", "dtype");
  s.bench("nf4_dequantize", packed_sizes(8960 * 1536, 64) + "shape=8960,1536 dtype=bf16");
}

void Nf4Linear::shapes(Dims& d) const {
  require(out_features >= 0, "out_features must be given, and at least 0");
  require(d["N"] < 0 || d["N"] == out_features, bias.defined() ? "bias" : "lora_b", " has ", d["N"],
          " outputs, but out_features is ", out_features);
  d["N"] = out_features;
  detail::weight_of(*this).validate();
}

void Nf4Linear::compose() { y = detail::weight_of(*this).compose(x); }

void Nf4Linear::samples(Samples& s) {
  s.fill(draw_packed);
  s.test(weight_sizes(24, 16) + "M=2x5 R=8 +bias +lora_a +lora_b lora_scale=0.3");
  s.test(weight_sizes(5, 13, 32) + "M=7 R=1 +lora_a +lora_b");
  s.test(weight_sizes(9, 71) + "M= +bias");
  s.test(weight_sizes(8, 64, 128) + "M=15");
  s.test(weight_sizes(17, 24) + "M=33 R=3 +bias +lora_a +lora_b +key lora_scale=2 lora_dropout=0.25");
  s.test(weight_sizes(16, 24) + "M=33 R=3 +lora_a +lora_b +key lora_dropout=0.25");
  s.test(weight_sizes(8, 24) + "M=3 R=2 +lora_a +lora_b +key lora_dropout=1");
  s.test(weight_sizes(0, 8) + "M=3 R=2 +bias +lora_a +lora_b");
  s.test(weight_sizes(8, 0) + "M=3 R=2 +bias +lora_a +lora_b");
  s.large(weight_sizes(8960, 1536) + "M=257 R=16 +lora_a +lora_b lora_scale=2");
  s.refuses("M=2 K=8 P=32 B=1", "out_features");
  s.refuses("M=2 K=8 P=31 B=1 out_features=8", "packed must be uint8[32]");
  s.refuses("M=2 K=8 P=32 B=2 out_features=8", "absmax must be fp32[1]");
  s.refuses("M=2 K=8 P=32 B=1 out_features=8 N=7 +bias", "bias has 7 outputs");
  s.refuses(weight_sizes(8, 8) + "M=2 R=2 +lora_a", "lora_b is missing");

  // The gate projection of Qwen2-1.5B. The weight costs one product each way, the adapter two and then four.
  constexpr double weight_flop = 2.0 * 8192 * 8960 * 1536, lora_flop = 2.0 * 8192 * 16 * (8960 + 1536);
  s.bench("nf4_linear", weight_sizes(8960, 1536) + "M=8192 R=16 +lora_a +lora_b lora_scale=2")
      .work({.flop = weight_flop + lora_flop}, {.flop = weight_flop + 2 * lora_flop})
      .with_forward();
}

}  // namespace ops

Nf4Tensor nf4_quantize(const Tensor& weight, Index block_size, Location where) {
  const auto done = call(ops::Nf4Quantize{.weight = weight, .block_size = block_size}, where);
  return {done.packed, done.absmax, weight.shape(), block_size};
}

Tensor nf4_dequantize(const Nf4Tensor& weight, DType dtype, Location where) {
  const auto& [packed, absmax, shape, block_size] = weight;
  return call(
             ops::Nf4Dequantize{
                 .packed = packed, .absmax = absmax, .shape = shape, .block_size = block_size, .dtype = dtype},
             where)
      .weight;
}

Tensor nf4_expand_absmax(const Tensor& codes, const Tensor& levels, const Tensor& scales, double offset,
                         Index block_size, Location where) {
  require(codes.defined() && is_vector(codes, DType::uint8, codes.numel()),
          "nf4_expand_absmax: codes must be a uint8 vector, got ", codes);
  require(is_vector(levels, DType::fp32, 256), "nf4_expand_absmax: levels must be fp32[256], got ", levels);
  require(block_size >= 1, "nf4_expand_absmax: block_size must be at least 1, got ", block_size);
  const Index count = codes.numel(), groups = groups_of(count, block_size), span = std::min(block_size, count);
  require(is_vector(scales, DType::fp32, groups), "nf4_expand_absmax: scales must be fp32[", groups, "] for ", count,
          " codes in blocks of ", block_size, ", got ", scales);
  const auto shift = static_cast<float>(offset);
  require(std::isfinite(shift), "nf4_expand_absmax: offset must be finite, got ", offset);

  const Tensor level = embedding(levels.reshaped({256, 1}), to(codes, DType::int32, where), where).reshaped({count});
  const Tensor scale = scales.reshaped({groups, 1}).expanded({groups, span}).reshaped({groups * span});
  // Two ops round twice, as bitsandbytes does; a fused multiply-add would not.
  return level * scale.narrowed(0, 0, count) + static_cast<double>(shift);
}

Tensor nf4_linear(const Tensor& x, const Nf4Tensor& weight, const Tensor& bias, const Lora& lora, Location where) {
  return detail::LinearWeight{weight, bias, lora}.with_next_key().apply(x, where);
}

}  // namespace pb
