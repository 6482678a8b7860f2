#include <pullback/ops/unary.h>

#include <pullback/backends/cuda/map.cuh>

namespace pb::ops {
namespace {

template <class F>
struct Value {
  __device__ float operator()(float x) const { return F::value(x); }
};

template <class F>
struct Pullback {
  __device__ float operator()(float g, float argument) const { return g * F::slope(argument); }
};

/// The reduction of a large angle is long, and a copy of it for each element of a pack spills registers.
template <class F>
  requires std::same_as<F, unary::Sin> || std::same_as<F, unary::Cos>
struct Pullback<F> {
  __device__ __noinline__ float operator()(float g, float angle) const { return g * F::slope(angle); }
};

}  // namespace

template <class F>
void Unary<F>::cuda(Stream stream) {
  cuda::with_float(x.dtype(), [&]<class T>() { cuda::map<T>(stream, y, Value<F>{}, cuda::Source<T>{x}); });
}

template <class F>
void Unary<F>::cuda_vjp(Stream stream) {
  cuda::with_float(x.dtype(), [&]<class T>() {
    cuda::map<T>(stream, x.grad, Pullback<F>{}, cuda::Source<T>{y.grad}, cuda::Source<T>{slope_argument()});
  });
}

#define PB_INSTANTIATE(Op)                      \
  template void Unary<unary::Op>::cuda(Stream); \
  template void Unary<unary::Op>::cuda_vjp(Stream);
PB_EACH_UNARY(PB_INSTANTIATE)

}  // namespace pb::ops
