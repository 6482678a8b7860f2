// The CPU as a device. All its work is done by the time a call returns.
#include <pullback/backends/cpu/map.h>
#include <unistd.h>

#include <bit>
#include <chrono>
#include <cmath>
#include <fstream>
#include <new>
#include <thread>

namespace pb {
namespace cpu {
namespace {

class HostAllocator final : public Allocator {
 public:
  // Eigen's sums peel elements up to an aligned address, so repeatable results need repeatable alignment.
  static constexpr std::uintptr_t alignment = 64;

#ifdef PB_SANITIZE  // no padding, in which a stray access would go unseen
  void* allocate(Index bytes) override {
    void* data = nullptr;
    return posix_memalign(&data, alignment, static_cast<std::size_t>(bytes)) == 0 ? data : nullptr;
  }
  void release(void* data, Index /*bytes*/) noexcept override { std::free(data); }
#else
  // malloc has a fast path that its aligned forms lack. The byte before the data says how far back the block starts.
  void* allocate(Index bytes) override {
    auto* block = static_cast<std::uint8_t*>(std::malloc(static_cast<std::size_t>(bytes) + alignment));
    if (block == nullptr) return nullptr;
    const std::uintptr_t padding = alignment - reinterpret_cast<std::uintptr_t>(block) % alignment;
    block[padding - 1] = static_cast<std::uint8_t>(padding);
    return block + padding;
  }
  void release(void* data, Index /*bytes*/) noexcept override {
    auto* bytes = static_cast<std::uint8_t*>(data);
    std::free(bytes - bytes[-1]);
  }
#endif
};

class HostEvent final : public Event {
 public:
  double ms_since(const Event& start) const override {
    return std::chrono::duration<double, std::milli>(time_ - dynamic_cast<const HostEvent&>(start).time_).count();
  }

 private:
  std::chrono::steady_clock::time_point time_ = std::chrono::steady_clock::now();
};

/// The machine's memory, or its container's share.
Index usable_memory() {
  const Index physical = Index{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGE_SIZE);
  Index limit = 0;
  return std::ifstream("/sys/fs/cgroup/memory.max") >> limit ? std::min(limit, physical) : physical;
}

/// Sums a piece at a time in T, so that any mix of dtypes needs only one loop for each.
template <class T>
void add_in(const Tensor& to, std::span<const Tensor> terms) {
  constexpr Index piece = 1024;
  parallel_for(to.numel(), light_grain, [&](Index begin, Index end) {
    for (Index first = begin; first < end; first += piece) {
      const Index count = std::min(piece, end - first);
      T total[piece];
      std::fill_n(total, count, T{0});
      for (const Tensor& term : terms) {
        with_type<double, float, BFloat16>(term.dtype(), [&]<class From>() {
          const From* from = term.data<From>() + first;
          for (Index i = 0; i < count; ++i) total[i] += convert<T>(from[i]);
        });
      }
      with_type<double, float, BFloat16>(to.dtype(), [&]<class To>() {
        std::transform(total, total + count, static_cast<To*>(to.address()) + first, convert<To, T>);
      });
    }
  });
}

/// Does the usual case of `convert` from fp32 to an integer faster, and leaves all else to it.
template <class To>
struct Converter {
  auto operator()(auto x) const { return x; }

  /// It has no branch, so that its loop is vectorised. What is out of range is converted as 0, and then replaced.
  To operator()(float x) const
    requires std::is_same_v<To, std::int32_t>
  {
    const auto bits = std::bit_cast<To>(x), size = bits & INT32_MAX;
    const To fits = -To{size < std::bit_cast<To>(0x1p31F)}, is_number = -To{size <= std::bit_cast<To>(HUGE_VALF)};
    return static_cast<To>(std::bit_cast<float>(bits & fits)) | ((INT32_MAX ^ (bits >> 31)) & ~fits & is_number);
  }
  To operator()(float x) const
    requires std::is_same_v<To, std::int64_t>
  {
    if (std::abs(x) < 0x1p63F) [[likely]]
      return static_cast<To>(x);
    return convert<To>(x);
  }
};

class CpuBackend final : public Backend {
 public:
  const DeviceInfo& info() const override { return info_; }
  std::shared_ptr<Allocator> allocator() override { return allocator_; }
  Stream stream() override { return nullptr; }
  std::unique_ptr<Event> record() override { return std::make_unique<HostEvent>(); }
  void synchronize() override {}

  void copy(const Tensor& to, const Tensor& from) override { copy_or_fill(to, from, 0); }
  void fill(const Tensor& to, double value) override { copy_or_fill(to, {}, value); }

  void add(const Tensor& to, std::span<const Tensor> terms) override {
    to.dtype() == DType::fp64 ? add_in<double>(to, terms) : add_in<float>(to, terms);
  }

  void upload(void* to, const void* host, Index bytes) override {
    std::memcpy(to, host, static_cast<std::size_t>(bytes));
  }

  std::function<void(void*)> download(const void* from, Index bytes) override {
    const auto* first = static_cast<const std::byte*>(from);
    return [copy = std::vector(first, first + bytes)](void* host) { std::memcpy(host, copy.data(), copy.size()); };
  }

 private:
  static void copy_or_fill(const Tensor& to, const Tensor& from, double value) {
    with_any_type(to.dtype(), [&]<class To>() {
      if (!from.defined()) return map<To>(to, [constant = convert<To>(value)] { return constant; });
      // Bools are converted as the bytes 0 and 1, whose loops are vectorised.
      const Tensor source =
          from.dtype() == DType::boolean ? from.reinterpreted(DType::uint8, from.shape(), from.strides()) : from;
      with_type<double, float, BFloat16, std::int64_t, std::int32_t, std::uint8_t>(
          source.dtype(), [&]<class From>() { map<To>(to, Converter<To>{}, Source<From>{source}); });
    });
  }

  DeviceInfo info_{
      .name = "CPU", .processors = static_cast<int>(std::thread::hardware_concurrency()), .memory = usable_memory()};
  std::shared_ptr<Allocator> allocator_ = std::make_shared<HostAllocator>();
};

}  // namespace
}  // namespace cpu

Backend& detail::cpu_backend() {
  static Backend* const instance = new cpu::CpuBackend;  // never destroyed: global tensors may outlive main
  return *instance;
}

}  // namespace pb
