// The library's stream and those that the host lends, each in a slot with its own caching allocator.
//
// A cache hands a freed block straight to the next tensor, which is safe because its stream runs the old user's work
// first. If other streams used the block too, its own stream is made to wait for them before it is freed.
//
// A lent stream may be destroyed once its scopes have ended. So on closing, a slot hands its history to slot 0, which
// stands in for it from then on; and on opening, a slot waits for slot 0, so it can serve any stream.
#pragma once

#include <pullback/backends/cuda/runtime.h>
#include <pullback/core/caching_allocator.h>

#include <mutex>
#include <optional>
#include <vector>

namespace pb::cuda {

/// The index of the process's GPU: the one that was current when the backend opened, if it has.
std::optional<int> opened_gpu();
/// Throws if another GPU is current. CUDA allocates and launches on the current one, and a new thread starts on GPU 0.
void require_opened_gpu();

/// Whether work queued on `stream` would join, or ruin, a capture.
bool is_captured(Stream stream);
/// Whether this thread's work is being captured, by a `Graph` or by the host on an `ExternalStream`.
bool is_recorded();

class StreamPool {
 public:
  StreamPool();

  /// Of this thread's slot.
  Stream stream() const { return at(detail::current_lane).stream; }
  const std::shared_ptr<Allocator>& allocator() const { return at(detail::current_lane).allocator; }

  /// See `Backend`, whose lanes these slots are.
  int open(Stream stream);
  void close(int slot, int next) noexcept;
  void wait_for(int slot, std::uint64_t others) noexcept;
  void drain(int slot) noexcept;
  void release_cache();

  /// A cache that belongs to no slot. `release_cache` trims it too.
  std::shared_ptr<CachingAllocator> new_cache();

 private:
  struct Slot {
    Stream stream = nullptr;
    std::shared_ptr<Allocator> allocator;
    int scopes = 0;
    cudaEvent_t drained = nullptr;  // made beforehand, since a thread that frees a tensor may be on another GPU
  };

  const Slot& at(int slot) const { return slots_[static_cast<std::size_t>(slot)]; }
  Stream stream_of(int slot) const { return at(at(slot).scopes > 0 ? slot : 0).stream; }
  cudaError_t order(Stream earlier, Stream later) const noexcept;

  std::mutex mutex_;
  std::shared_ptr<Allocator> driver_;
  std::array<Slot, 64> slots_;
  std::vector<std::weak_ptr<Allocator>> other_caches_;
  cudaEvent_t event_ = nullptr;  // a wait takes the event's state at that moment, so one serves them all
};

}  // namespace pb::cuda
