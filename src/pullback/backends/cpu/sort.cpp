#include <pullback/backends/cpu/parallel.h>
#include <pullback/backends/sort_keys.h>
#include <pullback/ops/gather.h>
#include <pullback/ops/sort.h>

namespace pb::ops {
namespace {

/// Fills each line of `index`, however short, with the first positions of that line of x in sorted order.
void find_order(const Buffer& index, const Tensor& x, Index axis, bool descending) {
  if (index.numel() == 0) return;
  const bool is_real = is_float(x.dtype());
  const Tensor values = x.copy(x.options(is_real ? DType::fp64 : DType::int64));
  const double* reals = is_real ? values.data<double>() : nullptr;
  const Index* integers = is_real ? nullptr : values.data<Index>();
  const Lookup lines = Lookup::along(axis, x, index);
  Index* order = index.data<Index>();
  cpu::parallel_for(x.numel() / lines.length, cpu::row_grain(8 * lines.length), [&](Index begin, Index end) {
    std::vector<std::pair<Index, Index>> entries(lines.length);  // with its position, no key is equal to another
    for (Index line = begin; line < end; ++line) {
      const Index outer = line / lines.inner, column = line % lines.inner;
      for (Index i = 0; i < lines.length; ++i) {
        const Index at = (outer * lines.length + i) * lines.inner + column;
        const Index key = is_real ? detail::sort_key<Index>(reals[at]) : integers[at];
        entries[i] = {descending ? ~key : key, i};
      }
      std::nth_element(entries.begin(), entries.begin() + lines.picks, entries.end());
      std::sort(entries.begin(), entries.begin() + lines.picks);
      for (Index i = 0; i < lines.picks; ++i)
        order[(outer * lines.picks + i) * lines.inner + column] = entries[i].second;
    }
  });
}

}  // namespace

void Sort::cpu() {
  if (!index.given()) find_order(index, x, axis, descending);
  y = gather(x, axis, index);
}

void Topk::cpu() {
  if (!index.given()) find_order(index, x, axis, largest);
  y = gather(x, axis, index);
}

}  // namespace pb::ops
