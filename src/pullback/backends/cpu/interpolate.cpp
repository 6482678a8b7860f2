#include <pullback/backends/cpu/parallel.h>
#include <pullback/ops/interpolate.h>

namespace pb::ops {
namespace {

/// Calls `body(offset of its plane in x, offset in y, row's blend, column's blend)` for each output. One thread takes
/// all of a plane, in order.
template <class T, class Body>
void for_each_blend(const Interpolate& op, const Body& body) {
  if (op.y.numel() == 0) return;
  const Resampling down = op.down(), across = op.across();
  std::vector<Resampling::Blend<T>> columns(across.outputs);
  for (Index j = 0; j < across.outputs; ++j) columns[j] = across.blend<T>(j);
  const Index pixels = down.outputs * across.outputs;
  cpu::parallel_for(op.y.numel() / pixels, cpu::row_grain(pixels), [&](Index begin, Index end) {
    for (Index plane = begin, at = begin * pixels; plane < end; ++plane) {
      for (Index i = 0; i < down.outputs; ++i) {
        const Resampling::Blend<T> row = down.blend<T>(i);
        for (const auto& column : columns) body(plane * down.inputs * across.inputs, at++, row, column);
      }
    }
  });
}

}  // namespace

void Interpolate::cpu() {
  with_type<double, float>(x.dtype(), [&]<class T>() {
    for_each_blend<T>(*this, [from = x.data<T>(), to = y.data<T>(), width = x.size(3), blends = down().blends](
                                 Index plane, Index at, const auto& row, const auto& column) {
      const T* pixels = from + plane;
      to[at] = blends ? Resampling::blended(pixels, width, row, column) : pixels[row.first * width + column.first];
    });
  });
}

void Interpolate::cpu_vjp() {
  with_type<double, float>(x.dtype(), [&]<class T>() {
    for_each_blend<T>(*this, [dy = y.grad.data<T>(), dx = x.grad.data<T>(), width = x.size(3), blends = down().blends](
                                 Index plane, Index at, const auto& row, const auto& column) {
      const auto add_to_row = [&](Index i, T g) {
        dx[plane + i * width + column.first] += g * (1 - column.share);
        if (blends) dx[plane + i * width + column.second] += g * column.share;
      };
      add_to_row(row.first, dy[at] * (1 - row.share));
      if (blends) add_to_row(row.second, dy[at] * row.share);
    });
  });
}

}  // namespace pb::ops
