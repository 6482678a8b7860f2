// The GPU as a device: one stream, the memory cached for it, and the faults that its kernels report.
#include <fmt/format.h>
#include <pullback/backends/cuda/primitives.h>
#include <pullback/backends/cuda/staging.h>

#include <atomic>
#include <cstdlib>

namespace pb {
namespace cuda {
namespace {

class DriverAllocator final : public Allocator {
 public:
  void* allocate(Index bytes) override {
    void* data = nullptr;
    const cudaError_t status = cudaMalloc(&data, static_cast<std::size_t>(bytes));
    if (status == cudaErrorMemoryAllocation) return cudaGetLastError(), nullptr;
    check(status, "allocating memory");
    return data;
  }
  // This waits for the GPU. It fails only if the context is gone, as at exit, and the memory with it.
  void release(void* data, Index /*bytes*/) noexcept override { cudaFree(data); }
};

/// With PULLBACK_NO_CACHE=1 each tensor is an allocation of its own, whose bounds compute-sanitizer can see.
std::shared_ptr<Allocator> make_allocator() {
  const char* no_cache = std::getenv("PULLBACK_NO_CACHE");
  std::shared_ptr<Allocator> driver = std::make_shared<DriverAllocator>();
  if (no_cache != nullptr && std::string_view(no_cache) == "1") return driver;
  return std::make_shared<CachingAllocator>(driver);
}

class CudaBackend final : public Backend {
 public:
  CudaBackend() {
    require<InputError>(has_cuda(), "cuda is not available: ", why_no_cuda());
    cudaDeviceProp card{};
    check(cudaGetDeviceProperties(&card, 0), "opening the GPU");
    info_ = {card.name, card.multiProcessorCount, card.major * 10 + card.minor, static_cast<Index>(card.totalGlobalMem),
             card.l2CacheSize};
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "opening the GPU");
    check(cudaMalloc(reinterpret_cast<void**>(&claimed_), sizeof(int)), "opening the GPU");
    check(cudaHostAlloc(reinterpret_cast<void**>(&record_), sizeof(FaultRecord), cudaHostAllocMapped),
          "opening the GPU");
    clear_fault();
  }

  const DeviceInfo& info() const override { return info_; }
  std::shared_ptr<Allocator> allocator() override { return allocator_; }
  Stream stream() override { return stream_; }
  std::unique_ptr<Event> record() override { return std::make_unique<CudaEvent>(stream_, true); }
  Fault fault(const char* message) const { return {claimed_, record_, message}; }

  void synchronize() override {
    check(cudaStreamSynchronize(stream_), "running queued work");
    throw_fault();
  }

  void copy(const Tensor& to, const Tensor& from) override { cuda::copy(stream_, to, from); }
  void fill(const Tensor& to, double value) override { cuda::fill(stream_, to, value); }
  void add(const Tensor& to, std::span<const Tensor> terms) override { cuda::add(stream_, to, terms); }

  void upload(void* to, const void* host, Index bytes) override {
    if (bytes > Staging::largest) {
      queue_copy(to, host, bytes);
      return check(cudaStreamSynchronize(stream_), "copying to the GPU");
    }
    staging_.run(stream_, bytes, [&](void* buffer) {
      std::memcpy(buffer, host, static_cast<std::size_t>(bytes));
      queue_copy(to, buffer, bytes);
    });
  }

  std::function<void(void*)> download(const void* from, Index bytes) override {
    Staging::Transfer transfer;
    if (bytes > Staging::largest) {
      transfer.buffer = std::shared_ptr<std::byte[]>(new std::byte[static_cast<std::size_t>(bytes)]);
      queue_copy(transfer.buffer.get(), from, bytes);
      transfer.done = std::make_shared<CudaEvent>(stream_, false);
      transfer.done->wait();
    } else {
      transfer = staging_.run(stream_, bytes, [&](void* buffer) { queue_copy(buffer, from, bytes); });
    }
    return [this, transfer, bytes](void* host) {
      transfer.done->wait();
      throw_fault();
      std::memcpy(host, transfer.buffer.get(), static_cast<std::size_t>(bytes));
    };
  }

 private:
  void queue_copy(void* to, const void* from, Index bytes) {
    check(cudaMemcpyAsync(to, from, static_cast<std::size_t>(bytes), cudaMemcpyDefault, stream_), "copying");
  }

  void clear_fault() {
    record_->message = nullptr;
    check(cudaMemsetAsync(claimed_, 0, sizeof(int), stream_), "clearing a fault");
  }

  void throw_fault() {
    const std::lock_guard lock(fault_mutex_);
    const char* message = std::atomic_ref(record_->message).load(std::memory_order_acquire);
    if (message == nullptr) return;
    const std::string filled = fmt::format(fmt::runtime(message), record_->value, record_->limit);
    clear_fault();
    fail(filled, "\n  found on the GPU after the call returned; PULLBACK_DEBUG=1 shows the place");
  }

  DeviceInfo info_;
  Stream stream_ = nullptr;
  std::shared_ptr<Allocator> allocator_ = make_allocator();
  Staging staging_;
  std::mutex fault_mutex_;
  int* claimed_ = nullptr;
  FaultRecord* record_ = nullptr;
};

CudaBackend& instance() {
  static auto* const backend = new CudaBackend;  // never destroyed: global tensors may outlive main
  return *backend;
}

}  // namespace

Fault fault(const char* message) { return instance().fault(message); }

}  // namespace cuda

Backend& detail::cuda_backend() { return cuda::instance(); }

}  // namespace pb
