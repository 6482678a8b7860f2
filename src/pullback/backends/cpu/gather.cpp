#include <pullback/backends/cpu/eigen.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/scatter.h>

namespace pb::ops {
namespace {

void read_rows(const Buffer& y, const Tensor& table, const Tensor& ids, const char* name, const Lookup& lookup) {
  const Index bytes = lookup.width * size_of(y.dtype());
  const auto* from = static_cast<const std::byte*>(table.address());
  auto* to = static_cast<std::byte*>(y.address());
  const auto* id = ids.data<std::int32_t>();
  cpu::parallel_for(ids.numel(), cpu::row_grain(lookup.width), [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) {
      require(id[i] >= 0 && id[i] < lookup.length, name, " holds ", id[i], ", outside [0, ", lookup.length, ")");
      std::copy_n(from + lookup.row(i, id[i]) * bytes, bytes, to + i * bytes);
    }
  });
}

/// Threads take strips of columns, so that each sum runs in the order of the ids.
void add_rows(const Buffer& table, const Tensor& rows, const Tensor& ids, const Lookup& lookup) {
  const auto* id = ids.data<std::int32_t>();
  cpu::with_real(table.dtype(), [&]<class T>() {
    cpu::parallel_for(lookup.width, std::max<Index>(128, cpu::row_grain(ids.numel())), [&](Index begin, Index end) {
      T* to = table.data<T>() + begin;
      const T* from = rows.data<T>() + begin;
      for (Index i = 0; i < ids.numel(); ++i) {
        Eigen::Map<cpu::RowArray<T>>(to + lookup.row(i, id[i]) * lookup.width, end - begin) +=
            Eigen::Map<const cpu::RowArray<T>>(from + i * lookup.width, end - begin);
      }
    });
  });
}

/// Calls `write(element of y, element of source)` for each entry of the index, in order along the axis. Threads take
/// whole blocks of [length, inner].
template <class Op, class Write>
void write_entries(const Op& op, const Write& write) {
  const Lookup lookup = Lookup::along(op.axis, op.x, op.index);
  const auto* id = op.index.template data<std::int32_t>();
  const Index block = lookup.picks * lookup.inner;
  cpu::parallel_for(op.index.numel(), block * cpu::row_grain(block), [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) {
      require(id[i] >= 0 && id[i] < lookup.length, "index holds ", id[i], ", outside [0, ", lookup.length, ")");
      write(lookup.row(i, id[i]), i);
    }
  });
}

}  // namespace

void Gather::cpu() { read_rows(y, x, index, "index", lookup()); }

void Gather::cpu_vjp() { add_rows(x.grad, y.grad, index, lookup()); }

void IndexSelect::cpu() { read_rows(y, x, ids(), "index", lookup()); }

void IndexSelect::cpu_vjp() { add_rows(x.grad, y.grad, ids(), lookup()); }

void Embedding::cpu() { read_rows(y, weight, ids, "ids", lookup()); }

void Embedding::cpu_vjp() { add_rows(weight.grad, y.grad, ids, lookup()); }

void Scatter::cpu() {
  assign(y, x);
  const Index bytes = size_of(y.dtype());
  const auto* from = static_cast<const std::byte*>(source.address());
  auto* to = static_cast<std::byte*>(y.address());
  write_entries(*this, [&](Index at, Index i) { std::copy_n(from + i * bytes, bytes, to + at * bytes); });
}

void ScatterAdd::cpu() {
  const Buffer sums = x.copy(x.options(sum_dtype()));
  const Tensor terms = to(source, sums.dtype());
  with_type<double, float, Index>(sums.dtype(), [&]<class T>() {
    using Sum = std::conditional_t<std::is_integral_v<T>, std::uint64_t, T>;  // integers wrap round
    write_entries(*this, [to = sums.data<T>(), from = terms.data<T>()](Index at, Index i) {
      to[at] = static_cast<T>(static_cast<Sum>(to[at]) + static_cast<Sum>(from[i]));
    });
  });
  y = to(sums, y.dtype());
}

}  // namespace pb::ops
