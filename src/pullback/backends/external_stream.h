// Working on a stream that the host orders by itself, as the bindings do. Internal.
#pragma once

#include <pullback/core/device.h>

namespace pb::detail {

/// Queues this thread's GPU work on `stream` until the scope ends. Unlike a `StreamScope`, it joins no other stream, so
/// it costs no events and the host may be capturing. In return, every tensor that it touches must be ready on that
/// stream, and new ones must come from an `AllocatorScope` that reuses memory in its order.
class ExternalStream : Pinned {
 public:
  static constexpr int any_gpu = -1;

  /// The first GPU that is used becomes the process's, and any other is an `InputError`.
  ExternalStream(int gpu, Stream stream);
  ~ExternalStream();  // NOLINT(performance-trivially-destructible): only in a build without CUDA

  /// This thread's, or null.
  static const ExternalStream* current();

  int gpu() const { return gpu_; }
  Stream stream() const { return stream_; }
  bool is_captured() const;
  /// A cache for this stream alone. It is not for a capture, whose memory must stay reserved for the replays.
  std::shared_ptr<Allocator> cache() const;

 private:
  void leave() noexcept;

  Stream stream_;
  const ExternalStream* outer_ = current();
  int gpu_, host_gpu_ = 0, host_capture_mode_ = 0;
};

}  // namespace pb::detail
