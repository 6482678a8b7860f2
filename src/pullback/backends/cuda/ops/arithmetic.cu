#include <pullback/ops/arithmetic.h>
#include <pullback/ops/clamp.h>
#include <pullback/ops/loss.h>

#include <pullback/backends/cuda/pointwise.cuh>

namespace pb::ops {

template <class F>
void Compare<F>::cuda(Stream stream) {
  pointwise::adopt_layout(y, std::array<const Tensor*, 2>{&a, &b});
  with_type<float, BFloat16, std::int64_t, std::int32_t>(operand_dtype(), [&]<class T>() {
    const auto constant = convert<cuda::Computed<T>>(convert<T>(number.value_or(0)));
    cuda::map<bool>(stream, y, binary::Function<F>{}, cuda::Source<T>{a, constant}, cuda::Source<T>{b, constant});
  });
}

void Where::cuda(Stream stream) {
  pointwise::adopt_layout(y, std::array<const Tensor*, 3>{&condition, &a, &b});
  cuda::with_element(y.dtype(), [&]<class T>() {
    cuda::map<T>(stream, y, binary::Function<Where>{}, cuda::Source<bool>{condition}, cuda::Source<T>{a},
                 cuda::Source<T>{b});
  });
}

#define PB_INSTANTIATE_COMPARE(Op, ...) template void Compare<binary::Op>::cuda(Stream);
PB_EACH_COMPARE(PB_INSTANTIATE_COMPARE)

}  // namespace pb::ops

#define PB_INSTANTIATE(Op, ...) template struct pb::Pointwise<pb::ops::Op, pb::ops::Op::has_slopes>;
PB_EACH_BINARY(PB_INSTANTIATE)
PB_INSTANTIATE(Clamp)
PB_INSTANTIATE(Huber)
PB_INSTANTIATE(KlDiv)
