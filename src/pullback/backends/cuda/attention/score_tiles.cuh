// The bias and dropout on a warp's tile of scores, for both tensor-core paths.
#pragma once

#include <pullback/backends/cuda/attention/attention.cuh>
#include <pullback/backends/cuda/kit/tile.cuh>

namespace pb::cuda {

/// What an instance of a kernel can do to the scores. The plain ones have no registers to spare for a bias or dropout.
enum class Edits : std::uint8_t { none, bias, all };

/// Calls `f.operator()<Edits>()` with what the call needs.
void with_edits(const AttentionArguments<BFloat16>& a, const auto& f) {
  if (a.dropout) return f.template operator()<Edits::all>();
  a.bias_by_query.data ? f.template operator()<Edits::bias>() : f.template operator()<Edits::none>();
}

/// Dropout's branch keeps the exponentials from overlapping other work. Only narrow heads feel that, so only they have
/// an instance for a bias alone.
constexpr Edits instance_for(Edits edits, int qk_size) {
  return edits == Edits::bias && qk_size > 64 ? Edits::all : edits;
}

/// Where a warp's tile starts, at multiples of 16. Its rows are keys if `ByKey`, and otherwise queries.
template <bool ByKey, Edits E>
struct ScoreTile {
  enum : bool { edited = E != Edits::none };

  const AttentionArguments<BFloat16>& a;
  int batch, head, row, column;

  __device__ bool drops() const { return E == Edits::all && a.dropout; }

  /// What the product Q K^T is added to.
  template <int Rows, int Cols>
  __device__ __forceinline__ void load_bias(WarpTile<Rows, Cols>& s) const {
    const BiasPlane& bias = ByKey ? a.bias_by_key : a.bias_by_query;
    const float* own[Rows / 8];
#pragma unroll
    for (int r = 0; r < s.lane_rows; ++r) own[r] = bias.row(batch, head, row + s.row(r));
    if (!bias.has_columns) return s.for_each([&](float& x, int r, int /*c*/) { x = __ldg(own[r]); });
    const auto load_row = [&](int r) {
      const auto* pairs = reinterpret_cast<const float2*>(own[r] + column + s.col(0));
#pragma unroll
      for (int c = 0; c < s.lane_cols; c += 2) {
        const float2 pair = __ldg(pairs + 2 * c);
        s.at[r][c] = pair.x, s.at[r][c + 1] = pair.y;
      }
    };
    load_row(0);
    if (bias.last_row == 0) {
      s.for_each([&](float& x, int /*r*/, int c) { x = s.at[0][c]; });
    } else {
#pragma unroll
      for (int r = 1; r < s.lane_rows; ++r) load_row(r);
    }
  }

  /// In the forward, between `rescale` and `weigh`.
  template <int Rows, int Cols>
  __device__ __forceinline__ void drop(WarpTile<Rows, Cols>& s, OnlineSoftmax<4> (&softmax)[Rows / 8]) const {
    for_each_draw<Rows, Cols>([&](bool kept, int r, int c) {
      if (!kept) softmax[r].drop(s.at[r][c], a.scale2);
    });
  }

  /// In the backward: turns dO V^T into M * dO V^T, and negates the weights that are dropped.
  template <int Rows, int Cols>
  __device__ __forceinline__ void drop(WarpTile<Rows, Cols>& p, WarpTile<Rows, Cols>& dp) const {
    for_each_draw<Rows, Cols>([&](bool kept, int r, int c) {
      p.at[r][c] = kept ? p.at[r][c] : -p.at[r][c];
      dp.at[r][c] = kept ? dp.at[r][c] * a.dropout.scale() : 0;
    });
  }

 private:
  /// Calls `f(kept, r, c)`. The draws are a loop of their own, since unrolled they would take the tiles' registers.
  template <int Rows, int Cols, class F>
  __device__ __forceinline__ void for_each_draw(F f) const {
    static_assert(Cols <= 128, "a lane's columns must fit one word");
    if (!drops()) return;
#pragma unroll
    for (int m = 0; m < Rows / 16; ++m) {
      unsigned kept[2] = {};
#pragma unroll 1
      for (int n = Cols / 16 - 1; n >= 0; --n) {
        const int down = row / 16 + m, across = column / 16 + n;
        const RandomBits bits =
            a.dropout.draw(a.flat_head(batch, head), ByKey ? across : down, ByKey ? down : across, lane_index());
#pragma unroll
        for (int i = 3; i >= 0; --i) {
          const std::uint32_t word = ByKey ? ptx::transposed(bits.word[i % 2 * 2 + i / 2]) : bits.word[i];
          kept[i % 2] = kept[i % 2] * 4 + a.dropout.keeps(word, 1) * 2 + a.dropout.keeps(word, 0);
        }
      }
#pragma unroll
      for (int i = 0; i < Cols / 2; ++i) f((kept[i % 2] >> i / 2 & 1) != 0, 2 * m + i % 2, i / 2);
    }
  }
};

}  // namespace pb::cuda
