#include <pullback/backends/cuda/runtime.h>

#include <map>
#include <mutex>

namespace pb {
namespace {

std::string find_obstacle() {
  int count = 0, major = 0, minor = 0, driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) return "no NVIDIA driver is installed";
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) return cudaGetErrorString(status);
  if (count == 0) return "no GPU was found";
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, 0);
  return major < 8 ? text("the GPU is sm_", major, minor, ", and pullback needs sm_80 or later") : "";
}

}  // namespace

const std::string& why_no_cuda() {
  static const auto* const reason = new std::string(find_obstacle());
  return *reason;
}

namespace cuda {

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that a later call of the host's does not find it
  const std::string message = text("CUDA failed while ", doing, ": ", cudaGetErrorString(status));
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory(message);
  throw Error(message);
}

void allow_shared_memory(const void* kernel, int bytes) {
  static std::mutex mutex;
  static auto* const allowed = new std::map<const void*, int>;
  const std::lock_guard lock(mutex);
  int& most = (*allowed)[kernel];
  if (bytes <= most) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes), "reserving shared memory");
  most = bytes;
}

}  // namespace cuda
}  // namespace pb
