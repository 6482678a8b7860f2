#include <pullback/backends/cpu/map.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/unary.h>

namespace pb::ops {

using cpu::Source;

template <class F>
void Unary<F>::cpu() {
  with_type<double, float>(x.dtype(),
                           [&]<class T>() { cpu::map<T>(y, [](T v) { return F::value(v); }, Source<T>{x}); });
}

template <class F>
void Unary<F>::cpu_vjp() {
  with_type<double, float>(x.dtype(), [&]<class T>() {
    cpu::map<T>(x.grad, [](T g, T v) { return g * F::slope(v); }, Source<T>{y.grad}, Source<T>{slope_argument()});
  });
}

template <class F>
void Binary<F>::cpu() {
  with_type<double, float, BFloat16, std::int64_t, std::int32_t>(operand_dtype(), [&]<class T>() {
    constexpr bool compares = std::is_base_of_v<binary::Predicate, F>;
    if constexpr (compares || std::is_floating_point_v<T> || (F::integers && std::is_integral_v<T>)) {
      const T constant = convert<T>(number.value_or(0));
      cpu::map<decltype(F::value(T{}, T{}))>(
          y, [](T u, T v) { return F::value(u, v); }, Source<T>{a, constant}, Source<T>{b, constant});
    }
  });
}

void Where::cpu() {
  with_any_type(y.dtype(), [&]<class T>() {
    cpu::map<T>(y, [](bool c, T u, T v) { return c ? u : v; }, Source<bool>{condition}, Source<T>{a}, Source<T>{b});
  });
}

#define PB_INSTANTIATE_UNARY(Op)         \
  template void Unary<unary::Op>::cpu(); \
  template void Unary<unary::Op>::cpu_vjp();
#define PB_INSTANTIATE_BINARY(Op) template void Binary<binary::Op>::cpu();
PB_EACH_UNARY(PB_INSTANTIATE_UNARY)
PB_EACH_BINARY(PB_INSTANTIATE_BINARY)

}  // namespace pb::ops
