#include <pullback/backends/cuda/device/stream_pool.h>
#include <pullback/backends/external_stream.h>
#include <pullback/core/capture.h>

#include <algorithm>
#include <list>

namespace pb::detail {
namespace {

using cuda::check;

constinit thread_local const ExternalStream* innermost = nullptr;

int exchange_capture_mode(int wanted) {
  auto mode = static_cast<cudaStreamCaptureMode>(wanted);
  cudaThreadExchangeStreamCaptureMode(&mode);
  return mode;
}

}  // namespace

ExternalStream::ExternalStream(int gpu, Stream stream) : stream_(stream), gpu_(gpu) {
  require<InputError>(has_cuda(), "cuda is not available: ", why_no_cuda());
  check(cudaGetDevice(&host_gpu_), "finding the current GPU");
  const std::optional<int> opened = cuda::opened_gpu();
  if (gpu_ == any_gpu) gpu_ = opened.value_or(host_gpu_);
  const auto require_same = [&](int used) {
    require<InputError>(gpu_ == used, "the tensors are on cuda:", gpu_, ", but pullback already uses cuda:", used,
                        " in this process; run one process for each GPU");
  };
  require_same(opened.value_or(gpu_));
  if (gpu_ != host_gpu_) {
    int count = 0;
    check(cudaGetDeviceCount(&count), "counting the GPUs");
    require<InputError>(gpu_ < count, "there is no cuda:", gpu_, "; the last GPU is cuda:", count - 1);
  }
  check(cudaSetDevice(gpu_), "selecting the GPU");  // on a new thread, this also binds the context
  // Opening the GPU and cuBLASLt allocates, which a capture in any stricter mode forbids.
  host_capture_mode_ = exchange_capture_mode(cudaStreamCaptureModeRelaxed);
  try {
    backend(Device::cuda);
    require_same(cuda::opened_gpu().value_or(gpu_));  // another thread may have been first
  } catch (...) {
    leave();
    throw;
  }
  innermost = this;
}

ExternalStream::~ExternalStream() { leave(); }

void ExternalStream::leave() noexcept {
  innermost = outer_;
  exchange_capture_mode(host_capture_mode_);
  if (gpu_ != host_gpu_) cudaSetDevice(host_gpu_);
}

const ExternalStream* ExternalStream::current() { return innermost; }

bool ExternalStream::is_captured() const { return cuda::is_captured(stream_); }

// A new stream may get a destroyed one's handle, but never its id. Nothing tells us of the destruction, so only the
// caches of the streams that were used last are kept; the others go with their last tensor.
std::shared_ptr<Allocator> ExternalStream::cache() const {
  constexpr std::size_t most_caches = 16;
  using Entry = std::pair<unsigned long long, std::shared_ptr<Allocator>>;
  static std::mutex mutex;
  static auto* const caches = new std::list<Entry>;

  unsigned long long id = 0;
  check(cudaStreamGetId(stream_, &id), "identifying the stream");
  const std::lock_guard lock(mutex);
  if (const auto found = std::ranges::find(*caches, id, &Entry::first); found != caches->end()) {
    caches->splice(caches->begin(), *caches, found);
  } else {
    caches->emplace_front(id, new_cuda_cache());
    if (caches->size() > most_caches) caches->pop_back();
  }
  return caches->front().second;
}

}  // namespace pb::detail
