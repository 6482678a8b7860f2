// Elementwise loops over strided tensors.
#pragma once

#include <pullback/backends/cpu/parallel.h>
#include <pullback/core/tensor.h>

namespace pb::cpu {

/// Works on `count` neighbouring elements of each operand.
using PieceKernel = void (*)(const void* op, void* const* to, const void* const* from, Index count);

/// An elementwise loop. It has the shape of its first defined result, and follows that one's order in memory.
struct Loop {
  static constexpr std::size_t most_operands = 128;

  struct Operand {
    const Tensor* tensor;
    const void* data;  ///< If the tensor is undefined: a constant for a source, and null for a result.
    Index element_size;
  };

  PieceKernel kernel;
  const void* op;
  std::span<const Operand> operands;  ///< The results, then the sources.
  std::size_t results = 1;
  Index block = 1;  ///< If above 1, the kernel takes whole blocks of so many floats, at most 32.
};

/// Runs the loop on several threads, a tile at a time. An operand that is not dense within the tile goes through a
/// buffer, so that each kernel is compiled into a single vectorised loop.
void run_tiled(const Loop& loop);

/// An operand of `map`: a tensor that broadcasts to the output or, if that is undefined, a constant.
template <class T>
struct Source {
  const Tensor& tensor;
  T constant{};

  const T* data() const { return tensor.defined() ? tensor.data<T>() : &constant; }
};

/// How a loop reads an element. GCC vectorises loads of bytes, but not those of bools.
template <class T>
using Loaded = std::conditional_t<std::is_same_v<T, bool>, std::uint8_t, T>;

/// out = f(sources...), element by element.
template <class Out, class F, class... In>
void map(const Buffer& out, F f, const Source<In>&... sources) {
  const PieceKernel kernel = [](const void* op, void* const* to, const void* const* from, Index count) {
    const auto loop = [count, function = *static_cast<const F*>(op)](Out* y, const Loaded<In>*... x) {
#pragma GCC unroll 2
      for (Index i = 0; i < count; ++i) y[i] = convert<Out>(function(static_cast<In>(x[i])...));
    };
    [&]<std::size_t... K>(std::index_sequence<K...> /*sources*/) {
      loop(static_cast<Out*>(to[0]), static_cast<const Loaded<In>*>(from[K])...);
    }(std::index_sequence_for<In...>());
  };
  const Loop::Operand operands[] = {{&out, out.data<Out>(), sizeof(Out)},
                                    {&sources.tensor, sources.data(), sizeof(In)}...};
  run_tiled({kernel, &f, operands});
}

}  // namespace pb::cpu
