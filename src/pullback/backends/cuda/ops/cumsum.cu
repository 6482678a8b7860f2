// Long lines are cut into pieces: one launch totals them, the totals are scanned in the same way, and a last launch
// scans each piece from the total before it. Unlike a single-pass scan, this adds in the same order on every run.
#include <pullback/ops/cumsum.h>
#include <pullback/ops/reduce.h>
#include <pullback/backends/cuda/kit/team.cuh>

namespace pb::ops {
namespace {

using namespace cuda;

template <class T>
using Accumulator = std::conditional_t<std::is_integral_v<T>, T, float>;

/// [outer, length, inner]. A warp takes a piece whose elements are neighbours; otherwise one thread does, and its
/// neighbours take the next columns.
struct Lines {
  Index outer, length, inner;
  bool reverse = false;
  Team team{inner == 1 && length >= 16 ? 32 : 1};
  Index piece = team.size == 32 ? 1024 : 128, pieces = ceil_div(length, piece), tasks = outer * pieces * inner;
};

/// `before` and `totals` are [outer, pieces, inner]. Any of the last three arguments may be null.
template <class T, class A = Accumulator<T>>
__global__ void scan_pieces(Lines lines, const T* __restrict__ x, const A* before, T* __restrict__ y, A* totals) {
  const Index task = lines.team.index();
  if (task >= lines.tasks) return;
  const int lanes = lines.team.size, lane = lines.team.rank();
  const Index line = task / lines.inner / lines.pieces, first = task / lines.inner % lines.pieces * lines.piece;
  const Index last = std::min(first + lines.piece, lines.length), column = task % lines.inner;
  const A offset = before && first > 0 ? before[task - lines.inner] : 0;
  A running = 0;
  for (Index i = first + lane; i - lane < last; i += lanes) {
    const Index at = (line * lines.length + (lines.reverse ? lines.length - 1 - i : i)) * lines.inner + column;
    A value = i < last ? convert<A>(x[at]) : 0;
    for (int distance = 1; distance < lanes; distance *= 2) {
      const A earlier = __shfl_up_sync(~0U, value, distance);
      if (lane >= distance) value += earlier;
    }
    value += running;
    if (y && i < last) y[at] = convert<T>(offset + value);
    running = lanes > 1 ? __shfl_sync(~0U, value, 31) : value;
  }
  if (totals && lane == 0) totals[task] = running;
}

template <class T>
void scan(Stream stream, T* y, const T* x, const Lines& lines) {
  using A = Accumulator<T>;
  const Grid grid = lines.team.grid(lines.tasks);
  Buffer before;
  if (lines.pieces > 1) {
    const Buffer totals = empty({lines.tasks}, {dtype_of<A>(), Device::cuda});
    before = empty(totals.shape(), totals.options());
    launch(scan_pieces<T>, grid, stream, lines, x, nullptr, nullptr, totals.data<A>());
    scan<A>(stream, before.data<A>(), totals.data<A>(), {lines.outer, lines.pieces, lines.inner});
  }
  launch(scan_pieces<T>, grid, stream, lines, x, before.data<A>(), y, nullptr);
}

}  // namespace

void Cumsum::cuda(Stream stream) {
  const Reduction r(x.shape(), {axis});
  const Tensor terms = x.dtype() == y.dtype() ? x : x.copy(y.options());
  with_type<float, BFloat16, Index>(
      y.dtype(), [&]<class T>() { scan(stream, y.data<T>(), terms.data<T>(), {r.outer, r.length, r.inner, reverse}); });
}

}  // namespace pb::ops
