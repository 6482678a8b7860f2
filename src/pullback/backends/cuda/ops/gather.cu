// To add by index, as `scatter_add` and the VJPs do, the entries are sorted by the row that they chose, and each run of
// equal rows is added as a tree of fixed shape. So floats need no atomics, and an id that fills the whole batch takes
// no longer than ids that never repeat.
#include <pullback/backends/cuda/kit/sort.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/scatter.h>
#include <pullback/backends/cuda/launch.cuh>
#include <pullback/backends/cuda/pack.cuh>

#include <bit>

namespace pb::ops {
namespace {

using namespace cuda;

/// Rows of `words` words. A bad id gives zeros.
template <class Word>
__global__ void copy_rows(const Word* table, const std::int32_t* ids, Word* y, Lookup lookup, Index count, Index words,
                          Fault bad_id) {
  const Index at = thread_index(), span = std::max(words, Index{1}), position = at / span, word = at % span;
  if (position >= count) return;
  const Index id = ids[position];
  const bool valid = id >= 0 && id < lookup.length;
  if (!valid) bad_id.report(id, lookup.length);
  if (words > 0) y[at] = valid ? table[lookup.row(position, id) * words + word] : Word{};
}

/// Calls `f` with a value of the widest type whose size divides `bytes`.
template <class F>
void with_word(Index bytes, const F& f) {
  if (bytes % 16 == 0) return f(uint4{});
  if (bytes % 4 == 0) return f(std::uint32_t{});
  if (bytes % 2 == 0) return f(std::uint16_t{});
  f(std::uint8_t{});
}

void read_rows(Stream stream, const Buffer& y, const Tensor& table, const Tensor& ids, const Lookup& lookup,
               Fault bad_id) {
  const Index bytes = lookup.width * size_of(y.dtype());
  with_word(bytes, [&]<class Word>(Word /*tag*/) {
    const Index words = bytes / static_cast<Index>(sizeof(Word));
    launch(copy_rows<Word>, per_item(ids.numel() * std::max<Index>(words, 1)), stream,
           static_cast<const Word*>(table.address()), ids.data<std::int32_t>(), static_cast<Word*>(y.address()), lookup,
           ids.numel(), words, bad_id);
  });
}

/// A bad id gets the row `rows`, one past the table.
__global__ void list_entries(const std::int32_t* ids, Lookup lookup, Index count, Index rows, Index* chosen,
                             Index* positions) {
  const Index position = thread_index();
  if (position >= count) return;
  const Index id = ids[position];
  chosen[position] = id >= 0 && id < lookup.length ? lookup.row(position, id) : rows;
  positions[position] = position;
}

constexpr int fan_in = 16;

/// One level of the tree: entry i adds row `positions[i]` of the terms (above the leaves, row i) to row
/// `chosen[i * spacing]` of the table.
struct Level {
  const Index *chosen, *positions;
  Index count, spacing;
  bool onto_zeros = false;  ///< The table need not be read.
};

/// A thread takes one pack of `fan_in` consecutive entries. A run that starts after the first of them is met by no
/// other thread in that way, so its sum goes straight to the table. The first run's goes to `carried`, to be an entry
/// of the next level, unless this level is the last.
template <class T, int N>
__global__ void add_runs(Level level, const T* terms, float* table, float* carried, Index rows, Index packs) {
  const Index group = thread_index() / packs, column = thread_index() % packs * N, first = group * fan_in;
  if (first >= level.count) return;
  const int count = static_cast<int>(std::min(level.count - first, Index{fan_in}));
  Index chosen[fan_in + 1];
  Pack<T, N> loaded[fan_in];
#pragma unroll
  for (int k = 0; k <= fan_in; ++k) chosen[k] = k < count ? level.chosen[(first + k) * level.spacing] : -1;
#pragma unroll
  for (int k = 0; k < fan_in; ++k) {
    const Index entry = first + std::min(k, count - 1), position = level.positions ? level.positions[entry] : entry;
    loaded[k] = Pack<T, N>::load(terms + position * packs * N + column);
  }

  Pack<float, N> total{};
#pragma unroll
  for (int k = 0; k < fan_in; ++k) {
    if (k >= count) break;
#pragma unroll
    for (int i = 0; i < N; ++i) total[i] += loaded[k][i];
    if (chosen[k + 1] == chosen[k]) continue;
    if (carried && chosen[k] == chosen[0]) {
      total.store(carried + group * packs * N + column);
    } else if (chosen[k] < rows) {
      float* to = table + chosen[k] * packs * N + column;
      const auto so_far = level.onto_zeros ? Pack<float, N>{} : Pack<float, N>::load(to);
      make_pack<float, N>([&](int i) { return so_far[i] + total[i]; }).store(to);
    }
    total = {};
  }
}

template <int N, class T>
void add_levels(Stream stream, const Level& level, const T* terms, const Buffer& table, Index width) {
  const Index groups = ceil_div(level.count, fan_in);
  const Buffer carried = groups > 1 ? empty({groups, width}, table.options()) : Tensor();
  launch(add_runs<T, N>, per_item(groups * (width / N), 128), stream, level, terms, table.data<float>(),
         carried.data<float>(), table.numel() / width, width / N);
  if (groups == 1) return;
  add_levels<N>(stream, {level.chosen, nullptr, groups, level.spacing * fan_in}, carried.data<float>(), table, width);
}

/// `table` is fp32. Unless it `accumulates`, it is cleared first.
void add_rows(Stream stream, const Buffer& table, const Tensor& terms, const Tensor& ids, const Lookup& lookup,
              bool accumulates = false) {
  if (table.numel() == 0) return;
  if (!accumulates) check(cudaMemsetAsync(table.address(), 0, table.bytes(), stream), "clearing a gradient");
  const Index count = ids.numel(), rows = table.numel() / lookup.width;
  if (count == 0) return;

  KeyedValues entries(count);
  launch(list_entries, per_item(count), stream, ids.data<std::int32_t>(), lookup, count, rows, entries.keys(),
         entries.values());
  entries.sort(stream, std::bit_width(static_cast<std::uint64_t>(rows)));

  const Level leaves{entries.keys(), entries.values(), count, 1, !accumulates};
  with_float(terms.dtype(), [&]<class T>() {
    with_pack<float>(lookup.width % pack_size<float> == 0,
                     [&]<int N>() { add_levels<N>(stream, leaves, terms.data<T>(), table, lookup.width); });
  });
}

/// The entries of a scatter's index.
struct Entries {
  const std::int32_t* ids;
  Lookup lookup;
  Index count;
  Fault bad_id;

  /// The element of y that this thread's entry names; -1 if it has none, or a bad one.
  __device__ Index target() const {
    const Index entry = thread_index();
    if (entry >= count) return -1;
    const Index id = ids[entry];
    if (id >= 0 && id < lookup.length) return lookup.row(entry, id);
    bad_id.report(id, lookup.length);
    return -1;
  }
  /// Its place along the axis.
  __device__ int order() const { return static_cast<int>(thread_index() / lookup.inner % lookup.picks); }
};

template <class Op>
Entries entries_of(const Op& op, const char* message) {
  return {op.index.template data<std::int32_t>(), Lookup::along(op.axis, op.x, op.index), op.index.numel(),
          fault(message)};
}

__global__ void find_winners(Entries entries, int* winners) {
  if (const Index at = entries.target(); at >= 0) atomicMax(winners + at, entries.order());
}

template <class Word>
__global__ void copy_winners(Entries entries, const int* winners, const Word* source, Word* y, int words) {
  const Index at = entries.target();
  if (at < 0 || winners[at] != entries.order()) return;
  for (int word = 0; word < words; ++word) y[at * words + word] = source[thread_index() * words + word];
}

/// Integers have the same sum in any order. With no `terms`, it only checks the entries.
__global__ void add_integers(Entries entries, const Index* terms, Index* sums) {
  const Index at = entries.target();
  if (at < 0 || !terms) return;
  atomicAdd(reinterpret_cast<unsigned long long*>(sums + at), static_cast<unsigned long long>(terms[thread_index()]));
}

}  // namespace

void Gather::cuda(Stream stream) {
  read_rows(stream, y, x, index, lookup(), fault("gather: index holds {0}, outside [0, {1})"));
}

void Gather::cuda_vjp(Stream stream) { add_rows(stream, x.grad, y.grad, index, lookup()); }

void IndexSelect::cuda(Stream stream) {
  read_rows(stream, y, x, ids(), lookup(), fault("index_select: index holds {0}, outside [0, {1})"));
}

void IndexSelect::cuda_vjp(Stream stream) { add_rows(stream, x.grad, y.grad, ids(), lookup()); }

void Embedding::cuda(Stream stream) {
  read_rows(stream, y, weight, ids, lookup(), fault("embedding: ids holds {0}, outside [0, {1})"));
}

void Embedding::cuda_vjp(Stream stream) { add_rows(stream, weight.grad, y.grad, ids, lookup()); }

void Scatter::cuda(Stream stream) {
  assign(y, x);
  const Entries entries = entries_of(*this, "scatter: index holds {0}, outside [0, {1})");
  const Buffer winners = zeros(x.shape(), index.options());
  launch(find_winners, per_item(entries.count), stream, entries, winners.data<int>());
  const Index bytes = size_of(y.dtype());
  with_word(bytes, [&]<class Word>(Word /*tag*/) {
    launch(copy_winners<Word>, per_item(entries.count), stream, entries, winners.data<int>(),
           static_cast<const Word*>(source.address()), static_cast<Word*>(y.address()),
           static_cast<int>(bytes / sizeof(Word)));
  });
}

void ScatterAdd::cuda(Stream stream) {
  const Entries entries = entries_of(*this, "scatter_add: index holds {0}, outside [0, {1})");
  const Buffer sums = x.copy(x.options(sum_dtype()));
  if (is_float(x.dtype())) {
    launch(add_integers, per_item(entries.count), stream, entries, nullptr, nullptr);
    add_rows(stream, sums, source, index, entries.lookup, true);
  } else {
    const Tensor terms = to(source, sums.dtype());
    launch(add_integers, per_item(entries.count), stream, entries, terms.data<Index>(), sums.data<Index>());
  }
  y = to(sums, y.dtype());
}

}  // namespace pb::ops
