// What a `Communicator` needs of MPI and of NCCL.
#pragma once

#include <pullback/core/tensor.h>

namespace pb::detail {

/// Exchanges of dense tensors on one device, in place. The caller keeps a tensor alive until `wait` returns.
class Collectives : Pinned {
 public:
  virtual ~Collectives() = default;
  /// The library and its version.
  virtual std::string name() const = 0;
  /// Of fp64, fp32 or int64.
  virtual void start_sum(const Tensor& tensor) = 0;
  /// From rank 0.
  virtual void start_broadcast(const Tensor& tensor) = 0;
  virtual void wait() = 0;
  /// Ends the connection, together with the other ranks.
  virtual void close() = 0;

  /// `wait` calls this again and again while it waits. If it throws, the exchanges are given up.
  std::function<void()> watch = [] {};
};

class Mpi : public Collectives {
 public:
  virtual int rank() const = 0;
  virtual int size() const = 0;
  /// The processors that this process may run on, each divided among the ranks that may run on it.
  virtual double share_of_processors() = 0;
  virtual void abort(int status) = 0;
};

/// `launcher` is "Open MPI" or "MPICH" if the job was started by one of theirs, and otherwise empty.
std::unique_ptr<Mpi> connect_mpi(std::string_view launcher);
/// Only in a CUDA build. Each rank must have a GPU of its own.
std::unique_ptr<Collectives> connect_nccl(Mpi& mpi);

}  // namespace pb::detail
