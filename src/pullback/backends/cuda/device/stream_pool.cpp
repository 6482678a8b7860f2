#include <pullback/backends/cuda/device/stream_pool.h>
#include <pullback/backends/external_stream.h>
#include <pullback/core/capture.h>
#include <pullback/core/storage.h>

#include <algorithm>

namespace pb::cuda {
namespace {

class DriverAllocator final : public Allocator {
 public:
  void* allocate(Index bytes) override {
    require_opened_gpu();
    void* data = nullptr;
    const cudaError_t status = (held_ += bytes) > memory_limit(Device::cuda)
                                   ? cudaErrorMemoryAllocation
                                   : cudaMalloc(&data, static_cast<std::size_t>(bytes));
    if (status == cudaSuccess) return data;
    held_ -= bytes;
    if (status != cudaErrorMemoryAllocation) check(status, "allocating memory");
    cudaGetLastError();
    return nullptr;
  }

  void release(void* data, Index bytes) noexcept override {
    {
      const std::lock_guard lock(mutex_);
      released_.emplace_back(data, bytes);
    }
    trim();
  }

  // cudaFree waits for the GPU, so a capture puts it off. It fails only if the context is gone, as at exit, and the
  // memory with it.
  void trim() override {
    if (is_recorded()) return;
    const std::lock_guard lock(mutex_);
    for (const auto& [data, bytes] : std::exchange(released_, {})) {
      cudaFree(data);
      held_ -= bytes;
    }
  }

 private:
  std::atomic<Index> held_ = 0;
  std::mutex mutex_;
  std::vector<std::pair<void*, Index>> released_;
};

}  // namespace

// The question fails on the default stream while a stream that it waits for is captured.
bool is_captured(Stream stream) {
  cudaStreamCaptureStatus status{};
  if (cudaStreamIsCapturing(stream, &status) == cudaSuccess) return status != cudaStreamCaptureStatusNone;
  return cudaGetLastError() == cudaErrorStreamCaptureImplicit;
}

bool is_recorded() {
  const detail::ExternalStream* external = detail::ExternalStream::current();
  return is_capturing() || (external != nullptr && external->is_captured());
}

StreamPool::StreamPool() : driver_(std::make_shared<DriverAllocator>()) {
  const bool cached = detail::caches_gpu_memory();
  for (Slot& slot : slots_) {
    slot.allocator = cached ? std::make_shared<CachingAllocator>(driver_) : driver_;
    check(cudaEventCreateWithFlags(&slot.drained, cudaEventDisableTiming), "opening the GPU");
  }
  check(cudaStreamCreateWithFlags(&slots_[0].stream, cudaStreamNonBlocking), "opening the GPU");
  check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "opening the GPU");
  slots_[0].scopes = 1;
}

cudaError_t StreamPool::order(Stream earlier, Stream later) const noexcept {
  if (earlier == later) return cudaSuccess;
  const cudaError_t status = cudaEventRecord(event_, earlier);
  return status != cudaSuccess ? status : cudaStreamWaitEvent(later, event_);
}

int StreamPool::open(Stream stream) {
  require(stream != cudaStreamPerThread,
          "StreamScope: cudaStreamPerThread names another stream on each thread; create a stream");
  // Joining a stream outside its capture would ruin the capture.
  require(!is_captured(stream), "StreamScope: the stream is being captured\n  record the work with pb::Graph instead");
  const std::lock_guard lock(mutex_);
  auto* slot = std::ranges::find_if(slots_, [&](const Slot& l) { return l.scopes > 0 && l.stream == stream; });
  if (slot == slots_.end()) slot = std::ranges::find(slots_, 0, &Slot::scopes);
  require(slot != slots_.end(), "StreamScope: at most ", slots_.size() - 1, " streams can be lent at once");
  check(order(stream_of(0), stream), "joining the lent stream");
  check(order(this->stream(), stream), "joining the lent stream");
  if (slot->scopes++ == 0) slot->stream = stream;
  return static_cast<int>(slot - slots_.begin());
}

// Ordering fails only if the context is gone, and the next call that can throw reports that.
void StreamPool::close(int slot, int next) noexcept {
  const std::lock_guard lock(mutex_);
  order(stream_of(slot), stream_of(0));
  if (next != 0) order(stream_of(slot), stream_of(next));
  --slots_[static_cast<std::size_t>(slot)].scopes;
}

void StreamPool::wait_for(int slot, std::uint64_t others) noexcept {
  const std::lock_guard lock(mutex_);
  for (int other = 0; others != 0; ++other, others >>= 1) {
    if ((others & 1) != 0) order(stream_of(other), stream_of(slot));
  }
}

// If another thread records the event meanwhile, that is only a later point in the same slot.
void StreamPool::drain(int slot) noexcept {
  {
    const std::lock_guard lock(mutex_);
    cudaEventRecord(at(slot).drained, stream_of(slot));
  }
  cudaEventSynchronize(at(slot).drained);
}

void StreamPool::release_cache() {
  driver_->trim();
  for (const Slot& slot : slots_) slot.allocator->trim();
  const std::lock_guard lock(mutex_);
  for (const auto& other : other_caches_) {
    if (const auto cache = other.lock()) cache->trim();
  }
}

std::shared_ptr<CachingAllocator> StreamPool::new_cache() {
  auto cache = std::make_shared<CachingAllocator>(driver_);
  const std::lock_guard lock(mutex_);
  std::erase_if(other_caches_, [](const auto& other) { return other.expired(); });
  other_caches_.push_back(cache);
  return cache;
}

}  // namespace pb::cuda
