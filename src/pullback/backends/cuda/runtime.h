// What host code needs in order to talk to the GPU.
#pragma once

#include <cuda_runtime_api.h>
#include <pullback/core/device.h>

namespace pb::cuda {

/// Throws unless `status` is success.
void check(cudaError_t status, const char* doing);

inline int sm_count() { return backend(Device::cuda).info().processors; }

/// Lets `kernel` use this much dynamic shared memory. Cheap after the first call.
void allow_shared_memory(const void* kernel, int bytes);

struct FaultRecord {
  const char* message;
  Index value, limit;
};

/// A kernel's means of reporting a bad index, which it must then skip. The next synchronisation throws the first
/// report.
struct Fault {
  int* claimed;         // in device memory
  FaultRecord* record;  // in host memory that the GPU can write
  const char* message;

#ifdef __CUDACC__
  __device__ void report(Index value, Index limit) const {
    if (atomicExch(claimed, 1) != 0) return;
    record->value = value;
    record->limit = limit;
    __threadfence_system();
    record->message = message;
  }
#endif
};

/// `message` is a literal that names the op and the argument, with {0} for the value and {1} for the limit:
/// "embedding: ids holds {0}, outside [0, {1})".
Fault fault(const char* message);

}  // namespace pb::cuda
