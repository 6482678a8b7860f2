// The order of the chunkwise kernels, and their workspaces.
#include <pullback/backends/cuda/kit/offsets.h>
#include <pullback/backends/cuda/kit/sum.h>

#include <pullback/backends/cuda/kda/kda_sm90.cuh>

namespace pb::cuda::sm90 {
namespace {

/// The fields of either op. For `gated_kda`, g is x.
struct Call {
  const Field &q, &k, &v, &g, &beta, &initial_state, &cu_seqlens, &o, &final_state;
  Field& chunks;
  double scale;
  bool wants_any_grad;
  Gate gate{};
  Buffer d_a_log{}, d_dt_bias{};
};

template <class Op>
Call call_of(Op& op, const Field& g) {
  return {op.q,          op.k, op.v,           g,         op.beta,          op.initial_state,
          op.cu_seqlens, op.o, op.final_state, op.chunks, op.query_scale(), op.wants_any_grad()};
}

Call call_of(ops::GatedKda& op) {
  Call call = call_of(op, op.x);
  call.gate = {heads_of<const BFloat16>(op.x), op.A_log.data<float>(), op.dt_bias.data<float>(),
               static_cast<float>(op.lower_bound.value_or(0))};
  call.d_a_log = op.A_log.grad;
  call.d_dt_bias = op.dt_bias.grad;
  return call;
}

template <int D>
KdaArguments<D> arguments_of(const Call& op) {
  const auto size = [](const Tensor& tensor, int axis) { return static_cast<int>(tensor.size(axis)); };
  return {.chunks = {op.cu_seqlens.data<int>(), size(op.final_state, 0), size(op.q, 1)},
          .heads = size(op.v, 2),
          .group = size(op.v, 2) / size(op.q, 2),
          .scale = static_cast<float>(op.scale)};
}

template <class T>
T* items_at(const Buffer& bytes, Index offset = 0) {
  return reinterpret_cast<T*>(bytes.data<std::uint8_t>() + offset);
}

template <int D>
void forward(Stream stream, const Call& op) {
  KdaArguments<D> a = arguments_of<D>(op);
  const bool keeps = op.wants_any_grad;
  const Index item_bytes = sizeof(Factors<D>) + (keeps ? sizeof(Passage<D>) : 0);
  const Buffer bytes = empty({a.items() * item_bytes}, op.q.options(DType::uint8));
  a.factors = items_at<Factors<D>>(bytes);
  if (keeps) {
    a.forward = items_at<Passage<D>>(bytes, a.items() * sizeof(Factors<D>));
    op.chunks.set(bytes);
  }
  make_factors(stream, a, {mappable(op.q), mappable(op.k), {}, op.g, op.beta, op.gate});
  scan<D, false>(stream, a, {mappable(op.v), op.initial_state, op.o, op.final_state});
}

template <int D>
void backward(Stream stream, const Call& op) {
  KdaArguments<D> a = arguments_of<D>(op);
  a.factors = items_at<Factors<D>>(op.chunks);
  a.forward = items_at<Passage<D>>(op.chunks, a.items() * sizeof(Factors<D>));
  const bool needs_passages = op.q.wants_grad() || op.k.wants_grad() || op.g.wants_grad() || op.d_a_log.defined() ||
                              op.d_dt_bias.defined() || op.beta.wants_grad();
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
  const auto by_item = [&](const Buffer& gradient, Index count) -> Buffer {
    if (!gradient.defined()) return gradient;
    const Shape shape{a.chunks.slots(), a.heads, count};
    return op.cu_seqlens.defined() ? zeros(shape, gradient.options()) : empty(shape, gradient.options());
  };
  const Buffer dlogs = by_item(op.d_a_log, gate_shares<D>), dbiases = by_item(op.d_dt_bias, D);
  make_gradients(stream, a,
                 {mappable(op.q), mappable(op.k), mappable(op.v), op.g, op.beta, op.gate, op.o.grad, dq, dk, op.g.grad,
                  op.beta.grad, dlogs, dbiases, !op.initial_state.defined()});
  if (dlogs.defined()) sum_into(stream, op.d_a_log, dlogs, {dlogs.shape(), {0, 2}});
  if (dbiases.defined()) sum_into(stream, op.d_dt_bias, dbiases, {dbiases.shape(), {0}});
  const auto sum_groups = [&](const Buffer& to, const Buffer& from) {
    if (a.group == 1 || !to.defined()) return;
    const Tensor groups = from.reshaped({to.numel() / D, a.group, D});
    sum_into(stream, to, groups, {groups.shape(), {1}});
  };
  sum_groups(op.q.grad, dq);
  sum_groups(op.k.grad, dk);
}

void forward(Stream stream, const Call& op) { op.q.size(3) == 64 ? forward<64>(stream, op) : forward<128>(stream, op); }

void backward(Stream stream, const Call& op) {
  op.q.size(3) == 64 ? backward<64>(stream, op) : backward<128>(stream, op);
}

}  // namespace

bool kda_takes(const Tensor& q, const Tensor& v, const Tensor& cu_seqlens) {
  const Index size = q.size(3);
  const bool is_empty = v.numel() == 0 || (cu_seqlens.defined() && cu_seqlens.numel() == 1);
  return q.dtype() == DType::bf16 && (size == 64 || size == 128) && v.size(3) == size && !is_empty;
}

void kda(Stream stream, ops::Kda& op) { forward(stream, call_of(op, op.g)); }
void kda(Stream stream, ops::GatedKda& op) { forward(stream, call_of(op)); }

void kda_vjp(Stream stream, ops::Kda& op) { backward(stream, call_of(op, op.g)); }
void kda_vjp(Stream stream, ops::GatedKda& op) { backward(stream, call_of(op)); }

}  // namespace pb::cuda::sm90
