#include <pullback/ops/detail/samples.h>
#include <pullback/ops/detail/stack_spec.h>
#include <pullback/ops/qkv_rope.h>

#include <bit>
#include <numeric>

namespace pb::ops {
namespace {

void copy_layer_fields(auto& to, const auto& from) {
  to.weights = from.weights, to.packed = from.packed, to.absmax = from.absmax, to.biases = from.biases;
  to.lora_a = from.lora_a, to.lora_b = from.lora_b;
  to.out_features = from.out_features, to.block_size = from.block_size, to.lora_scale = from.lora_scale;
}

}  // namespace

StackedLinear QkvRope::projection() const {
  StackedLinear op{.x = {}, .low_rank = low_rank};
  static_cast<Field&>(op.x) = x;
  copy_layer_fields(op, *this);
  return op;
}

SplitRope QkvRope::rotation(const Tensor& stacked) const {
  return {stacked, cos, sin, positions, {}, {}, heads, kv_heads, /*style=*/RopeStyle::half};
}

Shape QkvRope::stacked_shape() const {
  return {x.size(0), x.size(1), std::reduce(out_features.begin(), out_features.end())};
}

void QkvRope::set_layers(const StackedLinear& from) { copy_layer_fields(*this, from); }

void QkvRope::shapes(Dims& d) const {
  Dims of_projection;
  projection().shapes(of_projection);
  d["W"] = of_projection["N"];
  rotation(Tensor::placeholder(stacked_shape(), x.options())).shapes(d);
}

void QkvRope::compose() {
  const SplitRope parts = call(rotation(call(projection()).y));
  q = parts.q, k = parts.k, v = parts.v;
}

bool QkvRope::cuda_applies() const {
  const Index size = 2 * cos.cols();
  return cos.rows() > 0 && size >= 16 && size <= 128 && std::has_single_bit(static_cast<std::size_t>(size)) &&
         stacked_shape()[2] == (heads + 2 * kv_heads) * size && stacked_shape()[2] <= Index{1} << 30 &&
         projection().cuda_applies();
}

void QkvRope::samples(Samples& s) {
  s.fill([](Draw& d) {
    d.integers("packed", 0, 256);
    d.uniform("absmax", 0.5, 3);
    detail::draw_positions(d);
  });
  // With no `outputs`, the layers are q, k and v.
  const auto words = [](const char* sizes, Index heads, Index kv_heads, Index size, detail::StackSpec layers) {
    if (layers.outputs.empty()) layers.outputs = {heads * size, kv_heads * size, kv_heads * size};
    return text(sizes, " heads=", heads, " kv_heads=", kv_heads, " X=", layers.k, layers.layer_words());
  };
  for (const Index block_size : {0, 32}) {
    s.test(words("B=2 T=5 P=7 Pairs=8", 2, 1, 16, {"", 16, {}, {}, block_size}));
    s.test(words("B=2 T=3 P=9 Pairs=16 +positions", 1, 1, 32, {"", 8, {}, {4, 0, 3}, block_size, true}));
  }
  s.test(words("B=1 T=3 P=3 Pairs=8", 2, 2, 16, {"", 8, {96}, {}, 0, true}));
  s.test(words("B=1 T=3 P=3 Pairs=64", 1, 1, 128, {"", 8, {}}));
  s.test(words("B=2 T=3 P=3 Pairs=2", 2, 1, 6, {"", 5, {}}));
  s.test(words("B=2 T=0 P=0 Pairs=8", 1, 1, 16, {"", 8, {}}));
  s.large(words("B=3 T=343 P=343 Pairs=32", 6, 2, 64, {"", 520, {}}));
  s.large(words("B=3 T=343 P=400 Pairs=32", 5, 1, 64, {"", 520, {}, {}, 0, true}));
  s.large(words("B=1 T=1031 P=4096 Pairs=64 +positions", 12, 2, 128, {"", 520, {}, {16, 16, 16}, 64, true}));
  s.large(words("B=700 T=1 P=1 Pairs=16", 9, 3, 32, {"", 264, {480}, {8}}));

  s.refuses(words("B=1 T=3 P=3 Pairs=8", 2, 1, 16, {"", 8, {16, 16, 18}}), "heads of one size");
  s.refuses(words("B=1 T=3 P=2 Pairs=8", 1, 1, 16, {"", 8, {}}), "a row for each");
  s.refuses("B=1 T=3 P=3 Pairs=8 X=8 heads=1 kv_heads=1 out_features=48 weights=48x7", "weights.0 must have shape");
  detail::refuse_stray_positions(s, words("B=1 T=3 P=4 Pairs=8 +positions", 1, 1, 16, {"", 8, {}}));

  constexpr double flop = 2.0 * 16384 * 2304 * 768;
  s.bench("qkv_rope", words("B=16 T=1024 P=1024 Pairs=32", 12, 12, 64, {"", 768, {}}))
      .work({.flop = flop}, {.flop = 2 * flop});
}

}  // namespace pb::ops
