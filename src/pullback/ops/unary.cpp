#include <pullback/ops/arithmetic.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/detail/pointwise_fields.h>
#include <pullback/ops/unary.h>

#include <cmath>

namespace pb {
namespace {

bool holds_integers(const Tensor& x) { return x.defined() && !is_float(x.dtype()); }

template <class Op>
Tensor apply_unary(const Tensor& x, Location where) {
  if (Op::has_slopes || !holds_integers(x)) return call(Op{.x = x}, where).y;
  return std::is_same_v<Op, ops::Sign> ? to(sign(to(x, DType::fp32, where), where), x.dtype(), where) : clone(x, where);
}

}  // namespace

void ops::unary::add_samples(Samples& s, const OpDef& def) {
  const std::string_view name = def.name;
  const bool positive = name == "log" || name == "log1p" || name == "sqrt" || name == "rsqrt";
  s.fill([positive](Draw& d) {
    d.map("x", [positive](Index /*i*/, double x) { return x < 0 && !positive ? x - 0.1 : std::abs(x) + 0.1; });
  });
  pointwise::add_samples(s, def);
  if (positive || name.starts_with("exp")) return;
  s.test("S=8", [](Draw& d) {
     d.values("x", {-3e4, -200, -90, -1, 2, 90, 200, 3e4});
   }).no_gradcheck("the values differ too much in size for one step");
}

#define PB_DEFINE_UNARY(Op, name, ...) \
  Tensor name(const Tensor& x, Location where) { return apply_unary<ops::Op>(x, where); }
PB_EACH_UNARY(PB_DEFINE_UNARY)

Tensor ceil(const Tensor& x, Location where) {
  return holds_integers(x) ? clone(x, where) : -floor(-Operand(x, where), where);
}

}  // namespace pb
