// In a short line, such as a router's scores, each element's thread counts those that come before it. Longer lines are
// radix-sorted all together, by value and then by line, which fills the GPU whether they are many or few.
#include <pullback/backends/cuda/kit/sort.h>
#include <pullback/backends/sort_keys.h>
#include <pullback/ops/gather.h>
#include <pullback/ops/sort.h>
#include <pullback/backends/cuda/launch.cuh>

#include <bit>
#include <cub/device/device_radix_sort.cuh>

void pb::cuda::KeyedValues::sort(Stream stream, int bits) {
  cub::DoubleBuffer<Index> key_lists(list(0, 0), list(0, 1)), value_lists(list(1, 0), list(1, 1));
  key_lists.selector = key_side_;
  value_lists.selector = value_side_;
  std::size_t bytes = 0;
  const auto run = [&](void* workspace) {
    check(cub::DeviceRadixSort::SortPairs(workspace, bytes, key_lists, value_lists, count_, 0, bits, stream),
          "sorting");
  };
  run(nullptr);
  const Tensor workspace = empty({static_cast<Index>(bytes)}, lists_.options(DType::uint8));
  run(workspace.address());
  key_side_ = key_lists.selector;
  value_side_ = value_lists.selector;
}

namespace pb::ops {
namespace {

using namespace cuda;

constexpr Index longest_counted_line = 256;

/// Unless T is int64, the key is not negative, and has as many bits as T.
template <class T>
__device__ Index key_of(T value, bool descending) {
  if constexpr (std::is_integral_v<T>) {
    return descending ? ~value : value;
  } else {
    // A bf16 has zeros in the low half of its key, but for NaN; so the high half keeps order and ties.
    const Index key = Index{detail::sort_key<std::int32_t>(convert<float>(value))} - INT32_MIN;
    return (descending ? UINT32_MAX - key : key) >> (32 - 8 * sizeof(T));
  }
}

/// x is [outer, length, inner], and its lines are numbered as [outer, inner]. An entry is line * length + position.
template <class T>
__global__ void list_keys(const T* x, Lookup lines, Index count, bool descending, Index* keys, Index* entries) {
  const Index entry = thread_index(), line = entry / lines.length;
  if (entry >= count) return;
  keys[entry] = key_of(x[(line / lines.inner * lines.length + entry % lines.length) * lines.inner + line % lines.inner],
                       descending);
  if (entries) entries[entry] = entry;
}

/// Notes that the element at `position` of `line` has this rank.
__device__ void place(Index* index, const Lookup& lines, Index line, Index rank, Index position) {
  if (rank < lines.picks)
    index[(line / lines.inner * lines.picks + rank) * lines.inner + line % lines.inner] = position;
}

__global__ void place_by_counting(const Index* keys, Lookup lines, Index count, Index* index) {
  const Index entry = thread_index();
  if (entry >= count) return;
  const int length = static_cast<int>(lines.length), position = static_cast<int>(entry % lines.length);
  const Index own = keys[entry], *line_keys = keys + (entry - position);
  int rank = 0;
  for (int other = 0; other < length; ++other) {
    const Index key = line_keys[other];
    rank += key < own || (key == own && other < position);
  }
  place(index, lines, entry / lines.length, rank, position);
}

__global__ void key_by_line(const Index* entries, Index length, Index count, Index* keys) {
  const Index at = thread_index();
  if (at < count) keys[at] = entries[at] / length;
}

__global__ void place_sorted(const Index* entries, Lookup lines, Index count, Index* index) {
  const Index at = thread_index();
  if (at < count) place(index, lines, at / lines.length, at % lines.length, entries[at] % lines.length);
}

/// Fills each line of `index`, however short, with the first positions of that line of x in sorted order.
void find_order(Stream stream, const Buffer& index, const Tensor& x, Index axis, bool descending) {
  if (index.numel() == 0) return;
  const Lookup lines = Lookup::along(axis, x, index);
  const Index count = x.numel();
  const Grid grid = per_item(count);
  const Tensor values = is_float(x.dtype()) || x.dtype() == DType::int64 ? x : x.copy(x.options(DType::int64));
  const auto list = [&](Index* keys, Index* entries) {
    with_type<float, BFloat16, Index>(values.dtype(), [&]<class T>() {
      launch(list_keys<T>, grid, stream, values.data<T>(), lines, count, descending, keys, entries);
    });
  };
  if (lines.length <= longest_counted_line) {
    const Buffer keys = empty({count}, index.options());
    list(keys.data<Index>(), nullptr);
    return launch(place_by_counting, grid, stream, keys.data<Index>(), lines, count, index.data<Index>());
  }
  KeyedValues entries(count);
  list(entries.keys(), entries.values());
  entries.sort(stream, static_cast<int>(8 * size_of(values.dtype())));
  if (count > lines.length) {
    launch(key_by_line, grid, stream, entries.values(), lines.length, count, entries.keys());
    entries.sort(stream, std::bit_width(static_cast<std::uint64_t>(count / lines.length - 1)));
  }
  launch(place_sorted, grid, stream, entries.values(), lines, count, index.data<Index>());
}

}  // namespace

void Sort::cuda(Stream stream) {
  if (!index.given()) find_order(stream, index, x, axis, descending);
  y = gather(x, axis, index);
}

void Topk::cuda(Stream stream) {
  if (!index.given()) find_order(stream, index, x, axis, largest);
  y = gather(x, axis, index);
}

}  // namespace pb::ops
