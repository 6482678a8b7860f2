#include <pullback/backends/cuda/runtime.h>

#include <algorithm>
#include <map>
#include <mutex>

namespace pb {
namespace {

// The answer is kept, and the host may yet select any GPU, so one that is new enough will do.
std::string find_obstacle() {
  int count = 0, driver = 0, newest = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) return "no NVIDIA driver is installed";
  if (driver / 1000 < CUDART_VERSION / 1000) {
    return text("the NVIDIA driver is for CUDA ", driver / 1000, ", and this build needs ", CUDART_VERSION / 1000);
  }
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) return cudaGetErrorString(status);
  if (count == 0) return "no GPU was found";
  for (int gpu = 0; gpu < count; ++gpu) {
    int major = 0, minor = 0;
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, gpu);
    cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, gpu);
    newest = std::max(newest, 10 * major + minor);
  }
  return newest < 80 ? text("the newest GPU is sm_", newest, ", and pullback needs sm_80 or later") : "";
}

const char* remedy_for(cudaError_t status) {
  switch (status) {
    case cudaErrorInitializationError: return "\n  CUDA does not survive fork(): in a child, call exec first";
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorUnsupportedPtxVersion: return "\n  build again with this GPU in CMAKE_CUDA_ARCHITECTURES";
    case cudaErrorAssert:
    case cudaErrorHardwareStackError:
    case cudaErrorIllegalAddress:
    case cudaErrorIllegalInstruction:
    case cudaErrorInvalidAddressSpace:
    case cudaErrorInvalidPc:
    case cudaErrorLaunchFailure:
    case cudaErrorLaunchTimeout:
    case cudaErrorMisalignedAddress: return "\n  this process cannot use the GPU again; PULLBACK_DEBUG=1 shows the op";
    default: return "";
  }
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
  const std::string message = text("CUDA failed while ", doing, ": ", cudaGetErrorString(status), remedy_for(status));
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
