#include <pullback/backends/cpu/map.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/clamp.h>
#include <pullback/ops/loss.h>
#include <pullback/ops/unary.h>
#include <pullback/pointwise.h>

namespace pb {
namespace ops {

using cpu::Source;

template <class F>
void Compare<F>::cpu() {
  pointwise::adopt_layout(y, std::array<const Tensor*, 2>{&a, &b});
  with_type<double, float, BFloat16, std::int64_t, std::int32_t>(operand_dtype(), [&]<class T>() {
    const T constant = convert<T>(number.value_or(0));
    cpu::map<bool>(y, binary::Function<F>{}, Source<T>{a, constant}, Source<T>{b, constant});
  });
}

void Where::cpu() {
  pointwise::adopt_layout(y, std::array<const Tensor*, 3>{&condition, &a, &b});
  with_any_type(y.dtype(), [&]<class T>() {
    cpu::map<T>(y, binary::Function<Where>{}, Source<bool>{condition}, Source<T>{a}, Source<T>{b});
  });
}

#define PB_INSTANTIATE_COMPARE(Op, ...) template void Compare<binary::Op>::cpu();
PB_EACH_COMPARE(PB_INSTANTIATE_COMPARE)

}  // namespace ops

#define PB_INSTANTIATE(Op, ...)                                               \
  template void Pointwise<ops::Op, ops::Op::has_slopes>::shapes(Dims&) const; \
  template void Pointwise<ops::Op, ops::Op::has_slopes>::samples(Samples&);   \
  template void Pointwise<ops::Op, ops::Op::has_slopes>::cpu();               \
  template void Pointwise<ops::Op, ops::Op::has_slopes>::slopes_on_cpu();     \
  template void Pointwise<ops::Op, ops::Op::has_slopes>::slopes_as_ops();
PB_EACH_UNARY(PB_INSTANTIATE)
PB_EACH_BINARY(PB_INSTANTIATE)
PB_INSTANTIATE(Clamp)
PB_INSTANTIATE(Huber)
PB_INSTANTIATE(KlDiv)

}  // namespace pb
