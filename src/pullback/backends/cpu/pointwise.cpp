#include <pullback/backends/cpu/pointwise.h>

namespace pb::cpu {

void for_each_piece(PieceKernel kernel, const void* op, std::span<const Tensor* const> to,
                    std::span<const Tensor* const> from, const Tensor& like, double absent) {
  const std::size_t count = to.size() + from.size();
  require(count <= Loop::most_operands, "a pointwise kernel takes at most ", Loop::most_operands, " tensors, got ",
          count);
  with_type<double, float, std::int64_t, std::int32_t>(like.dtype(), [&]<class T>() {
    const T constant = convert<T>(absent);
    Loop::Operand operands[Loop::most_operands];
    Loop::Operand* next = operands;
    for (const Tensor* t : to) *next++ = {t, t->defined() ? t->address() : nullptr, sizeof(T)};
    for (const Tensor* t : from) *next++ = {t, t->defined() ? t->data<T>() : &constant, sizeof(T)};
    run_tiled({kernel, op, {operands, count}, to.size(), std::is_same_v<T, float> ? formula::block::size : 1});
  });
}

}  // namespace pb::cpu
