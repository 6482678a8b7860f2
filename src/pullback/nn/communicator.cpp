#include <pullback/backends/collectives.h>
#include <pullback/config.h>
#include <pullback/core/graph.h>
#include <pullback/core/settings.h>
#include <pullback/nn/communicator.h>
#include <pullback/nn/launcher.h>

#include <atomic>
#include <cstdlib>

namespace pb {

struct Communicator::Job {
  detail::Collectives& engine(Device device) {
    require(!has_left, "communicator: this rank has left the job");
    if (device == Device::cpu) return *mpi;
#if PB_WITH_CUDA
    if (!nccl) {
      nccl = detail::connect_nccl(*mpi);
      nccl->watch = mpi->watch;
    }
#endif
    require<InputError>(nccl != nullptr, "cuda is not available: ", why_no_cuda());
    return *nccl;
  }

  /// Keeps the tensor's memory from being reused before `wait`, even if its owner unwinds.
  void start(void (detail::Collectives::*exchange)(const Tensor&), const Tensor& tensor) {
    require(!is_capturing(), "communicator: an exchange cannot be captured in a graph");
    detail::Collectives& carrier = engine(tensor.device());
    tensor.storage().note_write({"an exchange between ranks"});
    in_flight.push_back(tensor.detached());
    attempt([&] { (carrier.*exchange)(tensor); });
  }

  void attempt(const std::function<void()>& exchange) {
    try {
      mpi->watch();
      exchange();
    } catch (const Error& error) {
      try {
        if (nccl) nccl->watch = [] { fail("given up"); };
        if (nccl) nccl->wait();  // ends the kernels that wait for other ranks
      } catch (const Error&) {   // NOLINT(bugprone-empty-catch): the first error is the cause
      }
      throw JobLost(error.what());
    }
  }

  std::unique_ptr<detail::Mpi> mpi;
  std::unique_ptr<detail::Collectives> nccl;
  std::vector<Tensor> in_flight;
  bool has_left = false;
  std::function<bool()> has_ended;
};

Communicator Communicator::join(std::function<bool()> has_ended) {
  const std::optional<detail::Launch> launch = detail::find_launch([](const char* name) { return std::getenv(name); });
  if (!launch) return {};
  static std::atomic_flag joined;
  require(!joined.test_and_set(), "communicator: a process joins its job once; copy the first communicator");

  // Before MPI starts, since that may start CUDA.
  detail::expected_gpu();  // which must not take this choice for the user's
  constexpr const char* visible = "CUDA_VISIBLE_DEVICES";
  setenv(visible, detail::choose_gpu(std::getenv(visible), launch->local_rank).c_str(), 1);

  Communicator world;
  world.job_ = std::make_shared<Job>(Job{detail::connect_mpi(launch->mpi)});
  Job& job = *world.job_;
  job.has_ended = std::move(has_ended);
  if (job.has_ended) job.mpi->watch = [&job] { require(!job.has_ended(), "the launcher has ended the job"); };
  require<InputError>(launch->ranks == 0 || launch->ranks == world.size(), "the launcher started ", launch->ranks,
                      " ranks, but MPI sees ", world.size(),
                      "\n  give srun --mpi=pmix for Open MPI or --mpi=pmi2 for MPICH, or use mpirun");
  const auto share = static_cast<int>(world.job_->mpi->share_of_processors() + 1e-6);
  if (std::getenv("OMP_NUM_THREADS") == nullptr) set_cpu_threads(std::clamp(share, 1, cpu_threads()));
  return world;
}

int Communicator::rank() const { return job_ ? job_->mpi->rank() : 0; }
int Communicator::size() const { return job_ ? job_->mpi->size() : 1; }
std::string Communicator::engine(Device device) const { return job_ ? job_->engine(device).name() : ""; }

void Communicator::start_sum(const Tensor& tensor) const {
  const DType dtype = tensor.dtype();
  require(tensor.is_dense() && (dtype == DType::fp64 || dtype == DType::fp32 || dtype == DType::int64),
          "communicator: a sum takes a dense tensor of fp64, fp32 or int64, got ",
          tensor.is_dense() ? "" : "a strided ", tensor);
  if (job_ && tensor.numel() > 0) job_->start(&detail::Collectives::start_sum, tensor);
}

void Communicator::wait() const {
  if (!job_ || job_->in_flight.empty()) return;
  job_->attempt([&] {
    job_->mpi->wait();
    if (job_->nccl) job_->nccl->wait();
  });
  job_->in_flight.clear();
}

double Communicator::sum(double value) const {
  if (!job_) return value;
  const Tensor total = full({}, value, {DType::fp64});
  start_sum(total);
  wait();
  return total.item();
}

void Communicator::broadcast(const Tensor& tensor) const {
  if (!tensor.is_dense()) {
    const Tensor dense = tensor.detached().copy();
    broadcast(dense);
    return assign(tensor.detached(), dense);
  }
  if (job_ && tensor.numel() > 0) job_->start(&detail::Collectives::start_broadcast, tensor);
  wait();
}

std::string Communicator::broadcast(std::string bytes) const {
  bytes.resize(static_cast<std::size_t>(sum(rank() == 0 ? static_cast<double>(bytes.size()) : 0)));
  if (job_ && !bytes.empty()) broadcast(borrow(bytes.data(), {std::ssize(bytes)}, {DType::uint8}));
  return bytes;
}

void Communicator::require_running() const {
  if (job_) job_->attempt([] {});
}

void Communicator::leave() const {
  if (!job_ || job_->has_left) return;
  sum(0);  // a rank that fails in its last work can still abort the others
  if (job_->nccl) job_->nccl->close();
  job_->has_left = true;
  job_->mpi->close();
}

void Communicator::abort(int status) const {
  if (!job_ || job_->has_left) return;
  if (job_->has_ended && job_->has_ended()) std::_Exit(status);  // MPI would wait for the launcher
  job_->mpi->abort(status);
}

}  // namespace pb
