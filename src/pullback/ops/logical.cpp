#include <pullback/ops/arithmetic.h>
#include <pullback/ops/logical.h>
#include <pullback/ops/unary.h>

#include <cmath>

namespace pb {
namespace {

Tensor truth_of(const Tensor& x, Location where) {
  return x.defined() && x.dtype() == DType::boolean ? x : Operand(x, where) != 0;
}

}  // namespace

Tensor logical_and(const Tensor& a, const Tensor& b, Location where) {
  const Tensor first = truth_of(a, where);
  return pb::where(first, {truth_of(b, where), where}, first);
}

Tensor logical_or(const Tensor& a, const Tensor& b, Location where) {
  const Tensor first = truth_of(a, where);
  return pb::where(first, {first, where}, truth_of(b, where));
}

Tensor logical_xor(const Tensor& a, const Tensor& b, Location where) {
  return Operand(truth_of(a, where), where) != truth_of(b, where);
}

Tensor logical_not(const Tensor& x, Location where) { return Operand(x, where) == 0; }

Tensor isnan(const Tensor& x, Location where) { return Operand(x, where) != x; }

Tensor isfinite(const Tensor& x, Location where) {
  if (!x.defined() || !is_float(x.dtype())) return Operand(x, where) == x;
  return abs(x.detached(), where) < HUGE_VAL;
}

}  // namespace pb
