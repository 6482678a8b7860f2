// For compositions of ops that know no padding. Internal.
#pragma once

#include <pullback/ops/arithmetic.h>
#include <pullback/ops/cumsum.h>
#include <pullback/ops/view.h>

namespace pb::detail {

/// x [1, T, H, D] with zeros for the tokens after the last of `cu_seqlens`, if that is defined. So has its gradient.
inline Tensor with_zero_padding(const Tensor& x, const Tensor& cu_seqlens) {
  if (!cu_seqlens.defined()) return x;
  const Tensor numbers = cumsum(ones({x.size(1)}, cu_seqlens.options()), 0);
  return where(reshape(numbers <= slice(cu_seqlens, 0, -1, cu_seqlens.numel()), {x.size(1), 1, 1}), x, 0);
}

}  // namespace pb::detail
