// `ttt` with its state on chip: one launch each way. The backward of either path takes what the other has kept.
#pragma once

#include <pullback/core/settings.h>
#include <pullback/ops/ttt.h>

namespace pb::cuda {

inline constexpr int ttt_on_chip_size = 64;  ///< The most that d and dh can be. Both are multiples of 8.

template <KernelPath>
void ttt_on_chip(Stream stream, ops::Ttt& op);
template <KernelPath>
void ttt_on_chip_vjp(Stream stream, const ops::Ttt& op);

}  // namespace pb::cuda
