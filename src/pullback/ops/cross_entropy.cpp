#include <pullback/ops/arithmetic.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/cross_entropy.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/scatter.h>
#include <pullback/ops/softmax.h>
#include <pullback/ops/unary.h>
#include <pullback/ops/view.h>

#include <cmath>

namespace pb {
namespace ops {
namespace {

Tensor is_ignored(const Tensor& targets, Index ignore_index) {
  constexpr Index beyond_targets = Index{1} << 32;
  return targets == std::clamp(ignore_index, -beyond_targets, beyond_targets);
}

/// What both passes need, when they are made of ops. All is in the loss's dtype, with one row for each target.
struct LabelledRows {
  explicit LabelledRows(const CrossEntropy& op) : logits(reshape(op.logits, {op.targets.numel(), op.logits.cols()})) {
    const TensorOptions options = op.loss.options();
    const Tensor targets = reshape(op.targets, {logits.rows(), 1});
    const Tensor weights = op.weight.defined() ? to(op.weight, options) : ones({logits.cols()}, options);
    ignored = is_ignored(targets, op.ignore_index);
    ids = where(ignored, 0, targets);
    own = where(ignored, 0, embedding(unsqueeze(weights, 1), squeeze(ids, 1)));
    const Tensor total = op.reduction == LossReduction::mean ? sum(own) : ones({}, options);
    share = where(total == 0, 0, 1 / total);
    own = own * (1 - op.label_smoothing);
    spread = weights * (op.label_smoothing / static_cast<double>(logits.cols()));
  }

  Tensor counted_logits() const { return where(ignored, 0, to(logits, own.dtype())); }

  Tensor logits, ignored, ids;
  Tensor own, spread;  ///< The factors of -log p: of each row's target, and of each class.
  Tensor share;        ///< Of a row in the loss.
};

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

void CrossEntropy::shapes(Dims& d) const {
  require(d["V"] > 0, "logits has no classes: it is ", logits);
  require(label_smoothing >= 0 && label_smoothing <= 1, "label_smoothing must be from 0 to 1, got ", label_smoothing);
  d.axes("R") = reduction == LossReduction::none ? targets.shape() : Shape{};
}

// For the weights and the smoothing that the GPU's kernel leaves out.
void CrossEntropy::forward() {
  const Tensor plain = cross_entropy(logits, targets, {.ignore_index = ignore_index, .reduction = LossReduction::none});
  const LabelledRows rows(*this);
  Tensor terms = reshape(plain, rows.own.shape()) * rows.own;
  if (label_smoothing > 0)
    terms = terms - where(rows.ignored, 0, sum(log_softmax(rows.counted_logits()) * rows.spread, 1, true));
  loss = reduction == LossReduction::none ? reshape(terms, targets.shape()) : sum(terms) * rows.share;
}

void CrossEntropy::vjp() {
  const LabelledRows rows(*this);
  const Tensor g = where(rows.ignored, 0, reshape(loss.grad, {loss.numel(), 1}) * rows.share);
  Tensor dz = softmax(rows.counted_logits()) * (g * (rows.own + sum(rows.spread)));
  if (label_smoothing > 0) dz = dz - g * rows.spread;
  logits.grad = reshape(scatter_add(dz, 1, rows.ids, -g * rows.own), logits.shape());
}

void CrossEntropy::samples(Samples& s) {
  s.fill([](Draw& d) {
    d.integers("targets", 0, d.size("V"));
    d.uniform("weight", 0.25, 4);
  });
  loss_samples(s, "logits", "");
  for (const std::string reduction : {"", " reduction=sum", " reduction=none"}) {
    for (const char* options : {"", " +weight", " label_smoothing=0.1", " +weight label_smoothing=0.3"})
      s.test("N=3x5 V=24" + reduction + options, ignore_every(4));
  }
  s.test("N=4 V=8 +weight label_smoothing=0.1", ignore_every(1)).exact();
  s.large("N=33 V=50257 reduction=none", ignore_every(5));
  s.refuses("N=2 V=8 +weight", "targets holds 8", [](Draw& d) { d.values("targets", {0, 8}); });
  s.refuses("N=2 V=8 label_smoothing=1.5", "label_smoothing must");
  s.test("N=5 V=40", [](Draw& d) { d.normal("logits", -1e4, 1); }).no_gradcheck("a step is too coarse at 1e4");
  s.test("N=3 V=72", [](Draw& d) {
     d.map("logits", [](Index i, double z) { return i % 72 < 67 ? -HUGE_VAL : z; });
     d.integers("targets", 67, 72);
   }).no_gradcheck("logits holds -inf");
}

void LinearCrossEntropy::shapes(Dims& d) const {
  require(d["V"] > 0, "weight has no classes: it is ", weight);
  require(!logit_cap || (*logit_cap > 0 && std::isnormal(static_cast<float>(*logit_cap))),
          "logit_cap must be positive and within fp32's range, got ", logit_cap.value_or(0));
}

Tensor LinearCrossEntropy::counted_rows(Index first, Index count) const {
  const auto part = [&](const Tensor& all, Index cols) {
    return slice(reshape(all, {targets.numel(), cols}), 0, first, first + count);
  };
  return where(is_ignored(part(targets, 1), ignore_index), 0, part(x, x.cols()));
}

void LinearCrossEntropy::compose() {
  const Index rows = targets.numel();
  Tensor logits = call(Matmul{.a = counted_rows(0, rows), .b = transpose(weight), .widen = true}).y;
  if (logit_cap) logits = tanh(logits / *logit_cap) * *logit_cap;
  loss = cross_entropy(logits, reshape(targets, {rows}), ignore_index);
}

void LinearCrossEntropy::samples(Samples& s) {
  s.fill([](Draw& d) {
    d.integers("targets", 0, d.size("V"));
    d.normal("weight", 0, 2 / std::sqrt(static_cast<double>(d.size("D"))));
  });
  loss_samples(s, "x", " D=8");
  s.test("N=5 V=11 D=3");
  s.test("N=7 V=11 D=3 logit_cap=1.5", ignore_every(3));
  s.test("N=3 V=1033 D=8 logit_cap=30");
  s.refuses("N=2 V=8 D=8 logit_cap=0", "logit_cap must");
  // One channel adds 192 to every logit. Rounding such logits to bf16 would move the gradients by 6%.
  s.test("N=16 V=50 D=16", [](Draw& d) {
    d.map("x", [](Index i, double x) { return i % 16 == 0 ? 16 : x; });
    d.map("weight", [](Index i, double w) { return i % 16 == 0 ? 12 : w; });
  });
  // Some logits are hundreds above their row's target, whose own would not do as the GPU's reference.
  for (const char* cap : {"", " logit_cap=200"}) {
    s.test(text("N=9 V=300 D=16", cap),
           [](Draw& d) { d.map("x", [](Index i, double x) { return i / 16 % 2 == 0 ? 50 * x : x; }); });
  }
  s.large("N=1800 V=262144 D=8", ignore_every(7));  // more than one chunk
  s.large("N=1800 V=262144 D=8", ignore_every(2));  // of which the last has no row that counts
  s.large("N=1100 V=9001 D=520", ignore_every(3));
  s.large("N=9 V=262144 D=8 logit_cap=3", ignore_every(5));
  constexpr double product = 2.0 * 16384 * 768 * 50304;
  s.bench("linear_cross_entropy", "N=16384 V=50304 D=768").work({.flop = 3 * product}, {});
}

}  // namespace ops

Tensor cross_entropy(const Tensor& logits, const Tensor& targets, Index ignore_index, Location where) {
  return call(ops::CrossEntropy{.logits = logits, .targets = targets, .ignore_index = ignore_index}, where).loss;
}

Tensor cross_entropy(const Tensor& logits, const Tensor& targets, const CrossEntropyOptions& options, Location where) {
  const auto& [weight, ignore_index, reduction, label_smoothing] = options;
  const Tensor wide_weight = weight.defined() ? to(weight, widened(weight.dtype()), where) : weight;
  return call(ops::CrossEntropy{logits, targets, ignore_index, wide_weight, label_smoothing, reduction}, where).loss;
}

Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& targets, Index ignore_index,
                            Location where) {
  return linear_cross_entropy(x, weight, targets, ignore_index, std::nullopt, where);
}

Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& targets, Index ignore_index,
                            std::optional<double> logit_cap, Location where) {
  return call(ops::LinearCrossEntropy{x, weight, targets, ignore_index, logit_cap}, where).loss;
}

}  // namespace pb
