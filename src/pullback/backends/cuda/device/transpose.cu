// A block moves a tile of 64 x 64 elements through shared memory, so that it both reads and writes whole lines. Each
// side moves packs of 16 bytes if its rows allow, and single elements if not.
#include <pullback/backends/cuda/device/primitives.h>
#include <pullback/backends/joint_layout.h>

#include <pullback/backends/cuda/launch.cuh>
#include <pullback/backends/cuda/pack.cuh>

namespace pb::cuda {
namespace {

constexpr int tile_side = 64, transposing_threads = 256;

/// Matrices of 16-bit elements, with contiguous rows of `length`.
struct Matrices {
  std::uint16_t* data;
  Index length, row_stride, matrix_stride;
  bool packed = reinterpret_cast<std::uintptr_t>(data) % 16 == 0 && (length | row_stride | matrix_stride) % 8 == 0;
  Index tiles = ceil_div(length, tile_side);

  __device__ std::uint16_t* at(Index matrix, Index row, Index column) const {
    return data + matrix * matrix_stride + row * row_stride + column;
  }
};

/// Calls `f(row, column)` for this thread's runs of N elements in a tile.
template <int N, class F>
__device__ void for_own_runs(const F& f) {
  constexpr int in_row = tile_side / N;
#pragma unroll
  for (int row = 0; row < tile_side; row += transposing_threads / in_row)
    f(row + static_cast<int>(threadIdx.x) / in_row, static_cast<int>(threadIdx.x) % in_row * N);
}

__global__ void __launch_bounds__(transposing_threads) transpose_tiles(Matrices to, Matrices from) {
  __shared__ std::uint32_t pairs[tile_side][tile_side / 2 + 1];  // the spare word spreads a column over the banks
  const auto cell = [&](int row, int column) -> auto& { return reinterpret_cast<std::uint16_t*>(pairs[row])[column]; };
  const Index block = blockIdx.x, matrix = block / (from.tiles * to.tiles);
  const Index left = block % from.tiles * tile_side, top = block / from.tiles % to.tiles * tile_side;
  const int rows = static_cast<int>(std::min(to.length - top, Index{tile_side}));
  const int columns = static_cast<int>(std::min(from.length - left, Index{tile_side}));

  if (from.packed) {
    for_own_runs<8>([&](int row, int column) {
      Pack<std::uint32_t> pack{};
      if (row < rows && column < columns)
        pack = pack.load(reinterpret_cast<const std::uint32_t*>(from.at(matrix, top + row, left + column)));
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[row][column / 2 + i] = pack[i];
    });
  } else {
    for_own_runs<1>([&](int row, int column) {
      cell(row, column) = row < rows && column < columns ? __ldg(from.at(matrix, top + row, left + column)) : 0;
    });
  }
  __syncthreads();
  if (to.packed) {
    for_own_runs<8>([&](int column, int row) {
      Pack<std::uint32_t> pack;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pack[i] = cell(row + 2 * i, column) | std::uint32_t{cell(row + 2 * i + 1, column)} << 16;
      if (row < rows && column < columns) store_whole(to.at(matrix, left + column, top + row), pack);
    });
  } else {
    for_own_runs<1>([&](int column, int row) {
      if (row < rows && column < columns) *to.at(matrix, left + column, top + row) = cell(row, column);
    });
  }
}

}  // namespace

bool try_transpose(Stream stream, const Tensor& to, const Tensor& from) {
  if (to.dtype() != DType::bf16 || from.dtype() != DType::bf16) return false;
  const JointLayout<2> layout(std::array{&to, &from});
  const Shape& shape = layout.shape;
  if (shape.rank() != 2 && shape.rank() != 3) return false;
  const int written = layout.strides[0][-1] == 1 ? -1 : -2, read = -3 - written;
  if (layout.strides[0][written] != 1 || layout.strides[1][read] != 1) return false;
  // Tiles that are mostly empty are slower than a plain copy.
  if (std::min<Index>(shape[-1], tile_side) * std::min<Index>(shape[-2], tile_side) < 512) return false;

  const auto matrices = [&](const Tensor& tensor, const Shape& strides, int along) {
    return Matrices{static_cast<std::uint16_t*>(tensor.address()), shape[along], strides[-3 - along],
                    shape.rank() == 3 ? strides[0] : 0};
  };
  const Matrices target = matrices(to, layout.strides[0], written), source = matrices(from, layout.strides[1], read);
  const Index tiles = (shape.rank() == 3 ? shape[0] : 1) * target.tiles * source.tiles;
  launch(transpose_tiles, {tiles, transposing_threads}, stream, target, source);
  return true;
}

}  // namespace pb::cuda
