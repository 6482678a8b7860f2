#include <pullback/backends/cpu/eigen.h>
#include <pullback/ops/gather.h>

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

}  // namespace

void Gather::cpu() { read_rows(y, x, index, "index", lookup()); }

void Gather::cpu_vjp() { add_rows(x.grad, y.grad, index, lookup()); }

void Embedding::cpu() { read_rows(y, weight, ids, "ids", lookup()); }

void Embedding::cpu_vjp() { add_rows(weight.grad, y.grad, ids, lookup()); }

}  // namespace pb::ops
