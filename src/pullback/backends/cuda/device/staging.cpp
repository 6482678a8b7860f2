#include <pullback/backends/cuda/device/staging.h>

namespace pb::cuda {
namespace {

class PinnedAllocator final : public Allocator {
 public:
  void* allocate(Index bytes) override {
    void* data = nullptr;
    check(cudaMallocHost(&data, static_cast<std::size_t>(bytes)), "pinning host memory");
    return data;
  }
  void release(void* data, Index /*bytes*/) noexcept override { cudaFreeHost(data); }
};

}  // namespace

Staging::Staging() : pinned_(std::make_shared<PinnedAllocator>()) {}

Staging::Transfer Staging::run(Stream stream, Index bytes, const std::function<void(void*)>& queue) {
  const std::lock_guard lock(mutex_);
  while (!in_flight_.empty()) {
    const auto& [oldest, size] = in_flight_.front();
    if (bytes_in_flight_ < 4 * largest && !oldest.done->reached()) break;
    oldest.done->wait();
    bytes_in_flight_ -= size;
    in_flight_.pop_front();
  }
  Transfer transfer;
  transfer.buffer.reset(pinned_.allocate(bytes), [this, bytes](void* data) { pinned_.release(data, bytes); });
  queue(transfer.buffer.get());
  transfer.done = std::make_shared<CudaEvent>(stream, false);
  in_flight_.emplace_back(transfer, bytes);
  bytes_in_flight_ += bytes;
  return transfer;
}

}  // namespace pb::cuda
