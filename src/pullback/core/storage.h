// The memory behind tensors, and its accounting.
#pragma once

#include <pullback/core/device.h>
#include <pullback/core/scoped.h>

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
  ~Storage();

  std::byte* data() const { return data_; }
  Index bytes() const { return bytes_; }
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
  Writer writer_;
  std::uint32_t version_ = 0;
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

/// Bytes in tensors and workspaces, over all threads. Idle cache does not count.
struct MemoryStats {
  Index live = 0;
  Index peak = 0;
};

MemoryStats memory_stats(Device device);
void reset_peak_memory(Device device);
/// Caps the live bytes. 0 restores the default, which is all of the device's memory.
void set_memory_limit(Device device, Index bytes);

}  // namespace pb
