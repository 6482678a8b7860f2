// NCCL, loaded on demand. It works on a stream of its own, behind what the thread had queued at each call.
#include <pullback/backends/collectives.h>
#include <pullback/backends/cuda/runtime.h>
#include <pullback/backends/shared_library.h>

#include <cstring>
#include <thread>

#if __has_include(<nccl.h>)
#include <nccl.h>
#endif

namespace pb::detail {
namespace {

// The little of NCCL 2's binary interface that is used, so that a build needs no header.
using Comm = void*;
struct UniqueId {
  std::array<char, 128> bytes;
};
constexpr int nccl_sum = 0, nccl_uint8 = 1, nccl_int64 = 4, nccl_fp32 = 7, nccl_fp64 = 8;
#ifdef NCCL_MAJOR
static_assert(sizeof(UniqueId) == sizeof(ncclUniqueId) && ncclSuccess == 0 && nccl_sum == ncclSum &&
              nccl_uint8 == ncclUint8 && nccl_int64 == ncclInt64 && nccl_fp32 == ncclFloat32 &&
              nccl_fp64 == ncclFloat64);
#endif

/// NCCL may hang if two ranks share a GPU. Every rank sees the same table, and so throws the same error.
void require_own_gpus(Mpi& mpi) {
  using Uuid = std::array<Index, 2>;
  std::vector<Uuid> gpus(mpi.size());
  if (has_cuda()) {
    int gpu = 0;
    cudaDeviceProp card{};
    cuda::check(cudaGetDevice(&gpu), "finding the current GPU");
    cuda::check(cudaGetDeviceProperties(&card, gpu), "identifying the GPU");
    std::memcpy(gpus[mpi.rank()].data(), &card.uuid, sizeof(Uuid));
  }
  const Tensor table = borrow(gpus.data(), {mpi.size(), 2}, {DType::int64});
  mpi.start_sum(table);
  mpi.wait();
  constexpr const char* remedy = "\n  start at most one rank for each GPU that is visible, or use --device cpu";
  std::map<Uuid, int> users;
  for (int rank = 0; rank < mpi.size(); ++rank) {
    require<InputError>(gpus[rank] != Uuid{}, "there are more ranks than usable GPUs: rank ", rank, " has none",
                        rank == mpi.rank() ? ": " + why_no_cuda() : "", remedy);
    const auto [user, is_first] = users.emplace(gpus[rank], rank);
    require<InputError>(is_first, "there are more ranks than GPUs: ranks ", user->second, " and ", rank,
                        " would share one", remedy);
  }
}

class Nccl final : public Collectives {
 public:
  explicit Nccl(Mpi& mpi) {
    call("ncclGetVersion", &version_);
    UniqueId id{};
    if (mpi.rank() == 0) call("ncclGetUniqueId", &id);
    const Tensor bytes = borrow(&id, {sizeof id}, {DType::uint8});
    mpi.start_broadcast(bytes);
    mpi.wait();

    // Ahead of backward's kernels, which would otherwise keep every multiprocessor until they end.
    int lowest = 0, highest = 0;
    cuda::check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "starting NCCL");
    cuda::check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, highest), "starting NCCL");
    cuda::check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "starting NCCL");
    call("ncclCommInitRank", &comm_, mpi.size(), id, mpi.rank());
  }

  std::string name() const override {
    return text("NCCL ", version_ / 10000, '.', version_ / 100 % 100, '.', version_ % 100);
  }

  void start_sum(const Tensor& tensor) override {
    const DType dtype = tensor.dtype();
    const int type = dtype == DType::fp64 ? nccl_fp64 : dtype == DType::fp32 ? nccl_fp32 : nccl_int64;
    follow_queued_work();
    call("ncclAllReduce", tensor.address(), tensor.address(), static_cast<std::size_t>(tensor.numel()), type, nccl_sum,
         comm_, stream_);
  }

  void start_broadcast(const Tensor& tensor) override {
    follow_queued_work();
    call("ncclBroadcast", tensor.address(), tensor.address(), static_cast<std::size_t>(tensor.bytes()), nccl_uint8, 0,
         comm_, stream_);
  }

  // After a fault in the network the stream never ends, so the host asks after both in turn.
  void wait() override {
    cudaError_t status = cudaSuccess;
    while ((status = cudaStreamQuery(stream_)) == cudaErrorNotReady) {
      cudaGetLastError();  // so that a later launch does not find it
      throw_late_error();
      try {
        watch();
      } catch (...) {  // its kernels would wait for the other ranks for ever
        if (comm_ != nullptr) call("ncclCommAbort", std::exchange(comm_, nullptr));
        throw;
      }
      std::this_thread::yield();
    }
    cuda::check(status, "waiting for NCCL");
    throw_late_error();
  }

  void close() override {
    if (comm_ != nullptr) call("ncclCommDestroy", std::exchange(comm_, nullptr));
    cudaEventDestroy(event_);
    cudaStreamDestroy(stream_);
  }

 private:
  template <class... Arguments>
  void call(const char* function, Arguments... arguments) const {
    check(library_.find<int (*)(Arguments...)>(function)(arguments...), function);
  }

  void check(int status, const char* what) const {
    if (status == 0) return;
    fail(what, " failed: ", library_.find<const char* (*)(int)>("ncclGetErrorString")(status),
         "\n  NCCL_DEBUG=WARN shows more");
  }

  void follow_queued_work() {
    require(comm_ != nullptr, "NCCL cannot be used after it has failed");
    cuda::check(cudaEventRecord(event_, current_stream()), "queueing an exchange");
    cuda::check(cudaStreamWaitEvent(stream_, event_), "queueing an exchange");
  }

  void throw_late_error() {
    int status = 0;
    if (comm_ != nullptr) call("ncclCommGetAsyncError", comm_, &status);
    if (status != 0) call("ncclCommAbort", std::exchange(comm_, nullptr));
    check(status, "an exchange through NCCL");
  }

  SharedLibrary library_{"NCCL", "PULLBACK_NCCL_LIBRARY", {"libnccl.so.2"}};
  Comm comm_ = nullptr;
  Stream stream_ = nullptr;
  cudaEvent_t event_ = nullptr;
  int version_ = 0;
};

}  // namespace

std::unique_ptr<Collectives> connect_nccl(Mpi& mpi) {
  require_own_gpus(mpi);
  return std::make_unique<Nccl>(mpi);
}

}  // namespace pb::detail
