#include <pullback/ops/arithmetic.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/loss.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/unary.h>

#include <cmath>

namespace pb {
namespace {

Tensor widen(const Tensor& x) { return x.defined() ? to(x, widened(x.dtype())) : x; }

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

void Huber::samples(Samples& s) {
  // Errors of odd sixteenths, so that no finite difference crosses delta, where the second derivative jumps.
  s.fill([](Draw& d) {
    d.map("predictions", [](Index /*i*/, double x) { return std::round(8 * x) / 8 + 0.0625; });
    d.map("targets", [](Index /*i*/, double x) { return std::round(8 * x) / 8; });
  });
  Pointwise::samples(s);
  s.test("S=2x16 delta=0.5");
  s.refuses("S=3 delta=0", "delta must be positive");
  s.refuses("predictions=4x1 targets=4", "targets must have shape");
}

void KlDiv::samples(Samples& s) {
  s.fill([](Draw& d) {
    d.uniform("log_probs", -6, -3);
    d.uniform("targets", 0.1, 1);
  });
  Pointwise::samples(s);
  s.test("S=3", [](Draw& d) {
     d.values("log_probs", {-1e4, -1, -2});
     d.values("targets", {0, 0, 1});
   }).no_gradcheck("a target cannot step below 0");
  s.refuses("log_probs=4x1 targets=4", "targets must have shape");
}

}  // namespace ops

Tensor mse_loss(const Tensor& predictions, const Tensor& targets, Location where) {
  return call(ops::MseLoss{promote(predictions, targets, where), promote(targets, predictions, where)}, where).loss;
}

Tensor bce_with_logits(const Tensor& logits, const Tensor& targets, Location where) {
  return call(ops::BceWithLogits{promote(logits, targets, where), promote(targets, logits, where)}, where).loss;
}

Tensor huber(const Tensor& predictions, const Tensor& targets, double delta, Location where) {
  const Tensor p = promote(predictions, targets, where), t = promote(targets, predictions, where);
  return call(ops::Huber{.predictions = p, .targets = t, .delta = delta}, where).y;
}

Tensor huber_loss(const Tensor& predictions, const Tensor& targets, double delta, Location where) {
  return mean(huber(widen(predictions), widen(targets), delta, where), {}, false, where);
}

Tensor kl_div(const Tensor& log_probs, const Tensor& targets, Location where) {
  const Tensor q = promote(log_probs, targets, where), t = promote(targets, log_probs, where);
  return call(ops::KlDiv{.log_probs = q, .targets = t}, where).y;
}

Tensor kl_div_loss(const Tensor& log_probs, const Tensor& targets, Location where) {
  const Tensor terms = kl_div(widen(log_probs), widen(targets), where);
  return mean(terms, {}, false, where) * terms.cols();
}

}  // namespace pb
