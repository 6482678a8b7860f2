#include <pullback/backends/rounding.h>

#include <pullback/backends/cuda/map.cuh>

namespace pb::ops {

void FakeQuantize::cuda(Stream stream) {
  const Tensor bounds = largest();
  cuda::with_float(x.dtype(), [&]<class T>() {
    cuda::map<T>(stream, y, detail::Rounder{value}, cuda::Source<T>{x}, cuda::Source<T>{bounds});
  });
}

}  // namespace pb::ops
