#include <pullback/ops/one_hot.h>

#include <pullback/backends/cuda/map.cuh>

namespace pb::ops {
namespace {

template <class T>
__global__ void mark_classes(const std::int32_t* ids, T* y, Index count, Index classes, cuda::Fault bad_id) {
  const Index at = cuda::thread_index();
  if (at >= count) return;
  const Index id = ids[at / classes], k = at % classes;
  if (k == 0 && (id < 0 || id >= classes)) bad_id.report(id, classes);
  y[at] = convert<T>(id == k ? 1.0F : 0.0F);
}

}  // namespace

void OneHot::cuda(Stream stream) {
  cuda::with_element(y.dtype(), [&]<class T>() {
    cuda::launch(mark_classes<T>, cuda::per_item(y.numel()), stream, ids.data<std::int32_t>(), y.data<T>(), y.numel(),
                 classes, cuda::fault("one_hot: ids holds {0}, outside [0, {1})"));
  });
}

}  // namespace pb::ops
