// The GPU as a device: transfers, and the faults that its kernels report.
#include <fmt/format.h>
#include <pullback/backends/cuda/device/primitives.h>
#include <pullback/backends/cuda/device/staging.h>
#include <pullback/backends/cuda/device/stream_pool.h>
#include <pullback/backends/external_stream.h>
#include <pullback/core/capture.h>

#include <atomic>

namespace pb {
namespace cuda {
namespace {

constinit std::atomic<int> gpu = -1;

void refuse_in_capture(const char* doing, const char* remedy) {
  require(!is_recorded(), "cannot ", doing, " while a graph is being captured\n  ", remedy);
}

class CudaBackend final : public Backend {
 public:
  CudaBackend() {
    int index = 0;
    cudaDeviceProp card{};
    check(cudaGetDevice(&index), "opening the GPU");
    check(cudaGetDeviceProperties(&card, index), "opening the GPU");
    require<InputError>(card.major >= 8, "cuda:", index, " is sm_", card.major, card.minor,
                        ", and pullback needs sm_80 or later\n  choose another with CUDA_VISIBLE_DEVICES");
    info_ = {card.name, card.multiProcessorCount, card.major * 10 + card.minor, static_cast<Index>(card.totalGlobalMem),
             card.l2CacheSize};
    check(cudaMalloc(reinterpret_cast<void**>(&claimed_), sizeof(int)), "opening the GPU");
    check(cudaHostAlloc(reinterpret_cast<void**>(&record_), sizeof(FaultRecord), cudaHostAllocMapped),
          "opening the GPU");
    clear_fault();
    check(cudaStreamSynchronize(stream()), "opening the GPU");
    gpu = index;
  }

  const DeviceInfo& info() const override { return info_; }
  std::shared_ptr<Allocator> allocator() override { return streams_.allocator(); }
  Stream stream() override {
    require_opened_gpu();
    return is_capturing() ? detail::capturing_stream() : eager_stream();
  }
  std::shared_ptr<CachingAllocator> new_cache() { return streams_.new_cache(); }
  void release_cache() override { streams_.release_cache(); }

  int open_lane(Stream lent) override {
    refuse_in_capture("open a StreamScope", "replay the graph inside the scope");
    require_opened_gpu();
    return streams_.open(lent);
  }
  void close_lane(int lane, int next) noexcept override { streams_.close(lane, next); }
  void wait_for_lanes(int lane, std::uint64_t others) noexcept override { streams_.wait_for(lane, others); }
  void drain_lane(int lane) noexcept override { streams_.drain(lane); }

  bool can_reach(const void* address) const override {
    cudaPointerAttributes attributes{};
    check(cudaPointerGetAttributes(&attributes, address), "looking up an address");
    return attributes.devicePointer == address && (attributes.type != cudaMemoryTypeDevice || attributes.device == gpu);
  }

  std::unique_ptr<Event> record() override {
    refuse_in_capture("record an event", "time the replay");
    return std::make_unique<CudaEvent>(stream(), true);
  }

  Fault fault(const char* message) const { return {claimed_, record_, message}; }

  void synchronize() override {
    refuse_in_capture("synchronise", "nothing runs until the graph is replayed");
    check(cudaStreamSynchronize(stream()), "running queued work");
    throw_fault();
  }

  void copy(const Tensor& to, const Tensor& from) override {
    use_in_graph(to);
    use_in_graph(from);
    cuda::copy(stream(), to, from);
  }

  void fill(const Tensor& to, double value) override {
    use_in_graph(to);
    cuda::fill(stream(), to, value);
  }

  void add(const Tensor& to, std::span<const Tensor> terms) override {
    use_in_graph(to);
    for (const Tensor& term : terms) use_in_graph(term);
    cuda::add(stream(), to, terms);
  }

  void upload(void* to, const void* host, Index bytes) override {
    refuse_in_capture("copy from the host", "make the tensor beforehand, and assign to it between replays");
    if (bytes > Staging::largest) {
      queue_copy(to, host, bytes);
      return check(cudaStreamSynchronize(stream()), "copying to the GPU");
    }
    staging_.run(stream(), bytes, [&](void* buffer) {
      std::memcpy(buffer, host, static_cast<std::size_t>(bytes));
      queue_copy(to, buffer, bytes);
    });
  }

  std::function<void(void*)> download(const void* from, Index bytes) override {
    refuse_in_capture("read a tensor on the host", "keep the tensor, and read it after a replay");
    Staging::Transfer transfer;
    if (bytes > Staging::largest) {
      transfer.buffer = std::shared_ptr<std::byte[]>(new std::byte[static_cast<std::size_t>(bytes)]);
      queue_copy(transfer.buffer.get(), from, bytes);
      transfer.done = std::make_shared<CudaEvent>(stream(), false);
      transfer.done->wait();
    } else {
      transfer = staging_.run(stream(), bytes, [&](void* buffer) { queue_copy(buffer, from, bytes); });
    }
    return [this, transfer, bytes](void* host) {
      transfer.done->wait();
      throw_fault();
      std::memcpy(host, transfer.buffer.get(), static_cast<std::size_t>(bytes));
    };
  }

 private:
  Stream eager_stream() const {
    const detail::ExternalStream* external = detail::ExternalStream::current();
    return external != nullptr ? external->stream() : streams_.stream();
  }

  void queue_copy(void* to, const void* from, Index bytes) {
    check(cudaMemcpyAsync(to, from, static_cast<std::size_t>(bytes), cudaMemcpyDefault, stream()), "copying");
  }

  void clear_fault() {
    record_->message = nullptr;
    check(cudaMemsetAsync(claimed_, 0, sizeof(int), eager_stream()), "clearing a fault");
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
  StreamPool streams_;
  Staging staging_;
  std::mutex fault_mutex_;
  int* claimed_ = nullptr;
  FaultRecord* record_ = nullptr;
};

CudaBackend& instance() {
  require<InputError>(has_cuda(), "cuda is not available: ", why_no_cuda());
  static auto* const backend = new CudaBackend;  // never destroyed: global tensors may outlive main
  return *backend;
}

}  // namespace

std::optional<int> opened_gpu() { return gpu < 0 ? std::nullopt : std::optional(gpu.load()); }

void require_opened_gpu() {
  int current = 0;
  check(cudaGetDevice(&current), "finding the current GPU");
  const int opened = opened_gpu().value_or(current);
  require(current == opened, "this thread's current GPU is cuda:", current, ", but pullback uses cuda:", opened,
          " in this process\n  call cudaSetDevice on each thread, or set CUDA_VISIBLE_DEVICES");
}

Fault fault(const char* message) { return instance().fault(message); }

}  // namespace cuda

Backend& detail::cuda_backend() { return cuda::instance(); }
std::shared_ptr<CachingAllocator> detail::new_cuda_cache() { return cuda::instance().new_cache(); }

}  // namespace pb
