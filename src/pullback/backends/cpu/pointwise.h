// The CPU kernels of pointwise ops. fp32 runs on blocks of SIMD packets; fp64 and integers run one element at a time.
#pragma once

#include <pullback/backends/cpu/map.h>
#include <pullback/ops/detail/pointwise_fields.h>

namespace pb {
namespace cpu {

#ifdef __AVX__
using FloatPacket [[gnu::vector_size(32)]] = float;
using FloatBlock = formula::Values<float, FloatPacket, 0, 1, 2, 3>;
#else
using FloatPacket [[gnu::vector_size(16)]] = float;
using FloatBlock = formula::Values<float, FloatPacket, 0, 1, 2, 3, 4, 5, 6, 7>;
#endif
static_assert(sizeof(FloatBlock) == sizeof(formula::block::Floats));

/// Runs `kernel` on pieces that cover the `pointwise::Operands`. In fp32 they are whole blocks.
void for_each_piece(PieceKernel kernel, const void* op, std::span<const Tensor* const> to,
                    std::span<const Tensor* const> from, const Tensor& like, double absent);

template <class Step, class Op, class T, std::size_t... K>
[[gnu::flatten]] void piece_kernel(const void* op, void* const* to, const void* const* from, Index count) {
  using V = std::conditional_t<std::is_same_v<T, float>, FloatBlock, formula::Scalar<T>>;
  const T* const sources[] = {static_cast<const T*>(from[K])...};
  for (Index i = 0; i < count; i += std::is_same_v<T, float> ? formula::block::size : 1) {
    const auto results = Step::apply(*static_cast<const Op*>(op), V::load(sources[K] + i)...);
#pragma GCC unroll 16
    for (std::size_t k = 0; k < Step::results; ++k) results[k].store(static_cast<T*>(to[k]) + i);
  }
}

template <class Step, class Op, std::size_t To, std::size_t From>
void run_formula(const Op& op, const pointwise::Operands<To, From>& operands) {
  pointwise::with_element<Step, Op, double, float>(operands.like.dtype(), [&]<class T>() {
    const PieceKernel kernel = []<std::size_t... K>(std::index_sequence<K...> /*sources*/) -> PieceKernel {
      return piece_kernel<Step, Op, T, K...>;
    }(std::make_index_sequence<From>());
    for_each_piece(kernel, &op, {operands.to.data(), Step::results}, operands.from, operands.like, op.absent());
  });
}

}  // namespace cpu

template <class Op, bool HasSlopes>
[[gnu::noinline]] void Pointwise<Op, HasSlopes>::cpu() {
  Op& op = static_cast<Op&>(*this);
  cpu::run_formula<formula::Forward>(op, pointwise::forward_operands(op));
}

template <class Op, bool HasSlopes>
[[gnu::noinline]] void Pointwise<Op, HasSlopes>::slopes_on_cpu() {
  if constexpr (HasSlopes) {
    Op& op = static_cast<Op&>(*this);
    pointwise::run_vjp(op, [&]<std::size_t To, std::size_t From>(const pointwise::Operands<To, From>& operands) {
      // The later inputs are often constants, such as an exponent or a target, and their slopes are then left out.
      if (std::any_of(operands.to.begin() + 1, operands.to.end(), [](const Tensor* to) { return to->defined(); })) {
        cpu::run_formula<formula::Backward<To>>(op, operands);
      } else {
        cpu::run_formula<formula::Backward<1>>(op, operands);
      }
    });
  }
}

}  // namespace pb
