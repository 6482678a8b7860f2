#include <pullback/check/guard.h>
#include <pullback/core/capture.h>

#include <mutex>

namespace pb {

class MemoryGuard::Banded : public Allocator {
 public:
  struct Damage {
    const void* data;
    Index bytes, offset;
  };

  explicit Banded(Device device) : device_(device) {}

  void* allocate(Index bytes) override {
    const std::scoped_lock lock(mutex_);
    if (released_bytes_ > most_released) inspect();
    const AllocatorScope unguarded(device_, backend(device_).allocator());
    // A NaN in bf16, fp32 and fp64 alike. It varies, so that copying one tensor's band into another's is noticed.
    const std::uint32_t pattern = 0xFFF8FFF8U + 0x10001U * (count_++ % 8);
    const Tensor words = full({(2 * band + bytes) / 4}, static_cast<std::int32_t>(pattern), {DType::int32, device_});
    void* data = static_cast<std::byte*>(words.address()) + band;
    blocks_[data] = {words, bytes, pattern};
    return data;
  }

  /// A released block is kept until its bands have been read.
  void release(void* data, Index bytes) noexcept override {
    const std::scoped_lock lock(mutex_);
    const auto block = blocks_.find(data);
    block->second.released = true;
    released_bytes_ += bytes;
    if (finished_) blocks_.erase(block);
  }

  std::optional<Damage> finish() {
    const std::scoped_lock lock(mutex_);
    finished_ = true;
    inspect();
    return damage_;
  }

 private:
  static constexpr Index band = 1024, most_released = Index{1} << 30;

  struct Block {
    Tensor words;
    Index bytes = 0;
    std::uint32_t pattern = 0;
    bool released = false;
  };

  /// Gathers all bands, so that the device is read once.
  void inspect() {
    const AllocatorScope unguarded(device_, backend(device_).allocator());
    const Shape pair{2, band / 4};
    const Tensor gathered = empty(Shape{std::ssize(blocks_)} + pair, {DType::int32, device_});
    Index offset = 0;
    for (const auto& [data, block] : blocks_) {
      assign(gathered.view(pair, {band / 4, 1}, offset), block.words.view(pair, {(band + block.bytes) / 4, 1}));
      offset += pair.numel();
    }
    const Tensor host = gathered.copy({DType::int32, Device::cpu});
    const auto* bytes = static_cast<const std::uint8_t*>(host.address());
    for (const auto& [data, block] : blocks_) {
      const Index tail = block.bytes % 4;  // of the tensor, in the second band's first word
      for (Index i = 0; i < 2 * band && !damage_; ++i) {
        const bool intact = bytes[i] == ((block.pattern >> (i % 4 * 8)) & 0xFFU) || (i >= band && i < band + tail);
        if (!intact) damage_ = {data, block.bytes, i - band + (i < band ? 0 : block.bytes - tail)};
      }
      bytes += 2 * band;
    }
    std::erase_if(blocks_, [](const auto& entry) { return entry.second.released; });
    released_bytes_ = 0;
  }

  Device device_;
  std::mutex mutex_;
  std::map<const void*, Block> blocks_;
  std::uint32_t count_ = 0;
  Index released_bytes_ = 0;
  bool finished_ = false;
  std::optional<Damage> damage_;
};

MemoryGuard::MemoryGuard(Device device) {
  if (!enabled()) return;
  allocator_ = std::make_shared<Banded>(device);
  scope_.emplace(device, allocator_);
}

bool MemoryGuard::enabled() { return detail::caches_gpu_memory(); }

std::optional<std::string> MemoryGuard::finish(const NamedTensors& known) {
  if (!scope_) return {};
  scope_.reset();
  const auto damage = allocator_->finish();
  if (!damage) return {};
  std::string owner = "a tensor or workspace";
  for (const auto& [name, tensor] : known) {
    if (tensor.storage().data() == damage->data) owner = name;
  }
  return text("a kernel wrote ", damage->offset < 0 ? "before the start of " : "past the end of ", owner, ": at byte ",
              damage->offset, " of a buffer of ", damage->bytes);
}

}  // namespace pb
