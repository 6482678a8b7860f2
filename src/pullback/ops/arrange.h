// Functions that number, join and move elements. Each is made of other ops, and differentiable as they are.
#pragma once

#include <pullback/autograd/call.h>

namespace pb {

/// int64, from `start` (or 0) up to, but without, `stop`. For floats, scale it: `arange(10) * 0.1`.
Tensor arange(Index stop, Device device = Device::cpu, Location where = {});
Tensor arange(Index start, Index stop, Index step = 1, Device device = Device::cpu, Location where = {});
/// A fraction would be cut off in silence.
template <class Start, class Stop, class Step = Index>
  requires(std::is_floating_point_v<Start> || std::is_floating_point_v<Stop> || std::is_floating_point_v<Step>)
Tensor arange(Start start, Stop stop, Step step = 1, Device device = Device::cpu) = delete;

/// Joins tensors of one shape along a new axis, which becomes axis `axis` of the result.
Tensor stack(const std::vector<Tensor>& parts, Axis axis = 0, Location where = {});

/// A copy of x with `update` in place of as many entries of `axis`, from `start` on. A negative `start` counts from the
/// end.
Tensor slice_update(const Tensor& x, Axis axis, Index start, const Tensor& update, Location where = {});

/// x with `axis` reversed.
Tensor flip(const Tensor& x, Axis axis, Location where = {});

/// Moves the entries of `axis` on by `shift`. Those that leave at one end come back at the other.
Tensor roll(const Tensor& x, Index shift, Axis axis, Location where = {});

/// Tiles x, `counts[i]` times along axis i. More counts than axes add axes at the front.
Tensor repeat(const Tensor& x, const Shape& counts, Location where = {});

/// Over the last two axes: zeros above the diagonal, or below it. A positive `diagonal` lies above the main one.
Tensor tril(const Tensor& x, Index diagonal = 0, Location where = {});
Tensor triu(const Tensor& x, Index diagonal = 0, Location where = {});

}  // namespace pb
