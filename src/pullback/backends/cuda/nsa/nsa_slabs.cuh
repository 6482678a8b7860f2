// How the selection's kernels divide the lists, and find their rows. See nsa_fused.cuh.
#pragma once

#include <pullback/backends/cuda/kit/online_softmax.cuh>
#include <pullback/backends/cuda/kit/product.cuh>
#include <pullback/backends/cuda/kit/row_mask.cuh>
#include <pullback/backends/cuda/nsa/nsa_fused.cuh>

namespace pb::cuda::PB_PATH {

/// The channels of a partial result that are made at a time. On sm80, operands pass through the registers too.
template <int D>
inline constexpr int result_cols = on_hopper ? D : 64;

/// The sections whose partial results exist at one time: whole heads, or part of one.
struct Slab {
  Lists lists;
  int first_section, end_section;
  int span;  ///< The places that each block takes, so that a popular tile is no harder than any other.

  __host__ __device__ int first_query() const { return lists.first_query(first_section); }
  __host__ __device__ int queries() const { return lists.first_query(end_section) - first_query(); }
  __host__ __device__ int first_place() const { return first_query() * lists.slots; }
  __host__ __device__ int places() const { return queries() * lists.slots; }
  Index blocks() const { return ceil_div(places(), span); }
  /// The first row of a place's partial results.
  __device__ Index partial_row(int place) const { return Index{place - first_place()} * lists.group; }

  /// Slabs of about so many bytes, if each row and each list takes as many as given. The first is the largest.
  static std::vector<Slab> cut(const Lists& lists, Index bytes, Index row_bytes, Index list_bytes,
                               Index rows_per_block) {
    const Index section_rows = Index{lists.section_tokens} * lists.slots * lists.group;
    const Index fitting = bytes / (section_rows * row_bytes + lists.first_list(1) * list_bytes);
    const int per_head = lists.head_sections(), size = static_cast<int>(std::clamp<Index>(fitting, 1, INT32_MAX / 2));
    std::vector<Slab> slabs;
    for (int first = 0; first < lists.sections(); first = slabs.back().end_section) {
      const int end = size >= per_head ? std::min(first + size / per_head * per_head, lists.sections())
                                       : std::min(first + size, (first / per_head + 1) * per_head);
      slabs.push_back({lists, first, end, static_cast<int>(ceil_div(rows_per_block, lists.group))});
    }
    return slabs;
  }
};

/// The part of one list that falls to this block.
struct Run {
  int list, first, rows;
  Place keys;
  int key_count;

  /// Calls `f(run)` for each, on all threads.
  template <class F>
  __device__ __forceinline__ static void for_each(const Slab& slab, F f) {
    const Lists& lists = slab.lists;
    const int skipped = static_cast<int>(blockIdx.x) * slab.span;
    const int end = slab.first_place() + skipped + std::min(slab.span, slab.places() - skipped);
    for (int first = slab.first_place() + skipped, next = 0; first < end; first = next) {
      const int list = __shfl_sync(~0U, static_cast<int>(lists.list_at[first]), 0);
      next = __shfl_sync(~0U, std::min(lists.starts[list + 1], end), 0);
      const int tile = list % (lists.tiles + 1), head = list / (lists.tiles + 1) / lists.head_sections();
      if (tile == lists.tiles) continue;
      const int key = __shfl_sync(~0U, lists.keys[tile].begin, 0), count = __shfl_sync(~0U, lists.keys[tile].size(), 0);
      f(Run{list, first, (next - first) * lists.group, {head / lists.heads, key, head % lists.heads}, count});
    }
  }
};

/// The keys and values of a run, in shared memory. All `Threads` of the block make these calls.
template <int D, int Threads>
struct RunKeys {
  Tile<tile_keys, D> k, v;

  __device__ __forceinline__ void fetch(const TileMap<tile_keys, D>& keys, const TileMap<tile_keys, D>& values,
                                        const Run& run, LoadBarrier<Threads>& loaded) {
    loaded.fetch([&](auto& copies) {
      load(k, keys, run.keys, copies);
      load(v, values, run.keys, copies);
    });
  }

  /// What follows the tile's sequence may be padding, whose NaN a weight of 0 would not keep out of a product.
  __device__ __forceinline__ void wait(const Run& run, LoadBarrier<Threads>& loaded, unsigned number) {
    loaded.wait(number);
    if (run.key_count < tile_keys) clear_rows<Threads>(run.key_count, k, v);
  }
};

/// A warp's 16 rows of a run. Lanes i and i + 16 hold row i; past the end, the last row stands in.
class GatheredRows {
 public:
  __device__ GatheredRows(const Lists& lists, const Run& run, int first) {
    const int row = std::min(first + lane_index() % 16, run.rows - 1);
    const int place = static_cast<int>(__umulhi(2 * row, lists.group_inverse));
    entry_ = lists.entries[run.first + place];
    head_ = (run.keys.head - place) * lists.group + row;
  }

  /// Among the rows of q, or of any dense [B, T, Hq, ...].
  __device__ int index(const Lists& lists, const Run& run) const {
    return (run.keys.batch * lists.tokens + static_cast<int>(entry_ / 16)) * lists.heads * lists.group + head_;
  }

  /// Sets the hidden scores to -inf: those of blocks that a row did not choose, and of later tokens.
  __device__ __forceinline__ void hide(WarpTile<16, tile_keys>& scores, const Run& run) const {
    const int last_key = run.keys.token + tile_keys - 1;
    if (__all_sync(~0U, entry_ % 16 == 15 && static_cast<int>(entry_ / 16) >= last_key)) return;
    unsigned shown[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const unsigned entry = __shfl_sync(~0U, entry_, scores.row(r));
      const unsigned quarters = entry % 16;  // a lane has four columns of each
      const unsigned chosen = ((quarters | quarters << 3 | quarters << 6 | quarters << 9) & 0x1111) * 15;
      shown[r] = chosen & lane_columns_before(static_cast<int>(entry / 16) + 1 - run.keys.token);
    }
    keep_columns(scores, shown);
  }

 private:
  unsigned entry_;
  int head_;
};

/// Starts to copy a warp's rows, whose indices its lanes hold, to those of `to` from `first`.
template <int D>
__device__ __forceinline__ void gather(Tile<64, D>& to, int first, const BFloat16* from, int index) {
  constexpr int chunks = D / 8;
  const int lane = lane_index(), chunk = lane % chunks;
#pragma unroll
  for (int r = 0; r < 16; r += 32 / chunks) {
    const int row = r + lane / chunks;
    ptx::copy_async(to.chunk_at(first + row, chunk % 8, 0, chunk / 8 * 8),
                    from + Index{__shfl_sync(~0U, index, row)} * D + 8 * chunk, true);
  }
}

/// A thread's 8 channels of one (query, head) of a slab, in a kernel that merges partial results.
template <int D>
struct Merger {
  static constexpr int lanes = D / 8;

  bool exists;
  int batch, token, head, channel;
  Index row;  ///< Among the rows of q.

  static Grid grid(const Slab& slab) { return per_item(Index{slab.queries()} * slab.lists.group * lanes); }

  __device__ explicit Merger(const Slab& slab) : slab_(slab) {
    const Lists& lists = slab.lists;
    const auto number = static_cast<unsigned>(thread_index() / lanes);
    const int query = slab.first_query() + static_cast<int>(number / lists.group), flat_head = query / lists.tokens;
    exists = number / lists.group < static_cast<unsigned>(slab.queries());
    member_ = static_cast<int>(number % lists.group);
    batch = flat_head / lists.heads, token = query % lists.tokens,
    head = flat_head % lists.heads * lists.group + member_;
    channel = static_cast<int>(threadIdx.x % lanes * 8);
    row = (Index{batch} * lists.tokens + token) * lists.heads * lists.group + head;
    places_ = lists.places + Index{query} * lists.slots;
  }

  /// The row of the partial results from a slot; negative if it has none, or there is no such slot.
  __device__ int partial_row(int slot) const {
    const int place = slot < slab_.lists.slots ? places_[slot] : -1;
    return place < 0 ? -1 : static_cast<int>(slab_.partial_row(place)) + member_;
  }

 private:
  const Slab& slab_;
  const int* places_;
  int member_;
};

}  // namespace pb::cuda::PB_PATH
