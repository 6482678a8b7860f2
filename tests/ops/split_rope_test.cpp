#include <pullback/autograd/tape.h>
#include <pullback/core/generator.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/norm.h>
#include <pullback/ops/random.h>
#include <pullback/ops/split_rope.h>
#include <pullback/ops/view.h>

#include "testing.h"

using namespace pb;

namespace {

constexpr Index heads = 5, kv_heads = 2;

SplitRopeResult from_parts(const Tensor& x, const RopeTables& tables, const RopeOptions& options, const QkNorm& norm) {
  const Index size = x.cols() / (heads + 2 * kv_heads);
  const auto cut = [&](Index first, Index count) {
    return reshape(slice(x, 2, first * size, (first + count) * size), {x.size(0), x.size(1), count, size});
  };
  const auto turned = [&](const Tensor& part, const Tensor& weight) {
    return rope(weight.defined() ? rms_norm(part, weight, norm.eps) : part, tables, options);
  };
  return {turned(cut(0, heads), norm.q), turned(cut(heads, kv_heads), norm.k), cut(heads + kv_heads, kv_heads)};
}

void check_against_parts(TensorOptions options, Index size, Index rotary_size, RopeStyle style, bool normed) {
  INFO(text(options.dtype, ", heads of ", size, " with ", rotary_size, " rotary", normed ? ", normed" : ""));
  const Tensor x = normal({2, 19, (heads + 2 * kv_heads) * size}, options).set_wants_grad();
  const auto weight = [&] { return normed ? normal({size}, options, 1, 0.3).set_wants_grad() : Tensor(); };
  const QkNorm norm{weight(), weight(), 0.01};
  const RopeTables tables = rope_tables(40, rotary_size, options.device);
  const RopeOptions turning{randint({2, 19}, 0, 40, options.device), style};
  const auto results = [&](bool fused) {
    seed(2);
    Tape tape;
    const SplitRopeResult out =
        fused ? split_rope(x, heads, kv_heads, tables, turning, norm) : from_parts(x, tables, turning, norm);
    std::vector<Tensor> all{out.q, out.k, out.v};
    std::vector<Seed> seeds(all.size());
    for (std::size_t i = 0; i < all.size(); ++i) seeds[i] = {all[i], normal(all[i].shape(), options)};
    const Gradients gradients = tape.backward(std::move(seeds));
    all.push_back(gradients[x]);
    if (normed) all.insert(all.end(), {gradients[norm.q], gradients[norm.k]});
    for (Tensor& result : all) result = result.copy(options);
    return all;
  };
  const std::vector<Tensor> whole = results(true), parts = results(false);
  for (std::size_t i = 0; i < whole.size(); ++i) {
    // The norms sum in another order, which moves a few roundings.
    const double bound = !normed ? 0 : options.dtype == DType::fp32 ? 1e-5 : 2e-3;
    CHECK_MESSAGE(testing::relative_error(whole[i], parts[i]) <= bound, i);
  }
}

}  // namespace

DEVICE_TEST_CASE("split_rope equals slices, rms_norm and rope") {
  seed(1);
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    for (const auto& [size, rotary_size] : {std::pair{64, 64}, {128, 128}, {80, 32}, {10, 6}}) {
      for (const RopeStyle style : {RopeStyle::half, RopeStyle::interleaved}) {
        for (const bool normed : {false, true}) check_against_parts({dtype, device}, size, rotary_size, style, normed);
      }
    }
  }
}

DEVICE_TEST_CASE("split_rope without norms lets go of the stacked tensor") {
  const Tensor x = normal({2, 32, (heads + 2 * kv_heads) * 64}, {DType::fp32, device}).set_wants_grad();
  const RopeTables tables = rope_tables(32, 64, device);
  const Index before = memory_stats(device).live;
  const Tape tape;
  const Tensor v = split_rope(clone(x), heads, kv_heads, tables).v;
  CHECK(memory_stats(device).live - before == 4 * v.numel());
}

TEST_CASE("split_rope has a GPU kernel for the heads of published models in bf16") {
  struct Published {
    const char* model;
    HeadLayout layout;
    Index size, pairs;
    bool normed = false, zero_centered = false, value_norm = false;
  };
  const auto applies = []<class Op>(const Published& m, Op op) {
    const auto blank = [](const Shape& shape) { return Tensor::placeholder(shape, {DType::bf16}); };
    op.heads = m.layout.heads, op.kv_heads = m.layout.kv_heads, op.parts = m.layout.parts;
    op.zero_centered = m.zero_centered, op.value_norm = m.value_norm;
    op.x = blank({1, 1, op.all_heads() * m.size});
    op.cos = blank({1, m.pairs});
    if (m.normed) op.q_norm = blank({m.size});
    return op.cuda_applies();
  };
  for (const Published& m : {Published{"Phi-3 mini", {32, 32}, 96, 48},
                             {"Phi-4 mini", {24, 8}, 128, 48},
                             {"Gemma 3", {8, 4}, 256, 128, true, true},
                             {"Gemma 4, windowed", {8, 1}, 256, 128, true, false, true},
                             {"Gemma 4 31B, full", {32, 4, HeadParts::qk}, 512, 256, true, false, true},
                             {"Gemma 4 E2B, shared", {8, 0, HeadParts::q}, 512, 256, true}}) {
    CHECK_MESSAGE(applies(m, ops::SplitRope{}), std::string(m.model));
  }
  CHECK(applies({"Qwen3.5", {16, 4}, 256, 32, true, true}, ops::GatedSplitRope{}));
  CHECK_FALSE(applies({"more than a warp", {8, 1}, 528, 64}, ops::SplitRope{}));
}
