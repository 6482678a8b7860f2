// MPI, with the types of the header that the build found and the functions of a library that is loaded on demand.
#include <pullback/backends/collectives.h>

#ifdef PB_MPI_FOLDER

#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include <mpi.h>
#include <pullback/backends/shared_library.h>
#include <sched.h>

#define PB_MPI(function, ...) check(library_.find<decltype(&(function))>(#function)(__VA_ARGS__), #function)

#ifdef OPEN_MPI
// Its constants are the addresses of variables in the library.
#undef OMPI_PREDEFINED_GLOBAL
#define OMPI_PREDEFINED_GLOBAL(type, variable) library_.find<type>(#variable)
#endif

namespace pb::detail {
namespace {

#ifdef OPEN_MPI
constexpr const char* family = "Open MPI";
constexpr std::array files{"libmpi.so.40", PB_MPI_FOLDER "/libmpi.so.40"};
#else
constexpr const char* family = "MPICH";
constexpr std::array files{"libmpi.so.12", "libmpich.so.12", PB_MPI_FOLDER "/libmpi.so.12"};
#endif

class LoadedMpi final : public Mpi {
 public:
  LoadedMpi() {
    int provided = 0;
    PB_MPI(MPI_Initialized, &started_by_host_);
    if (started_by_host_ == 0) PB_MPI(MPI_Init_thread, nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
    PB_MPI(MPI_Comm_dup, MPI_COMM_WORLD, &world_);  // so that the host's own messages cannot mix with these
    PB_MPI(MPI_Comm_set_errhandler, world_, MPI_ERRORS_RETURN);
    PB_MPI(MPI_Comm_rank, world_, &rank_);
    PB_MPI(MPI_Comm_size, world_, &size_);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  std::string name() const override { return text("MPI (", family, ')'); }

  double share_of_processors() override {
    cpu_set_t own;
    if (sched_getaffinity(0, sizeof own, &own) != 0) CPU_ZERO(&own);
    std::array<int, CPU_SETSIZE> users{};
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) users[cpu] = CPU_ISSET(cpu, &own) ? 1 : 0;
    MPI_Comm machine{};
    PB_MPI(MPI_Comm_split_type, world_, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine);
    PB_MPI(MPI_Allreduce, MPI_IN_PLACE, users.data(), CPU_SETSIZE, MPI_INT, MPI_SUM, machine);
    PB_MPI(MPI_Comm_free, &machine);
    double share = 0;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) share += CPU_ISSET(cpu, &own) ? 1.0 / users[cpu] : 0;
    return share;
  }

  void start_sum(const Tensor& tensor) override {
    const DType dtype = tensor.dtype();
    MPI_Datatype type = dtype == DType::fp64 ? MPI_DOUBLE : dtype == DType::fp32 ? MPI_FLOAT : MPI_INT64_T;
    in_pieces(tensor, size_of(dtype), [&](void* data, int count, MPI_Request* request) {
      PB_MPI(MPI_Iallreduce, MPI_IN_PLACE, data, count, type, MPI_SUM, world_, request);
    });
    // Most MPIs move data only while they are being called.
    int done = 0;
    PB_MPI(MPI_Testall, static_cast<int>(requests_.size()), requests_.data(), &done, MPI_STATUSES_IGNORE);
  }

  void start_broadcast(const Tensor& tensor) override {
    in_pieces(tensor, 1, [&](void* data, int count, MPI_Request* request) {
      PB_MPI(MPI_Ibcast, data, count, MPI_BYTE, 0, world_, request);
    });
  }

  void wait() override {
    std::vector<MPI_Request> requests = std::exchange(requests_, {});
    for (int done = 0; done == 0;) {
      PB_MPI(MPI_Testall, static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE);
      if (done == 0) watch();
    }
  }

  void close() override {
    PB_MPI(MPI_Comm_free, &world_);
    if (started_by_host_ == 0) PB_MPI(MPI_Finalize, );
  }

  void abort(int status) override { PB_MPI(MPI_Abort, MPI_COMM_WORLD, status); }

 private:
  /// MPI counts with `int`.
  void in_pieces(const Tensor& tensor, Index item_bytes, const std::function<void(void*, int, MPI_Request*)>& start) {
    constexpr Index most_bytes = Index{1} << 30;
    for (Index first = 0; first < tensor.bytes(); first += most_bytes) {
      start(static_cast<std::byte*>(tensor.address()) + first,
            static_cast<int>(std::min(most_bytes, tensor.bytes() - first) / item_bytes), &requests_.emplace_back());
    }
  }

  void check(int status, const char* function) const {
    if (status == MPI_SUCCESS) return;
    std::array<char, MPI_MAX_ERROR_STRING> reason{};
    int length = 0;
    library_.find<decltype(&MPI_Error_string)>("MPI_Error_string")(status, reason.data(), &length);
    fail(function, " failed: ", reason.data());
  }

  SharedLibrary library_{family, "PULLBACK_MPI_LIBRARY", {files.begin(), files.end()}};
  MPI_Comm world_{};
  int rank_ = 0, size_ = 1, started_by_host_ = 0;
  std::vector<MPI_Request> requests_;
};

}  // namespace

std::unique_ptr<Mpi> connect_mpi(std::string_view launcher) {
  require<InputError>(launcher.empty() || launcher == family, "this job was started by the launcher of ", launcher,
                      ", but pullback was built for ", family, "\n  use the mpirun of ", family,
                      ", or build again with -DMPI_CXX_COMPILER set to the mpicxx of ", launcher);
  return std::make_unique<LoadedMpi>();
}

}  // namespace pb::detail

#else

std::unique_ptr<pb::detail::Mpi> pb::detail::connect_mpi(std::string_view /*launcher*/) {
  fail<InputError>(
      "this process is one rank of a job, but pullback was built without MPI"
      "\n  install MPI's headers (libopenmpi-dev on Debian), and build again with PULLBACK_MPI on");
}

#endif
