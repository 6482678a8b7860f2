// One pack of each tensor for each thread: with so few registers, a full multiprocessor keeps 64 KiB in flight.
#include <pullback/ops/swiglu.h>
#include <pullback/backends/cuda/kit/glu.cuh>
#include <pullback/backends/cuda/launch.cuh>
#include <pullback/backends/cuda/pack.cuh>

namespace pb::ops {
namespace {

using namespace cuda;

template <class T, int N>
struct Inputs {
  const T *gate, *up;
  Index gate_stride, up_stride, row_packs, packs;

  __device__ void load(Index pack, Pack<T, N>& gates, Pack<T, N>& ups) const {
    const Index row = pack < row_packs ? 0 : pack / row_packs, column = (pack - row * row_packs) * N;
    gates = Pack<T, N>::load(gate + row * gate_stride + column);
    ups = Pack<T, N>::load(up + row * up_stride + column);
  }
};

template <class Gate, class T, int N>
__global__ void swiglu_forward(Inputs<T, N> inputs, T* y) {
  const Index pack = thread_index();
  if (pack >= inputs.packs) return;
  Pack<T, N> gate, up;
  inputs.load(pack, gate, up);
  make_pack<T, N>([&](int i) { return Gate(gate[i]).value * up[i]; }).store(y + pack * N);
}

template <class Gate, class T, int N>
__global__ void swiglu_backward(Inputs<T, N> inputs, const T* dy, T* dgate, T* dup) {
  const Index pack = thread_index();
  if (pack >= inputs.packs) return;
  const auto g = Pack<T, N>::load(dy + pack * N);
  Pack<T, N> gate, up;
  inputs.load(pack, gate, up);
  const auto for_gate = make_pack<T, N>([&](int i) { return Gate(gate[i]).slope * up[i] * g[i]; });
  const auto for_up = make_pack<T, N>([&](int i) { return Gate(gate[i]).value * g[i]; });
  if (dgate) for_gate.store(dgate + pack * N);
  if (dup) for_up.store(dup + pack * N);
}

/// Calls `f.operator()<Gate>(inputs)` with the widest packs that both layouts allow.
template <class F>
void with_inputs(const Swiglu& op, const F& f) {
  if (op.gate.numel() == 0) return;
  const Tensor gate = op.as_rows(op.gate), up = op.as_rows(op.up);
  with_float(gate.dtype(), [&]<class T>() {
    const auto packed = [](const Tensor& m) { return m.is_aligned() && (m.cols() | m.stride(0)) % pack_size<T> == 0; };
    with_pack<T>(packed(gate) && packed(up), [&]<int N>() {
      const Inputs<T, N> inputs{gate.data<T>(), up.data<T>(),    gate.stride(0),
                                up.stride(0),   gate.cols() / N, gate.numel() / N};
      switch (op.activation) {
        case GluActivation::silu: return f.template operator()<GluGate<GluActivation::silu>>(inputs);
        case GluActivation::gelu_tanh: return f.template operator()<GluGate<GluActivation::gelu_tanh>>(inputs);
        case GluActivation::sigmoid: return f.template operator()<GluGate<GluActivation::sigmoid>>(inputs);
      }
    });
  });
}

}  // namespace

void Swiglu::cuda(Stream stream) {
  with_inputs(*this, [&]<class Gate, class T, int N>(Inputs<T, N> inputs) {
    launch(swiglu_forward<Gate, T, N>, per_item(inputs.packs), stream, inputs, y.data<T>());
  });
}

void Swiglu::cuda_vjp(Stream stream) {
  with_inputs(*this, [&]<class Gate, class T, int N>(Inputs<T, N> inputs) {
    launch(swiglu_backward<Gate, T, N>, per_item(inputs.packs), stream, inputs, y.grad.data<T>(), gate.grad.data<T>(),
           up.grad.data<T>());
  });
}

}  // namespace pb::ops
