// `ttt` with its state on chip: one launch each way. The backward of either path takes what the other has kept.
#pragma once

#include <pullback/core/settings.h>
#include <pullback/ops/ttt.h>

namespace pb::cuda {

inline constexpr int ttt_on_chip_size = 64;  ///< The most that d and dh can be.

/// A head below 16 would keep many times more for the backward than it does on the general path.
inline bool ttt_fits_on_chip(DType dtype, Index d, Index dh, Index muon_steps) {
  const auto fits = [](Index width) { return width >= 16 && width <= ttt_on_chip_size && width % 8 == 0; };
  return dtype == DType::bf16 && fits(d) && fits(dh) && muon_steps == 0;
}

template <KernelPath>
void ttt_on_chip(Stream stream, ops::Ttt& op);
template <KernelPath>
void ttt_on_chip_vjp(Stream stream, const ops::Ttt& op);

}  // namespace pb::cuda
