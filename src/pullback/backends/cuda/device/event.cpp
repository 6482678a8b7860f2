#include <pullback/backends/cuda/device/event.h>

namespace pb::cuda {

CudaEvent::CudaEvent(Stream stream, bool timed) {
  check(cudaEventCreateWithFlags(&event_, timed ? cudaEventDefault : cudaEventDisableTiming), "creating an event");
  const cudaError_t status = cudaEventRecord(event_, stream);
  if (status != cudaSuccess) cudaEventDestroy(event_);
  check(status, "recording an event");
}

double CudaEvent::ms_since(const Event& start) const {
  wait();
  float ms = 0;
  check(cudaEventElapsedTime(&ms, dynamic_cast<const CudaEvent&>(start).event_, event_), "timing");
  return ms;
}

}  // namespace pb::cuda
