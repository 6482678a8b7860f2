#include <fmt/format.h>
#include <pullback/core/storage.h>

#include <atomic>

namespace pb {
namespace {

struct Ledger {
  std::atomic<Index> live, peak, limit;
};

Ledger& ledger(Device device) {
  static constinit std::array<Ledger, 2> ledgers{};
  return ledgers[static_cast<std::size_t>(device)];
}

// A plain pointer, since tensors are also made after this thread's objects have been destroyed.
const std::shared_ptr<Allocator>*& scoped_allocator(Device device) {
  static thread_local std::array<const std::shared_ptr<Allocator>*, 2> allocators{};
  return allocators[static_cast<std::size_t>(device)];
}

std::string in_units(Index bytes) {
  if (bytes < Index{1} << 20) return text(bytes, " bytes");
  const double mib = static_cast<double>(bytes) / (1 << 20);
  return mib < 1024 ? fmt::format("{:.1f} MiB", mib) : fmt::format("{:.2f} GiB", mib / 1024);
}

}  // namespace

Storage::Storage(Index bytes, Device device) : bytes_(bytes), device_(device) {
  Backend& owner = backend(device);
  if (bytes == 0) return;
  allocator_ = scoped_allocator(device) ? *scoped_allocator(device) : owner.allocator();
  Ledger& account = ledger(device);
  // Linux grants more than it has, and kills the process later; the limit turns that into an error now.
  const Index limit = account.limit > 0 ? account.limit.load() : owner.info().memory;
  if (bytes <= limit - account.live) data_ = static_cast<std::byte*>(allocator_->allocate(bytes));
  if (data_ == nullptr) {
    fail<OutOfMemory>("out of memory on ", device, ": asked for ", in_units(bytes), ", while tensors hold ",
                      in_units(account.live), " and the cache ", in_units(allocator_->cached_bytes()), ", of ",
                      in_units(limit));
  }
  const Index live = account.live += bytes;
  Index peak = account.peak;
  while (peak < live && !account.peak.compare_exchange_weak(peak, live)) {
  }
}

Storage::~Storage() {
  if (data_ == nullptr) return;
  allocator_->release(data_, bytes_);
  ledger(device_).live -= bytes_;
}

AllocatorScope::AllocatorScope(Device device, std::shared_ptr<Allocator> allocator)
    : allocator_(std::move(allocator)), scoped_(scoped_allocator(device), allocator_ ? &allocator_ : nullptr) {}

MemoryStats memory_stats(Device device) { return {ledger(device).live, ledger(device).peak}; }

void reset_peak_memory(Device device) { ledger(device).peak = ledger(device).live.load(); }

void set_memory_limit(Device device, Index bytes) {
  require(bytes >= 0, "set_memory_limit: bytes must not be negative, got ", bytes);
  ledger(device).limit = bytes;
}

}  // namespace pb
