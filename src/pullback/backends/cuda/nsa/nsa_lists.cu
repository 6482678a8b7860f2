// Inverts `block_idx`, with no help from the host. See nsa_fused.cuh.
#include <cub/device/device_radix_sort.cuh>
#include <pullback/backends/cuda/kit/chunks.cuh>
#include <pullback/backends/cuda/kit/team.cuh>
#include <pullback/backends/cuda/nsa/nsa_fused.cuh>

namespace pb::cuda {
namespace {

static_assert(Chunks::size == tile_keys);

/// The tiles of one row.
Chunks tiles_of(const NsaBlocks& blocks) {
  return {blocks.offsets, blocks.offsets ? static_cast<int>(blocks.offset_count - 1) : 1, blocks.tokens};
}

/// The last one that starts at or before `token`.
__device__ Span sequence_at(const Chunks& tiles, int token) {
  int low = 0;
  for (int high = tiles.sequences; high - low > 1;) {
    const int middle = (low + high) / 2;
    (tiles.sequence(middle).first <= token ? low : high) = middle;
  }
  return tiles.sequences > 0 ? tiles.sequence(low) : Span{};
}

/// A team takes a query. It drops what cannot be used, joins the blocks of one tile, and sorts what is left, so that
/// neither order nor repeats can change a bit of the result. For each slot it writes the list and the entry.
__global__ void tidy(const Lists lists, const Chunks tiles, const Team team, const int* block_idx, int block_size,
                     unsigned* list_of, int* slot_numbers, unsigned* entry_of) {
  const int query = static_cast<int>(team.index()), lane = team.rank();
  const int head = query / lists.tokens, token = query % lists.tokens;
  const bool has_slot = lane < lists.slots && head < lists.batches * lists.heads;
  const Index row = (Index{head / lists.heads} * lists.tokens + token) * lists.heads + head % lists.heads;
  const int block = has_slot ? block_idx[row * lists.slots + lane] : -1;
  const Span sequence = sequence_at(tiles, token);
  const int position = token - sequence.first;
  const bool usable = position >= 0 && position < sequence.count && block >= 0 && block <= position / block_size;
  const int first = usable ? block * block_size : 0;
  int tile = usable ? sequence.slot + first / tile_keys : lists.tiles;

  const int own = 16 * tile + (((1 << block_size / 16) - 1) << first % tile_keys / 16);
  int quarters = 0;
  for (int other = 0; other < lists.slots; ++other) {
    const int others = __shfl_sync(~0U, own, other, team.size);
    if (others >> 4 != own >> 4) continue;
    quarters |= others & 15;
    if (other < lane) tile = lists.tiles;
  }
  int rank = 0;
  for (int other = 0; other < lists.slots; ++other) {
    const int others = __shfl_sync(~0U, tile, other, team.size);
    rank += others < tile || (others == tile && other < lane) ? 1 : 0;
  }
  if (!has_slot) return;
  const int slot = query * lists.slots + rank;
  list_of[slot] = lists.first_list(head * lists.head_sections() + token / lists.section_tokens) + tile;
  slot_numbers[slot] = slot;
  entry_of[slot] = 16U * token + quarters;
}

/// Thread i fills place i, and finds the keys of tile i and the start of list i.
__global__ void link(const Lists lists, const Chunks tiles, int count, const int* slot_at, const unsigned* entry_of,
                     unsigned* entries, int* places, TokenRange* keys, int* starts) {
  const Index i = thread_index();
  if (i < count) {
    entries[i] = entry_of[slot_at[i]];
    places[slot_at[i]] = lists.list_at[i] % (lists.tiles + 1) == lists.tiles ? -1 : static_cast<int>(i);
  }
  if (i < lists.tiles) {
    const Span tile = tiles.chunk(static_cast<int>(i));
    keys[i] = {tile.first, tile.first + tile.count};
  }
  if (i > lists.first_list(lists.sections())) return;
  int low = 0;
  for (int high = count; low < high;) {
    const int middle = low + (high - low) / 2;
    lists.list_at[middle] < i ? low = middle + 1 : high = middle;
  }
  starts[i] = low;
}

/// 32K rows of q and dO take 16 MB. With very many tiles, that would leave lists too short to be worth loading a tile.
int tokens_of_a_section(Index tokens, Index group) {
  return static_cast<int>(std::min(tokens, ceil_div(std::max<Index>(32768, tokens), group)));
}

}  // namespace

OwnedLists::OwnedLists(Stream stream, const Tensor& block_idx, Index group, const NsaBlocks& blocks)
    : Lists{.batches = static_cast<int>(block_idx.size(0)),
            .tokens = static_cast<int>(block_idx.size(1)),
            .heads = static_cast<int>(block_idx.size(2)),
            .group = static_cast<int>(group),
            .slots = static_cast<int>(block_idx.size(3)),
            .tiles = tiles_of(blocks).slots(),
            .section_tokens = tokens_of_a_section(block_idx.size(1), group),
            .group_inverse = static_cast<unsigned>(ceil_div(Index{1} << 31, group))} {
  const int count = static_cast<int>(block_idx.numel()), list_count = first_list(sections());
  memory = empty({3 * Index{count} + 2 * Index{tiles} + list_count + 1}, block_idx.options());
  const Buffer scratch = empty({4, count}, block_idx.options());
  const auto ints = [&](const Buffer& buffer, Index part) { return buffer.data<int>() + part * count; };
  const auto words = [&](const Buffer& buffer, Index part) { return reinterpret_cast<unsigned*>(ints(buffer, part)); };
  list_at = words(memory, 0), entries = words(memory, 1), places = ints(memory, 2);
  auto* const tile_ranges = reinterpret_cast<TokenRange*>(ints(memory, 3));
  int* const list_starts = reinterpret_cast<int*>(tile_ranges + tiles);
  keys = tile_ranges, starts = list_starts;

  const Team team{static_cast<int>(std::bit_ceil(static_cast<unsigned>(slots)))};
  launch(tidy, team.grid(count / slots), stream, *this, tiles_of(blocks), team, block_idx.data<int>(),
         static_cast<int>(blocks.size), words(scratch, 0), ints(scratch, 1), words(scratch, 2));
  // The sort is stable, so a list is in the order of its tokens, and sums over it repeat bit for bit.
  std::size_t bytes = 0;
  const auto sort = [&](void* workspace) {
    check(cub::DeviceRadixSort::SortPairs(workspace, bytes, words(scratch, 0), words(memory, 0), ints(scratch, 1),
                                          ints(scratch, 3), count, 0, std::bit_width(unsigned(list_count)), stream),
          "sorting the blocks of nsa");
  };
  sort(nullptr);
  sort(empty({static_cast<Index>(bytes)}, block_idx.options(DType::uint8)).address());
  launch(link, per_item(std::max(count, list_count + 1)), stream, *this, tiles_of(blocks), count, ints(scratch, 3),
         words(scratch, 2), words(memory, 1), ints(memory, 2), tile_ranges, list_starts);
}

}  // namespace pb::cuda
