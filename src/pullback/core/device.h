// Devices, and the interface that each backend implements.
#pragma once

#include <pullback/core/dtype.h>
#include <pullback/core/scoped.h>

#include <functional>
#include <memory>
#include <span>

struct CUstream_st;

namespace pb {

class Tensor;

/// A process uses one GPU: the one that is current when it first needs one.
enum class Device : std::uint8_t { cpu, cuda };
constexpr auto names_of(Device /*tag*/) { return std::array{"cpu", "cuda"}; }

/// The same type as `cudaStream_t`.
using Stream = CUstream_st*;

/// A source of tensor memory, aligned to at least 16 bytes. `release` may be called from any thread. On the GPU it is
/// called while work on the memory may still be queued, on the stream that was current in `allocate`.
class Allocator {
 public:
  virtual ~Allocator() = default;
  /// Returns null if the memory cannot be had.
  virtual void* allocate(Index bytes) = 0;
  virtual void release(void* data, Index bytes) noexcept = 0;
  /// Bytes held for reuse, which `trim` gives back to the system.
  virtual Index cached_bytes() const { return 0; }
  virtual void trim() {}
};

/// A point in a device's queue of work.
class Event {
 public:
  virtual ~Event() = default;
  /// Waits for this event, and returns the milliseconds since `start`, an earlier event of the same device.
  virtual double ms_since(const Event& start) const = 0;
};

struct DeviceInfo {
  std::string name;
  int processors = 0;  ///< Cores, or multiprocessors.
  int capability = 0;  ///< 90 for sm_90; 0 on the CPU.
  Index memory = 0;    ///< In bytes.
  Index cache = 0;     ///< Bytes of the last cache level; 0 if unknown.
};

/// What the runtime needs of a device before any op exists. Work is queued in order, and may finish later.
/// Nothing here checks its arguments or touches version counters: see `assign` and `fill` in tensor.h.
class Backend {
 public:
  static constexpr std::size_t max_terms = 4;

  virtual ~Backend() = default;
  virtual const DeviceInfo& info() const = 0;
  /// The allocator and the stream of this thread's lane.
  virtual std::shared_ptr<Allocator> allocator() = 0;
  virtual Stream stream() = 0;
  /// Gives idle memory back to the system, in every lane.
  virtual void release_cache() {}
  /// Whether kernels can reach this address.
  virtual bool can_reach(const void* /*address*/) const { return true; }

  /// A lane is a stream with the memory cached for it, numbered from 0, the library's own, to 63. `open_lane` gives one
  /// whose work follows all that this thread has queued; `close_lane` makes the lane `next` follow it.
  virtual int open_lane(Stream /*stream*/) { return 0; }
  virtual void close_lane(int /*lane*/, int /*next*/) noexcept {}
  /// Makes later work in `lane` wait for what is queued in the lanes whose bits are set.
  virtual void wait_for_lanes(int /*lane*/, std::uint64_t /*others*/) noexcept {}
  /// Waits on the host for what is queued in `lane`.
  virtual void drain_lane(int /*lane*/) noexcept {}

  virtual std::unique_ptr<Event> record() = 0;
  /// Waits for all queued work, and throws the first fault that a kernel reported.
  virtual void synchronize() = 0;

  /// Equal shapes, any strides and dtypes, no overlap.
  virtual void copy(const Tensor& to, const Tensor& from) = 0;
  virtual void fill(const Tensor& to, double value) = 0;
  /// Adds up to `max_terms` dense float tensors in at least fp32, in order, and rounds once. `to` may be one of them.
  virtual void add(const Tensor& to, std::span<const Tensor> terms) = 0;
  /// `host` may be reused as soon as this returns.
  virtual void upload(void* to, const void* host, Index bytes) = 0;
  /// Queues a read. Call the result once: it waits for that read alone, fills its argument and throws any fault.
  virtual std::function<void(void* host)> download(const void* from, Index bytes) = 0;
};

/// Throws, with the reason, if the device cannot be used.
Backend& backend(Device device);

/// Why there is no usable GPU; empty if there is one.
const std::string& why_no_cuda();
inline bool has_cuda() { return why_no_cuda().empty(); }
/// The GPU if there is one.
inline Device default_device() { return has_cuda() ? Device::cuda : Device::cpu; }
inline void synchronize(Device device) { backend(device).synchronize(); }

/// Queues this thread's GPU work on the host's stream until the scope ends. That work follows what the thread queued
/// before, and what it queues afterwards follows that, with no wait on the host. A tensor whose `data` was taken in the
/// scope may be dropped at any time: its memory is not reused until the stream is done with it.
class StreamScope : Pinned {
 public:
  explicit StreamScope(Stream stream);
  ~StreamScope();

 private:
  Scoped<int> lane_;
};

/// The stream that this thread's GPU work goes on.
inline Stream current_stream() { return backend(Device::cuda).stream(); }

namespace detail {
// One for all shared objects, even those that hide their symbols.
[[gnu::visibility("default")]] inline constinit thread_local int current_lane = 0;
Backend& cpu_backend();
Backend& cuda_backend();
}  // namespace detail

}  // namespace pb
