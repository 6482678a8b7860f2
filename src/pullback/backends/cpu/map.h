// Elementwise loops over strided tensors.
#pragma once

#include <pullback/backends/cpu/parallel.h>
#include <pullback/core/tensor.h>

namespace pb::cpu {

/// An operand of `map`: a tensor that broadcasts to the output or, if that is undefined, a constant.
template <class T>
struct Source {
  const Tensor& tensor;
  T constant{};

  const T* data() const { return tensor.defined() ? tensor.data<T>() : &constant; }
};

/// Where a run of `count` elements starts in each operand, and how it steps. Operand 0 is the output.
using RunBody = std::function<void(Index count, const Index* offsets, const Index* steps)>;

/// Calls `body`, on several threads, for runs that together cover the first operand.
void for_each_run(std::span<const Tensor* const> operands, const RunBody& body);

template <std::size_t... I, class F, class Out, class... In>
void map_run(std::index_sequence<I...> /*operands*/, const F& f, Index count, const Index* offsets, const Index* steps,
             Out* to, const In*... from) {
  to += offsets[0];
  ((from += offsets[I + 1]), ...);
  if (steps[0] == 1 && ((steps[I + 1] == 1) && ...)) {
    for (Index i = 0; i < count; ++i) to[i] = convert<Out>(f(from[i]...));
  } else {
    for (Index i = 0; i < count; ++i) to[i * steps[0]] = convert<Out>(f(from[i * steps[I + 1]]...));
  }
}

/// out = f(sources...), element by element.
template <class Out, class F, class... In>
void map(const Buffer& out, F f, const Source<In>&... sources) {
  const auto body = [&](Index count, const Index* offsets, const Index* steps) {
    map_run(std::index_sequence_for<In...>{}, f, count, offsets, steps, out.data<Out>(), sources.data()...);
  };
  for_each_run(std::array<const Tensor*, sizeof...(In) + 1>{&out, &sources.tensor...}, std::cref(body));
}

}  // namespace pb::cpu
