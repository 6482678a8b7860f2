#include <pullback/backends/cpu/eigen.h>
#include <pullback/backends/cpu/gemm.h>

namespace pb::cpu {
namespace {

template <class T, int Order>
using Operand = Eigen::Map<const Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Order>, 0, Eigen::OuterStride<>>;

/// Eigen needs one of the last two axes to be contiguous.
Tensor with_unit_stride(const Tensor& x) { return x.stride(-1) == 1 || x.stride(-2) == 1 ? x : x.copy(); }

/// The start of the matrix with row-major number `index` among the leading axes.
Index batch_offset(const Tensor& x, Index index) {
  Index offset = 0;
  for (int axis = x.rank() - 3; axis >= 0; --axis) {
    offset += index % x.shape()[axis] * x.strides()[axis];
    index /= x.shape()[axis];
  }
  return offset;
}

/// Calls `f` with the `rows` x `cols` block of matrix `index` that starts at (row, col).
template <class T, class F>
void with_block(const Tensor& x, Index index, Index row, Index col, Index rows, Index cols, const F& f) {
  const T* first = x.data<T>() + batch_offset(x, index) + row * x.stride(-2) + col * x.stride(-1);
  if (x.stride(-1) == 1) {
    f(Operand<T, Eigen::RowMajor>(first, rows, cols, Eigen::OuterStride<>(x.stride(-2))));
  } else {
    f(Operand<T, Eigen::ColMajor>(first, rows, cols, Eigen::OuterStride<>(x.stride(-1))));
  }
}

/// Each task owns a tile of c and all of its sum, so the result does not depend on the number of threads.
template <class T>
void multiply(const Buffer& c, const Tensor& a, const Tensor& b, bool accumulate) {
  const Index m = c.size(-2), n = c.size(-1), k = a.size(-1), batch = c.numel() / (m * n);
  // Large tiles repack their operands less often; small ones keep more threads busy.
  Index tile_m = std::min<Index>(m, 512), tile_n = std::min<Index>(n, 512);
  const auto tasks = [&] { return batch * ceil_div(m, tile_m) * ceil_div(n, tile_n); };
  while (tasks() < 16 && std::max(tile_m, tile_n) >= 128 && tile_m * tile_n * k > (1 << 20)) {
    Index& longer = tile_m >= tile_n ? tile_m : tile_n;
    longer = round_up(ceil_div(longer, 2), 8);
  }
  const Index across = ceil_div(n, tile_n), down = ceil_div(m, tile_m);

  parallel_for(tasks(), ceil_div(1 << 18, tile_m * tile_n * k), [&](Index begin, Index end) {
    for (Index task = begin; task < end; ++task) {
      const Index index = task / (across * down), row = task / across % down * tile_m, col = task % across * tile_n;
      const Index rows = std::min(tile_m, m - row), cols = std::min(tile_n, n - col);
      Eigen::Map<Matrix<T>, 0, Eigen::OuterStride<>> tile(c.data<T>() + (index * m + row) * n + col, rows, cols,
                                                          Eigen::OuterStride<>(n));
      if (!accumulate) tile.setZero();
      with_block<T>(a, index, row, 0, rows, k, [&](const auto& left) {
        with_block<T>(b, index, 0, col, k, cols, [&](const auto& right) { tile.noalias() += left * right; });
      });
    }
  });
}

}  // namespace

void gemm(const Buffer& c, const Tensor& a, const Tensor& b, bool accumulate) {
  if (c.numel() == 0) return;
  if (a.size(-1) == 0) return accumulate ? void() : backend(Device::cpu).fill(c, 0);
  with_real(c.dtype(), [&]<class T>() { multiply<T>(c, with_unit_stride(a), with_unit_stride(b), accumulate); });
}

}  // namespace pb::cpu
