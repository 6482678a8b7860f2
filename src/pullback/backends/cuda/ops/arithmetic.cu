#include <pullback/ops/arithmetic.h>

#include <pullback/backends/cuda/map.cuh>

namespace pb::ops {
namespace {

template <class F>
struct Value {
  template <class T>
  __device__ auto operator()(T a, T b) const {
    return F::value(a, b);
  }
};

struct Select {
  template <class T>
  __device__ T operator()(bool condition, T a, T b) const {
    return condition ? a : b;
  }
};

}  // namespace

template <class F>
void Binary<F>::cuda(Stream stream) {
  with_type<float, BFloat16, std::int64_t, std::int32_t>(operand_dtype(), [&]<class T>() {
    if constexpr (F::integers || !std::is_integral_v<T>) {
      constexpr bool compares = std::is_base_of_v<binary::Predicate, F>;
      using Result = std::conditional_t<compares, bool, T>;
      using Number = std::conditional_t<compares, T, cuda::Computed<T>>;
      const auto constant = convert<cuda::Computed<T>>(convert<Number>(number.value_or(0)));
      cuda::map<Result>(stream, y, Value<F>{}, cuda::Source<T>{a, constant}, cuda::Source<T>{b, constant});
    }
  });
}

void Where::cuda(Stream stream) {
  cuda::with_element(y.dtype(), [&]<class T>() {
    cuda::map<T>(stream, y, Select{}, cuda::Source<bool>{condition}, cuda::Source<T>{a}, cuda::Source<T>{b});
  });
}

#define PB_INSTANTIATE(Op) template void Binary<binary::Op>::cuda(Stream);
PB_EACH_BINARY(PB_INSTANTIATE)

}  // namespace pb::ops
