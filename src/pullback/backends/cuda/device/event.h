// A point in a stream, to wait for or to time.
#pragma once

#include <pullback/backends/cuda/runtime.h>

namespace pb::cuda {

class CudaEvent final : public Event {
 public:
  /// Marks the end of what is queued now.
  CudaEvent(Stream stream, bool timed);
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;
  ~CudaEvent() override { cudaEventDestroy(event_); }

  bool reached() const { return cudaEventQuery(event_) != cudaErrorNotReady; }
  void wait() const { check(cudaEventSynchronize(event_), "running queued work"); }
  double ms_since(const Event& start) const override;

 private:
  cudaEvent_t event_ = nullptr;
};

}  // namespace pb::cuda
