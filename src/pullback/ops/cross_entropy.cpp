#include <pullback/ops/arithmetic.h>
#include <pullback/ops/cross_entropy.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/view.h>

#include <cmath>

namespace pb {
namespace ops {
namespace {

Filler ignore_every(Index period) {
  return [period](Draw& d) { d.map("targets", [period](Index i, double t) { return i % period == 0 ? -100 : t; }); };
}

void loss_samples(Samples& s, const char* input, const std::string& width) {
  s.padding({input}, [](const NamedTensors& in) { return in.at("targets") == in.at("ignore_index"); });
  s.test("N=2x3 V=7" + width);
  s.test("N= V=8" + width);
  s.test("N=67 V=24" + width, ignore_every(3));
  s.test("N=3 V=1033" + width);
  s.test("N=9 V=2 ignore_index=0" + width);
  s.test("N=4 V=8" + width, ignore_every(1)).exact();
  s.test("N=0 V=8" + width).exact();
  s.large("N=33 V=50257" + width, ignore_every(5));
  s.large("N=9 V=151936" + width, ignore_every(5));
  s.refuses("N=2 V=8" + width, "targets holds 8", [](Draw& d) { d.values("targets", {0, 8}); });
  s.refuses("N=2 V=7" + width, "targets holds -1", [](Draw& d) { d.values("targets", {-1, -100}); });
}

}  // namespace

void CrossEntropy::shapes(Dims& d) const { require(d["V"] > 0, "logits has no classes: it is ", logits); }

void CrossEntropy::samples(Samples& s) {
  s.fill([](Draw& d) { d.integers("targets", 0, d.size("V")); });
  loss_samples(s, "logits", "");
  s.test("N=5 V=40", [](Draw& d) { d.normal("logits", -1e4, 1); }).no_gradcheck("a step is too coarse at 1e4");
  s.test("N=3 V=72", [](Draw& d) {
     d.map("logits", [](Index i, double z) { return i % 72 < 67 ? -HUGE_VAL : z; });
     d.integers("targets", 67, 72);
   }).no_gradcheck("logits holds -inf");
}

void LinearCrossEntropy::shapes(Dims& d) const { require(d["V"] > 0, "weight has no classes: it is ", weight); }

Tensor LinearCrossEntropy::counted_rows(Index first, Index count) const {
  const auto part = [&](const Tensor& all, Index cols) {
    return slice(reshape(all, {targets.numel(), cols}), 0, first, first + count);
  };
  constexpr Index beyond_targets = Index{1} << 32;
  return where(part(targets, 1) == std::clamp(ignore_index, -beyond_targets, beyond_targets), 0, part(x, x.cols()));
}

void LinearCrossEntropy::compose() {
  const Index rows = targets.numel();
  const Tensor logits = call(Matmul{.a = counted_rows(0, rows), .b = transpose(weight), .widen = true}).y;
  loss = cross_entropy(logits, reshape(targets, {rows}), ignore_index);
}

void LinearCrossEntropy::samples(Samples& s) {
  s.fill([](Draw& d) {
    d.integers("targets", 0, d.size("V"));
    d.normal("weight", 0, 2 / std::sqrt(static_cast<double>(d.size("D"))));
  });
  loss_samples(s, "x", " D=8");
  s.test("N=5 V=11 D=3");
  // One channel adds 192 to every logit. Rounding such logits to bf16 would move the gradients by 6%.
  s.test("N=16 V=50 D=16", [](Draw& d) {
    d.map("x", [](Index i, double x) { return i % 16 == 0 ? 16 : x; });
    d.map("weight", [](Index i, double w) { return i % 16 == 0 ? 12 : w; });
  });
  s.large("N=1800 V=151936 D=8", ignore_every(7));  // more than one chunk
  constexpr double product = 2.0 * 16384 * 768 * 50304;
  s.bench("linear_cross_entropy", "N=16384 V=50304 D=768").work({.flop = 3 * product}, {});
}

}  // namespace ops

Tensor cross_entropy(const Tensor& logits, const Tensor& targets, Index ignore_index, Location where) {
  return call(ops::CrossEntropy{.logits = logits, .targets = targets, .ignore_index = ignore_index}, where).loss;
}

Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& targets, Index ignore_index,
                            Location where) {
  return call(ops::LinearCrossEntropy{.x = x, .weight = weight, .targets = targets, .ignore_index = ignore_index},
              where)
      .loss;
}

}  // namespace pb
