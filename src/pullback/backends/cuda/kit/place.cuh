// The two ends of a copy: a tile in shared memory, and its place in a tensor.
#pragma once

#include <pullback/backends/cuda/kit/sync.cuh>

namespace pb::cuda::PB_PATH {

/// Hopper's copy engine and tensor cores swizzle by address, so a tile starts where their pattern does.
template <int Rows, int Cols>
struct alignas(on_hopper ? 1024 : 128) Tile : SharedTile<Rows, Cols> {};

/// Where a tile starts in a [B, T, H, D] tensor.
struct Place {
  int batch, token, head;
  int column = 0;  ///< A multiple of 64.
};

}  // namespace pb::cuda::PB_PATH
