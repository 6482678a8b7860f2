#include <pullback/backends/cpu/map.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/clamp.h>
#include <pullback/ops/loss.h>
#include <pullback/ops/unary.h>
#include <pullback/pointwise.h>

#include <bit>

namespace pb {
namespace ops {

using cpu::Source;

namespace {

/// `Where::value` by a mask: a branch is not vectorised, and is mispredicted on a random condition.
struct Blend {
  template <class T>
  T operator()(bool holds, T u, T v) const {
    using Bits = std::tuple_element_t<std::bit_width(sizeof(T)) - 1,
                                      std::tuple<std::uint8_t, std::uint16_t, std::uint32_t, std::uint64_t>>;
    const Bits mask = holds ? static_cast<Bits>(-1) : Bits{0};
    return std::bit_cast<T>(static_cast<Bits>((std::bit_cast<Bits>(u) & mask) | (std::bit_cast<Bits>(v) & ~mask)));
  }
};

}  // namespace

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
  with_any_type(y.dtype(),
                [&]<class T>() { cpu::map<T>(y, Blend{}, Source<bool>{condition}, Source<T>{a}, Source<T>{b}); });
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
