// The memory behind tensors, and its accounting.
#pragma once

#include <pullback/core/device.h>

#include <atomic>

namespace pb {

/// Who last wrote to a storage in place.
struct Writer {
  const char* name = "";  ///< Must outlive the storage: a literal.
  Location where;
  std::uint64_t tape = 0;  ///< The tape that recorded the write, if one did.
};

/// A block of memory, shared by all its views along with one version counter.
class Storage : Pinned {
 public:
  /// Throws `OutOfMemory`, with the sizes asked for and held.
  Storage(Index bytes, Device device);
  /// The host's memory. `owner`, if there is one, is held for as long as the storage lives.
  Storage(void* data, Index bytes, Device device, std::shared_ptr<const void> owner);
  ~Storage();

  /// Taking the address counts as a use by this thread's stream.
  std::byte* data() const {
    if (detail::current_lane != lane_ && device_ == Device::cuda)
      other_lanes_ |= std::uint64_t{1} << detail::current_lane;
    return data_;
  }
  bool is_borrowed() const { return data_ != nullptr && !allocator_; }
  bool overlaps(const Storage& other) const {
    return std::less<>()(data_, other.data_ + other.bytes_) && std::less<>()(other.data_, data_ + bytes_);
  }
  Index bytes() const { return bytes_; }
  /// Storages are numbered in the order of their making.
  std::uint64_t serial() const { return serial_; }
  static std::uint64_t next_serial();
  /// The number of in-place writes so far.
  std::uint32_t version() const { return version_; }
  const Writer& writer() const { return writer_; }
  void note_write(const Writer& writer) {
    ++version_;
    writer_ = writer;
  }

 private:
  std::byte* data_ = nullptr;
  Index bytes_;
  std::shared_ptr<Allocator> allocator_;
  std::shared_ptr<const void> owner_;
  mutable std::atomic<std::uint64_t> other_lanes_ = 0;
  Writer writer_;
  std::uint64_t serial_ = next_serial();
  std::uint32_t version_ = 0;
  int lane_ = detail::current_lane;
  Device device_;
};

/// Takes this thread's new tensors on `device` from `allocator` until the scope ends.
class AllocatorScope {
 public:
  AllocatorScope(Device device, std::shared_ptr<Allocator> allocator);

 private:
  std::shared_ptr<Allocator> allocator_;
  Scoped<const std::shared_ptr<Allocator>*> scoped_;
};

/// Bytes in tensors and workspaces, over all threads. Idle cache and borrowed memory do not count.
struct MemoryStats {
  Index live = 0;
  Index peak = 0;
};

MemoryStats memory_stats(Device device);
void reset_peak_memory(Device device);
/// Caps the bytes in tensors; on the GPU, together with the cache. 0 restores the default, which is all of the
/// device's.
void set_memory_limit(Device device, Index bytes);
Index memory_limit(Device device);
/// Gives cached memory that no tensor uses back to the system. On the GPU this waits for queued work.
inline void release_cached_memory(Device device) { backend(device).release_cache(); }

}  // namespace pb
