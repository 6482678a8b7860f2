#include <cudaTypedefs.h>
#include <pullback/backends/cuda/kit/tensor_map_sm90.h>
#include <pullback/backends/cuda/runtime.h>
#include <pullback/backends/heads.h>

namespace pb::cuda {
namespace {

/// Found through the runtime, so that the program starts on a machine with no driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
        "looking for cuTensorMapEncodeTiled");
#else
  check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault),
        "looking for cuTensorMapEncodeTiled");
#endif
  require(function != nullptr, "the NVIDIA driver lacks cuTensorMapEncodeTiled; PULLBACK_KERNELS=sm80 does without");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

}  // namespace

bool is_mappable(const Tensor& heads) {
  const auto advances = [&](int axis) { return heads.size(axis) == 1 || heads.stride(axis) > 0; };
  return has_aligned_heads(heads) && advances(0) && advances(1) && advances(2);
}

CUtensorMap sm90::encode_tiles(const Tensor& heads, int rows, int cols, bool by_panel) {
  static const auto encode = find_encoder();
  // The driver needs a context on this thread, which the runtime binds only when it needs one itself.
  int device = 0;
  check(cudaGetDevice(&device), "binding a context");
  check(cudaSetDevice(device), "binding a context");
  require(heads.rank() == 4 && (by_panel || heads.size(3) * size_of(heads.dtype()) % (2 * Index{cols}) == 0) &&
              is_mappable(heads),
          "the copy engine cannot cut ", heads, " into tiles of ", cols, " columns");

  // A swizzled box is at most 128 bytes wide, so the channels are split into panels, which are an axis of their own.
  const auto size = [&](int axis) { return static_cast<cuuint64_t>(heads.size(axis)); };
  const auto bytes = [&](int axis) {
    return static_cast<cuuint64_t>(size(axis) == 1 ? 16 : heads.stride(axis) * size_of(heads.dtype()));
  };
  const auto panels = static_cast<cuuint32_t>(by_panel ? 1 : cols / 64);
  const cuuint64_t columns = size(3) * size_of(heads.dtype()) / 2, width = by_panel ? columns : 64;
  const std::array<cuuint64_t, 5> sizes{width, size(1), columns / width, size(2), size(0)};
  const std::array<cuuint64_t, 4> strides{bytes(1), 128, bytes(2), bytes(0)};
  const std::array<cuuint32_t, 5> box{64, static_cast<cuuint32_t>(rows), panels, 1, 1}, steps{1, 1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, sizes.size(), heads.address(), sizes.data(), strides.data(),
             box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(status == CUDA_SUCCESS, "CUDA failed with error ", static_cast<int>(status), " while mapping ", heads,
          " with strides ", heads.strides());
  return map;
}

}  // namespace pb::cuda
