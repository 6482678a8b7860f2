// The processes of a job, and exchanges between them: through NCCL for tensors on GPUs, and MPI for the rest.
#pragma once

#include <pullback/core/tensor.h>

namespace pb {

/// An exchange failed or was given up, so this rank cannot reach the others any more. Its own tensors are still usable.
class JobLost : public Error {
 public:
  using Error::Error;
};

/// A handle, which serves one thread at a time. All ranks must make the same exchanges in the same order.
class Communicator {
 public:
  /// A process on its own: rank 0 of 1, whose exchanges change nothing.
  Communicator() = default;
  /// Joins the job that `mpirun` or `srun` started; without a launcher, the process stays on its own. Call it once, and
  /// before anything uses CUDA: it narrows `CUDA_VISIBLE_DEVICES` to this rank's GPU. Unless `OMP_NUM_THREADS` is set,
  /// it also shares a machine's processors among its ranks. `has_ended` is asked at each exchange and while one waits;
  /// once it returns true, they throw `JobLost`.
  static Communicator join(std::function<bool()> has_ended = {});

  /// Whether there is a job, even one of a single rank.
  explicit operator bool() const { return job_ != nullptr; }
  int rank() const;
  int size() const;
  /// The library that carries tensors of `device`, such as "NCCL 2.28.3"; empty with no job. The first use of the GPU,
  /// here or below, is an exchange that connects them all.
  std::string engine(Device device) const;

  /// Begins to replace a dense fp64, fp32 or int64 tensor with its sum over the ranks, behind the work queued so far.
  /// Leave it alone until `wait`.
  void start_sum(const Tensor& tensor) const;
  /// Returns when the sums that were begun are complete. So does each call below.
  void wait() const;
  double sum(double value) const;
  /// Overwrites a tensor with rank 0's.
  void broadcast(const Tensor& tensor) const;
  std::string broadcast(std::string bytes) const;

  /// Throws `JobLost` if the job has ended, as the next exchange would: for long work between exchanges.
  void require_running() const;
  /// Every rank's last exchange. A launcher takes a rank that ends without it to have failed.
  void leave() const;
  /// Ends all ranks, this one too, with an exit status. Call it after an error, since the others would wait for ever.
  /// With no job, or after `leave`, it does nothing.
  void abort(int status) const;

 private:
  struct Job;
  std::shared_ptr<Job> job_;
};

}  // namespace pb
