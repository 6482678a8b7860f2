// The second argument of __launch_bounds__, which caps a kernel's registers.
#pragma once

namespace pb::cuda {

/// The blocks that must fit a multiprocessor. Code for sm_100 and later takes more registers, so it may need fewer.
constexpr int blocks_to_fit([[maybe_unused]] int usual, [[maybe_unused]] int from_sm100) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
  return from_sm100;
#else
  return usual;
#endif
}

}  // namespace pb::cuda
