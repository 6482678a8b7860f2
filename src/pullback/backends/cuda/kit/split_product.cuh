// Products whose left operand keeps 16 bits of precision, as the sum of two bf16 terms.
#pragma once

#include <pullback/backends/cuda/kit/product.cuh>

namespace pb::cuda::PB_PATH {

template <int Cols>
struct Split {
  Fragments<Cols> high, low;
};

template <int Cols>
__device__ __forceinline__ Split<Cols> split(const WarpTile<16, Cols>& tile) {
  const Fragments<Cols> high = rounded(tile);
  return {high, remainder(tile, high)};
}

/// Starts c += a b, or c = a b unless `add`, which must be a constant once loops are unrolled. `finish` counts this as
/// two products. On sm80 both share each load of b.
template <int N, int K, int TileRows, bool Transposed>
__device__ __forceinline__ void start_split(WarpTile<16, N>& c, Split<K>& a, View<K, N, TileRows, Transposed> b,
                                            bool add = true) {
#ifdef PB_SM90
  add ? start_adding(c, a.high, b) : start_product(c, a.high, b);
  start_adding(c, a.low, b);
#else
  if (!add) c = {};
  const detail::Blocks<false, TileRows, !Transposed> blocks(b.transposed(), 0);
#pragma unroll
  for (int k = 0; k < K / 16; ++k) {
    const Fragments<16> high = a.high.template cols<16>(16 * k), low = a.low.template cols<16>(16 * k);
#pragma unroll
    for (int n = 0; n < N / 16; ++n) {
      std::uint32_t right[4];
      blocks.load(right, n, k);
      cuda::detail::multiply_add(c, n, high.at, right);
      cuda::detail::multiply_add(c, n, low.at, right);
    }
  }
#endif
}

/// c += a b^T for one warp's registers, on either path. Only the product of the two remainders is left out.
__device__ __forceinline__ void add_product(WarpTile<16, 16>& c, const Split<16>& a, const Split<16>& b) {
  const auto add = [&](const Fragments<16>& left, const std::uint32_t(&right)[4]) {
    cuda::detail::multiply_add(c, 0, left.at, {right[0], right[2], right[1], right[3]});
  };
  add(a.high, b.low.at[0]);
  add(a.low, b.high.at[0]);
  add(a.high, b.high.at[0]);
}

}  // namespace pb::cuda::PB_PATH
