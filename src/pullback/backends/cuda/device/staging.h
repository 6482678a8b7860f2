// Pinned host memory for transfers that do not wait for the GPU.
#pragma once

#include <pullback/backends/cuda/device/event.h>
#include <pullback/core/caching_allocator.h>

#include <deque>

namespace pb::cuda {

class Staging {
 public:
  /// Pinning more than this costs more than waiting does.
  static constexpr Index largest = Index{8} << 20;

  struct Transfer {
    std::shared_ptr<void> buffer;
    std::shared_ptr<CudaEvent> done;
  };

  Staging();
  /// Has `queue` put a copy from or to a pinned buffer on the stream. The buffer lives at least until that is done.
  Transfer run(Stream stream, Index bytes, const std::function<void(void* buffer)>& queue);

 private:
  std::mutex mutex_;
  CachingAllocator pinned_;
  std::deque<std::pair<Transfer, Index>> in_flight_;
  Index bytes_in_flight_ = 0;
};

}  // namespace pb::cuda
