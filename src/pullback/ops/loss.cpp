#include <pullback/ops/arithmetic.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/loss.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/unary.h>

namespace pb {
namespace {

Tensor widen(const Tensor& x) { return to(x, widened(x.dtype())); }

/// Mixed dtypes meet in at least fp32, so that integer targets are not rounded to bf16. A missing tensor is left for
/// the dispatcher to name.
Tensor promote(const Tensor& x, const Tensor& other, Location where) {
  if (!x.defined() || !other.defined() || x.dtype() == other.dtype()) return x;
  return to(x, widened(promoted(x.dtype(), other.dtype())), where);
}

}  // namespace

namespace ops {

void MseLoss::compose() { loss = mean(square(widen(predictions) - widen(targets))); }

void MseLoss::samples(Samples& s) {
  s.test("S=3x43");
  s.test("S=");
  s.refuses("predictions=4x1 targets=4", "targets must have shape");
  s.refuses("S=0", "no elements");
}

void BceWithLogits::compose() {
  const Tensor x = widen(logits), t = widen(targets);
  loss = mean(t * softplus(-x) + (1 - t) * softplus(x));
}

void BceWithLogits::samples(Samples& s) {
  s.fill([](Draw& d) { d.uniform("targets", 0, 1); });
  s.test("S=3x43");
  s.test("S=3", [](Draw& d) { d.values("logits", {0, 0, 1}); });
  s.test("S=4", [](Draw& d) {
     d.values("logits", {-1e4, -90, 90, 1e4});
   }).no_gradcheck("the values differ too much in size for one step");
  s.refuses("logits=4x1 targets=4", "targets must have shape");
  s.refuses("S=0", "no elements");
}

}  // namespace ops

Tensor mse_loss(const Tensor& predictions, const Tensor& targets, Location where) {
  return call(ops::MseLoss{promote(predictions, targets, where), promote(targets, predictions, where)}, where).loss;
}

Tensor bce_with_logits(const Tensor& logits, const Tensor& targets, Location where) {
  return call(ops::BceWithLogits{promote(logits, targets, where), promote(targets, logits, where)}, where).loss;
}

}  // namespace pb
