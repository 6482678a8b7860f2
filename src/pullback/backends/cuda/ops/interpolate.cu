// A thread takes one output in the forward pass. In the VJP it takes one input and visits the outputs that read it, so
// it needs no atomics.
#include <pullback/ops/interpolate.h>

#include <pullback/backends/cuda/launch.cuh>

namespace pb::ops {
namespace {

template <class T>
__global__ void resample(const T* x, T* y, Index count, Resampling down, Resampling across) {
  const Index at = cuda::thread_index(), line = at / across.outputs;
  if (at >= count) return;
  const auto row = down.blend<float>(line % down.outputs), column = across.blend<float>(at % across.outputs);
  x += line / down.outputs * down.inputs * across.inputs;
  y[at] = down.blends ? convert<T>(Resampling::blended(x, across.inputs, row, column))
                      : x[row.first * across.inputs + column.first];
}

/// The sum of `term(output)` over the outputs that read `input`, each times its weight there.
template <class Term>
__device__ float weighted_sum(const Resampling& axis, Index input, const Term& term) {
  const Index last = axis.outputs_below(input + 1);
  float total = 0;
  for (Index output = axis.outputs_below(axis.blends ? input - 1 : input); output < last; ++output) {
    const auto blend = axis.blend<float>(output);
    total += (blend.first == input ? 1 - blend.share : blend.share) * term(output);
  }
  return total;
}

template <class T>
__global__ void collect_readers(const T* dy, T* dx, Index count, Resampling down, Resampling across) {
  const Index at = cuda::thread_index(), line = at / across.inputs;
  if (at >= count) return;
  dy += line / down.inputs * down.outputs * across.outputs;
  dx[at] = convert<T>(weighted_sum(down, line % down.inputs, [&](Index i) {
    return weighted_sum(across, at % across.inputs,
                        [&](Index j) { return convert<float>(dy[i * across.outputs + j]); });
  }));
}

}  // namespace

void Interpolate::cuda(Stream stream) {
  cuda::with_float(x.dtype(), [&]<class T>() {
    cuda::launch(resample<T>, cuda::per_item(y.numel()), stream, x.data<T>(), y.data<T>(), y.numel(), down(), across());
  });
}

void Interpolate::cuda_vjp(Stream stream) {
  cuda::with_float(x.dtype(), [&]<class T>() {
    cuda::launch(collect_readers<T>, cuda::per_item(x.numel()), stream, y.grad.data<T>(), x.grad.data<T>(), x.numel(),
                 down(), across());
  });
}

}  // namespace pb::ops
