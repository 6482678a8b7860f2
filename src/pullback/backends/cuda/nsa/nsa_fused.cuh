// What the kernels of `nsa` share.
//
// Compression and the window are dense, so `attention`'s kernels run them. Selection is turned inside out: its queries
// are sorted by the tile of 64 keys that they chose, and each tile meets its own list of them. The rows of a product
// are then (query, head) pairs from that list, so it is full whatever the size of a group. Each pair leaves a partial
// result at its place in the list, and a second kernel merges each query's in a fixed order. Nothing is added
// atomically. Tiles, like blocks, start where their sequence does.
#pragma once

#include <pullback/backends/cuda/nsa/nsa_fused.h>
#include <pullback/backends/nsa_blocks.h>

#include <pullback/backends/cuda/launch.cuh>

namespace pb::cuda {

inline constexpr int tile_keys = 64;
/// The largest group that `nsa_select` takes.
inline constexpr int most_selecting_heads = 16;

/// `block_idx`, inverted. A *query* here is a token of one head of keys, numbered by batch, head and token. A *section*
/// is a run of one head's queries, so short that their rows of q stay in the L2 cache. It has a list for each tile, and
/// a last one for the slots that chose nothing; together they have a place for each slot of each of its queries.
struct Lists {
  int batches, tokens, heads, group, slots;
  int tiles;  ///< Of one head.
  int section_tokens;
  unsigned group_inverse;             ///< 2^31 / group, rounded up: to divide numbers of up to 2^31 / group.
  const unsigned* list_at = nullptr;  ///< [place]
  const int* starts = nullptr;        ///< [list]: its first place.
  /// [place]: 16 times the token, plus a bit for each quarter of the tile it chose.
  const unsigned* entries = nullptr;
  const int* places = nullptr;       ///< [query][slots], by rising tile; then -1.
  const TokenRange* keys = nullptr;  ///< [tile]: in packed input, some have none.

  __host__ __device__ int head_sections() const { return (tokens + section_tokens - 1) / section_tokens; }
  __host__ __device__ int sections() const { return batches * heads * head_sections(); }
  __host__ __device__ int first_list(int section) const { return section * (tiles + 1); }
  __host__ __device__ int first_query(int section) const {
    return section / head_sections() * tokens + section % head_sections() * section_tokens;
  }
};

/// `Lists`, with the memory that they lie in.
struct OwnedLists : Lists {
  OwnedLists(Stream stream, const Tensor& block_idx, Index group, const NsaBlocks& blocks);

  Buffer memory;
};

/// Dense tensors with heads of 64 or 128 channels, for the selection's kernels and what follows them.
struct SelectionTensors {
  Tensor q, k, v, gate_logits;
  float scale;
};

/// Writes the selection's output to `branches[1]` and `lse[1]`, and the mix of all three to `o`.
/// `branches` is [3, B, T, Hq, D], and `lse` [3, B, Hq, T].
template <KernelPath Path>
void select_and_mix(Stream stream, const Lists& lists, const SelectionTensors& t, const Buffer& branches,
                    const Buffer& lse, const Buffer& o);

struct SelectionGradients {
  Tensor d_o;
  Tensor statistics;  ///< fp32 [B, T, Hq, 2]: lse2 and delta.
  Tensor window_dq;
  Buffer dq;  ///< It holds compression's part, and gets the sum of all three.
  Buffer dk, dv;
};
template <KernelPath Path>
void selection_vjp(Stream stream, const Lists& lists, const SelectionTensors& t, const SelectionGradients& gradients);

inline bool fills_tiles(const Tensor& heads) { return heads.size(3) % 64 == 0; }
/// Dense, and padded with zeros to 64 or 128 channels.
Tensor tile_wide(const Tensor& heads);

}  // namespace pb::cuda
