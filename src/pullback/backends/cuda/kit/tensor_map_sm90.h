// Describing tensors to Hopper's copy engine (TMA).
#pragma once

#include <cuda.h>
#include <pullback/core/tensor.h>

namespace pb::cuda {

/// Whether the copy engine can walk this [B, T, H, D] tensor: its heads are aligned, and no axis is broadcast.
bool is_mappable(const Tensor& heads);
/// The tensor if it is mappable, else a copy.
inline Tensor mappable(const Tensor& heads) { return is_mappable(heads) ? heads : heads.copy(); }

namespace sm90 {

/// The map that cuts a mappable tensor, which is not empty, into tiles of `rows` tokens of one head. If `by_panel`,
/// the head is one panel of any width, of which a box takes 64 columns.
CUtensorMap encode_tiles(const Tensor& heads, int rows, int cols, bool by_panel = false);

/// A kernel's means of moving `Tile<Rows, Cols>` from a [B, T, H, D] tensor, where `Cols` divides D. An fp32 channel
/// counts as two columns. It must lie in a `__grid_constant__` parameter, or in global memory.
template <int Rows, int Cols>
struct TileMap {
  static_assert(Rows <= 256 && Cols % 64 == 0);

  // NOLINTNEXTLINE(google-explicit-constructor): so that a launch can list its tensors
  TileMap(const Tensor& heads) : map(encode_tiles(heads, Rows, Cols)) {}

  CUtensorMap map;
};

/// The same for any D, with zeros past the last channel. Unless `Cols` divides D, each panel takes a copy of its own.
template <int Rows, int Cols>
struct HeadMap {
  // NOLINTNEXTLINE(google-explicit-constructor)
  HeadMap(const Tensor& heads)
      : tokens(static_cast<int>(heads.size(1))),
        is_narrow(heads.cols() * size_of(heads.dtype()) % (2 * Index{Cols}) != 0) {
    map = encode_tiles(heads, Rows, Cols, is_narrow);
  }

  CUtensorMap map;
  int tokens;
  bool is_narrow;
};

}  // namespace sm90
}  // namespace pb::cuda
