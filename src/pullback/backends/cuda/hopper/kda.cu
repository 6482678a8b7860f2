// The order of the chunkwise kernels, and their workspaces.
#include <pullback/backends/cuda/offsets.h>
#include <pullback/backends/cuda/sum.h>

#include <pullback/backends/cuda/hopper/kda.cuh>

namespace pb::cuda::hopper {
namespace {

Tensor mappable(const Tensor& tensor) { return is_mappable(tensor) ? tensor : tensor.copy(); }

template <int D>
KdaArguments<D> arguments_of(const ops::Kda& op) {
  const auto size = [](const Tensor& tensor, int axis) { return static_cast<int>(tensor.size(axis)); };
  return {.chunks = {op.cu_seqlens.data<int>(), size(op.final_state, 0), size(op.q, 1)},
          .heads = size(op.v, 2),
          .group = size(op.v, 2) / size(op.q, 2),
          .scale = static_cast<float>(op.query_scale())};
}

template <class T>
T* items_at(const Buffer& bytes, Index offset = 0) {
  return reinterpret_cast<T*>(bytes.data<std::uint8_t>() + offset);
}

template <int D>
void forward(Stream stream, ops::Kda& op) {
  KdaArguments<D> a = arguments_of<D>(op);
  const bool keeps = op.wants_any_grad();
  const Index item_bytes = sizeof(Factors<D>) + (keeps ? sizeof(Passage<D>) : 0);
  const Buffer bytes = empty({a.items() * item_bytes}, op.q.options(DType::uint8));
  a.factors = items_at<Factors<D>>(bytes);
  if (keeps) {
    a.forward = items_at<Passage<D>>(bytes, a.items() * sizeof(Factors<D>));
    op.chunks = bytes;
  }
  make_factors(stream, a, {mappable(op.q), mappable(op.k), {}, op.g, op.beta});
  scan<D, false>(stream, a, {mappable(op.v), op.initial_state, op.o, op.final_state});
}

template <int D>
void backward(Stream stream, ops::Kda& op) {
  KdaArguments<D> a = arguments_of<D>(op);
  a.factors = items_at<Factors<D>>(op.chunks);
  a.forward = items_at<Passage<D>>(op.chunks, a.items() * sizeof(Factors<D>));
  const bool needs_passages = op.q.wants_grad() || op.k.wants_grad() || op.g.wants_grad() || op.beta.wants_grad();
  const Buffer bytes = empty({needs_passages ? a.items() * Index{sizeof(Passage<D>)} : 0}, op.chunks.options());
  if (needs_passages) a.backward = items_at<Passage<D>>(bytes);
  scan<D, true>(stream, a, {op.o.grad, op.final_state.grad, op.v.grad, op.initial_state.grad});
  if (!needs_passages) return;

  const auto by_value_head = [&](const Buffer& gradient) -> Buffer {
    if (a.group == 1 || !gradient.defined()) return gradient;
    const Buffer shares = empty(op.g.shape(), gradient.options());
    clear_padding(stream, op.cu_seqlens, shares);
    return shares;
  };
  const Buffer dq = by_value_head(op.q.grad), dk = by_value_head(op.k.grad);
  make_gradients(stream, a,
                 {mappable(op.q), mappable(op.k), mappable(op.v), op.g, op.beta, op.o.grad, dq, dk, op.g.grad,
                  op.beta.grad, !op.initial_state.defined()});
  const auto sum_groups = [&](const Buffer& to, const Buffer& from) {
    if (a.group == 1 || !to.defined()) return;
    const Tensor groups = from.reshaped({to.numel() / D, a.group, D});
    sum_into(stream, to, groups, {groups.shape(), {1}});
  };
  sum_groups(op.q.grad, dq);
  sum_groups(op.k.grad, dk);
}

}  // namespace

bool kda_takes(const ops::Kda& op) {
  const Index size = op.q.size(3);
  const bool is_empty = op.o.numel() == 0 || op.final_state.numel() == 0;
  return op.q.dtype() == DType::bf16 && (size == 64 || size == 128) && op.v.size(3) == size && !is_empty;
}

void kda(Stream stream, ops::Kda& op) { op.q.size(3) == 64 ? forward<64>(stream, op) : forward<128>(stream, op); }

void kda_vjp(Stream stream, ops::Kda& op) { op.q.size(3) == 64 ? backward<64>(stream, op) : backward<128>(stream, op); }

}  // namespace pb::cuda::hopper
