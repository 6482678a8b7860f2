// Flash attention on mma.sync (Dao, "FlashAttention-2"), for bf16.
//
// Its kernels have one form. A block of four warps keeps its rows in shared memory, and streams tiles of columns past
// them. Each warp owns a strip of the rows, so warps exchange nothing, and masks only the tiles that it sees in part.
#pragma once

#include <pullback/backends/cuda/attention/score_tiles.cuh>
#include <pullback/backends/cuda/kit/product.cuh>

namespace pb::cuda::sm80 {

using Arguments = AttentionArguments<BFloat16>;

inline constexpr int threads = group_threads;

/// A tile of heads. Products read only `Channels` of its columns.
template <int Rows, int Channels>
struct HeadTile : Tile<Rows, round_up(Channels, 64)> {
  __device__ auto matrix() const { return view(*this).template cols<Channels>(0); }
  __device__ __forceinline__ void load(const Heads<const BFloat16>& from, Place at, int tokens, int channels) {
    this->template load_async<threads, Channels>(rows_of(from, at.batch, at.head, tokens, channels).from(at.token));
  }
};

/// A kernel's tiles: each warp has `Strip` rows, and meets `Step` columns at a time. A strip of 32 uses every fragment
/// of the columns twice, without which shared memory limits the tensor cores; it is taken wherever the registers allow.
/// For the same reason, wide heads take one stage of many columns, and not two of few, and keep the first `Held`
/// channels of their rows in registers.
template <int Dqk, int Dv, int Strip, int Step, int Stages = 2, int Held = 0>
struct Tiling {
  enum : int { held = Held };
  enum : int { qk_size = Dqk, v_size = Dv, strip = Strip, step = Step, stages = Stages, rows = group_warps * Strip };

  struct Columns {
    HeadTile<Step, Dqk> qk;
    HeadTile<Step, Dv> v;
  };
};

/// One block's view of the mask, and one warp's.
struct Reach {
  int first;        ///< The warp's first row in the tensor.
  TokenRange walk;  ///< The columns that the block visits.
  TokenRange seen_by_any, seen_by_all;
  int columns;  ///< Those before any padding.

  template <class T>
  __device__ static Reach of(const AttentionMask& mask, int block_first) {
    const int first = block_first + warp_index() * T::strip;
    return {first, mask.seen_by_any(block_first, T::rows).aligned(T::step), mask.seen_by_any(first, T::strip),
            mask.seen_by_all(first, T::strip), mask.real_cols()};
  }
};

/// Where the registers are full, each warp's `Reach` waits in shared memory.
struct Reaches {
  Reach of_warp[group_warps];

  __device__ const Reach& keep(const Reach& found) {
    Reach& own = of_warp[warp_index()];
    if (lane_index() == 0) own = found;
    __syncwarp();
    return own;
  }
};

/// A warp's rows.
template <class T>
struct Strip {
  using Scores = WarpTile<T::strip, T::step>;

  const AttentionMask& mask;
  const Reach& reach;
  Fragments<std::max<int>(T::held, 16)> held{};

  /// The warp's first row in the block's tile.
  __device__ static int offset() { return static_cast<int>(ptx::thread_in_block() / 32) * T::strip; }

  /// Once the copy of `rows` has been started. The whole block must call.
  template <class RowTile>
  __device__ __forceinline__ void hold(RowTile& rows) {
    if constexpr (T::held > 0) {
      ptx::wait_for_copies();
      __syncthreads();
      held = load_rows(rows, offset()).template cols<T::held>(0);
    }
  }

  /// The strip's rows of `rows` times `columns`, with the bias; -inf where hidden.
  template <class Where, class RowTile, class ColumnTile>
  __device__ __forceinline__ Scores scores(const Where& tile, RowTile& rows, ColumnTile& columns) const {
    Scores s;
    if constexpr (Where::edited) tile.load_bias(s);
    if constexpr (T::held > 0) start_adding(s, held, columns.matrix().template cols<T::held>(0).transposed());
    constexpr int rest = T::qk_size - T::held;
    start_adding(s, rows.matrix().template cols<rest>(T::held),
                 columns.matrix().template cols<rest>(T::held).transposed());
    if (reach.seen_by_all.contains(TokenRange{tile.column, tile.column + T::step})) return s;
#pragma unroll
    for (int r = 0; r < s.lane_rows; ++r) {
      const TokenRange seen = mask.seen_by(reach.first + s.row(r));
      const int origin = tile.column + s.col(0);  // measured from it, the lane's columns are constants
      const TokenRange nearby{seen.begin - origin, seen.end - origin};
#pragma unroll
      for (int c = 0; c < s.lane_cols; ++c) s.at[r][c] = nearby.contains(s.col(c) - s.col(0)) ? s.at[r][c] : -INFINITY;
    }
    return s;
  }

  /// Calls `use(stage, column, halfway)` for the tiles of columns that the strip may see. The whole block must call.
  /// `load_early(stage, column)` and `load_late` start the copies of a tile's two operands, and `use` calls `halfway()`
  /// between its last read of the one and its first of the other: with one stage, each is loaded while the other is
  /// used. Copies started earlier have landed before the first `use`, and on return no warp still reads.
  template <class Early, class Late, class Use>
  __device__ __forceinline__ void for_each_tile(Early load_early, Late load_late, Use use) const {
    const auto meet = [] {
      ptx::wait_for_copies();
      __syncthreads();
    };
    const auto load = [&](int stage, int column) {
      if (column >= reach.walk.end) return;
      load_early(stage, column);
      if (T::stages == 2) load_late(stage, column);
    };
    load(0, reach.walk.begin);
    meet();
    for (int column = reach.walk.begin, stage = 0; column < reach.walk.end; column += T::step, stage ^= T::stages - 1) {
      if constexpr (T::stages == 2) {
        load(stage ^ 1, column + T::step);
        if ((reach.seen_by_any & TokenRange{column, column + T::step}).size() > 0) use(stage, column, [] {});
      } else {
        load_late(0, column);
        use(0, column, [&] { meet(), load(0, column + T::step); });
      }
      meet();
    }
  }
};

/// Calls `f.operator()<T>()` for the first of the tilings that holds the heads.
template <class... Tilings, class F>
void with_tiling(const Arguments& a, const F& f) {
  const auto holds = [&]<class T>() { return a.qk_size <= T::qk_size && a.v_size <= T::v_size; };
  static_cast<void>(((holds.template operator()<Tilings>() && (f.template operator()<Tilings>(), true)) || ...));
}

}  // namespace pb::cuda::sm80
