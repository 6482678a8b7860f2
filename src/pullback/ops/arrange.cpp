#include <pullback/ops/arithmetic.h>
#include <pullback/ops/arrange.h>
#include <pullback/ops/concat.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/cumsum.h>
#include <pullback/ops/detail/checks.h>
#include <pullback/ops/gather.h>
#include <pullback/ops/view.h>

namespace pb {
namespace {

Tensor triangle(bool lower, const Tensor& x, Index diagonal, Location where) {
  require(x.rank() >= 2, lower ? "tril" : "triu", ": x must have at least two axes, got ", x, "\n  called at ", where);
  const Index rows = x.size(-2), cols = x.size(-1), first = std::clamp(diagonal, -rows, cols);
  const Tensor edge = reshape(arange(first, first + rows, 1, x.device(), where), {rows, 1}, where);
  const Tensor column = arange(cols, x.device(), where);
  return call(ops::Where{lower ? column <= edge : column >= edge, x, zeros({}, x.options())}, where).y;
}

}  // namespace

Tensor arange(Index stop, Device device, Location where) { return arange(0, stop, 1, device, where); }

// A running sum, so that nothing is copied from the host.
Tensor arange(Index start, Index stop, Index step, Device device, Location where) {
  constexpr Index most = Index{1} << 52;  // numbers reach the device as doubles
  require(step != 0 && std::min({start, stop, step}) > -most && std::max({start, stop, step}) < most,
          "arange: step must not be 0, and all three numbers must be below 2^52 in size; got start = ", start,
          ", stop = ", stop, " and step = ", step, "\n  called at ", where);
  const Index count = std::max<Index>(step > 0 ? ceil_div(stop - start, step) : ceil_div(start - stop, -step), 0);
  return cumsum(full({count}, static_cast<double>(step), {DType::int64, device}), 0, where) + (start - step);
}

Tensor stack(const std::vector<Tensor>& parts, Axis axis, Location where) {
  require(!parts.empty(), "stack: parts is empty\n  called at ", where);
  const int at = detail::checked_axis("stack", axis, parts[0].rank() + 1, where);
  std::vector<Tensor> layers;
  for (const Tensor& part : parts) {
    require(part.shape() == parts[0].shape(), "stack: the parts must have one shape, got ", parts[0], " and ", part,
            "\n  called at ", where);
    layers.push_back(unsqueeze(part, at, where));
  }
  return concat(layers, at, where);
}

Tensor slice_update(const Tensor& x, Axis axis, Index start, const Tensor& update, Location where) {
  const int at = detail::checked_axis("slice_update", axis, x.rank(), where);
  Shape expected = x.shape();
  if (update.rank() == x.rank()) expected[at] = update.size(at);
  require(update.shape() == expected && update.dtype() == x.dtype(), "slice_update: update must match x, ", x,
          ", in dtype and on every axis but ", at, ", got ", update, "\n  called at ", where);
  const Index first = start < 0 ? start + x.size(at) : start, length = update.size(at);
  require(first >= 0 && first <= x.size(at) - length, "slice_update: ", length, " entries from ", start,
          " do not fit in axis ", at, " of x: ", x, "\n  called at ", where);
  const std::vector<Tensor> parts = split(x, {first, length, x.size(at) - first - length}, at, where);
  return concat({parts[0], update, parts[2]}, at, where);
}

Tensor flip(const Tensor& x, Axis axis, Location where) {
  const int at = detail::checked_axis("flip", axis, x.rank(), where);
  return index_select(x, at, arange(x.size(at) - 1, -1, -1, x.device(), where), where);
}

Tensor roll(const Tensor& x, Index shift, Axis axis, Location where) {
  const int at = detail::checked_axis("roll", axis, x.rank(), where);
  const Index size = x.size(at), wrapped = size > 0 ? (shift % size + size) % size : 0;
  const std::vector<Tensor> parts = split(x, {size - wrapped, wrapped}, at, where);
  return concat({parts[1], parts[0]}, at, where);
}

// One axis at a time, since all at once would need twice the rank.
Tensor repeat(const Tensor& x, const Shape& counts, Location where) {
  require(counts.rank() >= x.rank() && std::ranges::all_of(counts, [](Index count) { return count >= 0; }),
          "repeat: counts must have a number of at least 0 for each axis of x, ", x, ", got ", counts, "\n  called at ",
          where);
  Shape shape = x.shape();
  while (shape.rank() < counts.rank()) shape = Shape{1} + shape;
  Tensor y = x;
  for (int axis = counts.rank() - 1; axis >= 0; --axis) {
    if (counts[axis] == 1) continue;
    const Index before = shape.slice(0, axis).numel(), tile = shape.slice(axis, shape.rank()).numel();
    y = clone(broadcast_to(reshape(y, {before, 1, tile}, where), {before, counts[axis], tile}, where), where);
    shape[axis] = Shape{shape[axis], counts[axis]}.numel();
  }
  return reshape(y.is(x) ? clone(x, where) : y, shape, where);
}

Tensor tril(const Tensor& x, Index diagonal, Location where) { return triangle(true, x, diagonal, where); }

Tensor triu(const Tensor& x, Index diagonal, Location where) { return triangle(false, x, diagonal, where); }

}  // namespace pb
