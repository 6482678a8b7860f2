// Tensor maps that end where the padding of packed sequences begins, so that TMA reads zeros in its place. Only the
// device knows where that is, so a small kernel shortens copies of the maps, in global memory.
#pragma once

#include <pullback/backends/attention_mask.h>
#include <pullback/backends/cuda/kit/tensor_map_sm90.h>

#include <pullback/backends/cuda/launch.cuh>

namespace pb::cuda::sm90 {

/// Calls `f(map, its tokens)` for a `HeadMap`, or for each one of a struct that lists its maps in `parts`.
template <class Maps, class F>
__device__ __forceinline__ void for_each_map(const Maps& maps, const F& f) {
  if constexpr (requires { maps.map; }) {
    f(&maps.map, maps.tokens);
  } else {
    maps.parts([&](const auto& part) { for_each_map(part, f); });
  }
}

template <class Maps>
struct ShortenedMaps {
  Maps maps;
  alignas(128) uint4 zeros[8];  ///< One token of one panel.
};

/// The axes of a map are those of `encode_tiles`: columns, tokens, panels, heads and batch.
template <int Dimension>
__device__ void resize(const CUtensorMap* map, int size) {
  asm volatile("tensormap.replace.tile.global_dim.global.b1024.b32 [%0], %1, %2;" ::"l"(__cvta_generic_to_global(map)),
               "n"(Dimension), "r"(size)
               : "memory");
}

/// One warp.
template <class Maps>
__global__ void shorten_maps(const __grid_constant__ Maps whole, AttentionMask mask, ShortenedMaps<Maps>* to) {
  const int tokens = mask.real_rows();
  for (unsigned i = threadIdx.x; i < sizeof(Maps) / sizeof(uint4); i += blockDim.x) {
    reinterpret_cast<uint4*>(&to->maps)[i] = reinterpret_cast<const uint4*>(&whole)[i];
  }
  if (threadIdx.x < std::size(to->zeros)) to->zeros[threadIdx.x] = {};
  __syncwarp();
  if (threadIdx.x > 0) return;
  for_each_map(to->maps, [&](const CUtensorMap* map, int whole_tokens) {
    resize<1>(map, std::clamp(tokens, 1, whole_tokens));
    if (tokens > 0) return;
    resize<0>(map, 64);  // an axis cannot be empty, so the map is pointed at zeros
    resize<2>(map, 1);
    resize<3>(map, 1);
    asm volatile(
        "tensormap.replace.tile.global_address.global.b1024.b64 [%0], %1;" ::"l"(__cvta_generic_to_global(map)),
        "l"(to->zeros)
        : "memory");
  });
  asm volatile("fence.proxy.tensormap::generic.release.gpu;" ::: "memory");
}

/// Part of a `__grid_constant__` parameter.
template <class Maps>
struct UnpaddedMaps {
  /// `workspace` must live until the kernel that takes the maps has been launched.
  UnpaddedMaps(Stream stream, const Maps& maps, const AttentionMask& mask, Buffer& workspace) : whole(maps) {
    if (!mask.sequences) return;
    constexpr Index size = sizeof(ShortenedMaps<Maps>), alignment = alignof(ShortenedMaps<Maps>);
    workspace = empty({size + alignment}, {DType::uint8, Device::cuda});
    auto* start = workspace.data<std::uint8_t>();
    auto* to = reinterpret_cast<ShortenedMaps<Maps>*>(start + -reinterpret_cast<std::uintptr_t>(start) % alignment);
    launch(shorten_maps<Maps>, {1, 32}, stream, whole, mask, to);
    shortened = &to->maps;
  }

  /// For the thread that loads tiles.
  __device__ __forceinline__ const Maps& acquire() const {
    if (!shortened) return whole;
    for_each_map(*shortened, [](const CUtensorMap* map, int /*tokens*/) {
      asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(map) : "memory");
    });
    return *shortened;
  }

  Maps whole;
  const Maps* shortened = nullptr;
};

}  // namespace pb::cuda::sm90
