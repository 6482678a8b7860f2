// The operands of products that lie in shared memory.
#pragma once

#include <pullback/backends/cuda/kit/fragments.cuh>

namespace pb::cuda::PB_PATH {

/// A [Rows, Cols] matrix that is part of a `Tile` of `TileRows` rows, or of its transpose.
template <int Rows, int Cols, int TileRows, bool Transposed = false>
struct View {
  static constexpr int panel_bytes = TileRows * 128;

  std::uint32_t chunk;  ///< The shared address of the first element, over 16.

  __device__ View<Cols, Rows, TileRows, !Transposed> transposed() const { return {chunk}; }

  /// Cuts must fall on a multiple of 8 of the tile's rows, or of 64 of its columns; 16 or 32 columns may also start at
  /// any multiple of their number.
  template <int Count>
  __device__ View<Count, Cols, TileRows, Transposed> rows(int first) const {
    static_assert(Count <= Rows);
    return {chunk + (Transposed ? first / 64 * (panel_bytes / 16) + (Count < 64 ? first % 64 / 8 : 0) : first * 8)};
  }
  template <int Count>
  __device__ View<Rows, Count, TileRows, Transposed> cols(int first) const {
    return transposed().template rows<Count>(first).transposed();
  }
};

template <int Rows, int Cols>
__device__ View<Rows, Cols, Rows> view(const Tile<Rows, Cols>& tile) {
  return {ptx::shared_address(&tile) / 16};
}

}  // namespace pb::cuda::PB_PATH
