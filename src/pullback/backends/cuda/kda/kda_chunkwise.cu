// The order of the chunkwise kernels, and their workspaces.
#include <pullback/backends/cuda/kda/kda_chunkwise.h>
#include <pullback/backends/cuda/kit/offsets.h>
#include <pullback/backends/cuda/kit/sum.h>
#include <pullback/backends/cuda/kit/tensor_map_sm90.h>

#include <pullback/backends/cuda/kda/kda_chunkwise.cuh>

namespace pb::cuda::chunkwise {
namespace {

static_assert(max_head_size == ops::Kda::max_head_size);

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

Problem problem_of(const Call& op) {
  const auto size = [](const Tensor& tensor, int axis) { return static_cast<int>(tensor.size(axis)); };
  const auto panels = [](const Tensor& tensor) { return static_cast<int>(ceil_div(tensor.cols(), panel_size)); };
  const Chunks chunks{op.cu_seqlens.data<int>(), size(op.final_state, 0), size(op.q, 1)};
  return {.chunks = chunks,
          .segments = Segments::plan(chunks, size(op.v, 2) * panels(op.v)),
          .heads = size(op.v, 2),
          .group = size(op.v, 2) / size(op.q, 2),
          .key_size = size(op.q, 3),
          .value_size = size(op.v, 3),
          .key_panels = panels(op.q),
          .value_panels = panels(op.v),
          .decays_by_head = op.g.cols() == 1,
          .scale = static_cast<float>(op.scale)};
}

/// Lays the forward's workspaces out from `start`, which may be null to count their bytes.
Index lay_out(Problem& a, bool keeps_passages, std::uint8_t* start) {
  Index bytes = 0;
  const auto place = [&]<class T>(T*& workspace, Index count) {
    workspace = start ? reinterpret_cast<T*>(start + bytes) : nullptr;
    bytes += count * Index{sizeof(T)};
  };
  place(a.factors, a.factors_before(a.items()));
  if (keeps_passages) place(a.forward, a.passages_before(a.items()));
  place(a.scales, a.scales_before(a.items()));
  place(a.transitions, Index{a.segments.cuts} * a.heads * a.key_size * a.key_size);
  return bytes;
}

template <KernelPath Path>
void forward(Stream stream, const Call& op) {
  Problem a = problem_of(op);
  const Buffer bytes = empty({lay_out(a, op.wants_any_grad, nullptr)}, op.q.options(DType::uint8));
  lay_out(a, op.wants_any_grad, bytes.data<std::uint8_t>());
  if (op.wants_any_grad) op.chunks.set(bytes);
  const auto make_factors = a.decays_by_head ? Kernels<Path>::make_head_factors : Kernels<Path>::make_factors;
  make_factors(stream, a, {mappable(op.q), mappable(op.k), {}, op.g, op.beta, op.gate});
  Kernels<Path>::scan(stream, a, {false, mappable(op.v), op.initial_state, op.o, op.final_state});
}

template <KernelPath Path>
void backward(Stream stream, const Call& op) {
  Problem a = problem_of(op);
  lay_out(a, true, Buffer(op.chunks).data<std::uint8_t>());
  const bool needs_passages = op.q.wants_grad() || op.k.wants_grad() || op.g.wants_grad() || op.d_a_log.defined() ||
                              op.d_dt_bias.defined() || op.beta.wants_grad();
  const Index panels = needs_passages ? a.passages_before(a.items()) : 0;
  const Buffer bytes = empty({panels * Index{sizeof(Panel)}}, op.chunks.options());
  if (needs_passages) a.backward = reinterpret_cast<Panel*>(bytes.data<std::uint8_t>());
  Kernels<Path>::scan(stream, a, {true, op.o.grad, op.final_state.grad, op.v.grad, op.initial_state.grad});
  if (!needs_passages) return;

  const auto by_value_head = [&](const Buffer& gradient) -> Buffer {
    if (a.group == 1 || !gradient.defined()) return gradient;
    const Buffer shares = empty({op.q.size(0), op.q.size(1), a.heads, a.key_size}, gradient.options());
    clear_padding(stream, op.cu_seqlens, shares);
    return shares;
  };
  const Buffer dq = by_value_head(op.q.grad), dk = by_value_head(op.k.grad);
  const auto by_item = [&](const Buffer& gradient, Index count) -> Buffer {
    if (!gradient.defined()) return gradient;
    const Shape shape{a.chunks.slots(), a.heads, count};
    return op.cu_seqlens.defined() ? zeros(shape, gradient.options()) : empty(shape, gradient.options());
  };
  const Buffer dlogs = by_item(op.d_a_log, a.key_panels * gate_shares), dbiases = by_item(op.d_dt_bias, a.key_size);
  Kernels<Path>::make_gradients(stream, a,
                                {mappable(op.q), mappable(op.k), mappable(op.v), op.g, op.beta, op.gate, op.o.grad, dq,
                                 dk, op.g.grad, op.beta.grad, dlogs, dbiases, !op.initial_state.defined()});
  if (dlogs.defined()) sum_into(stream, op.d_a_log, dlogs, {dlogs.shape(), {0, 2}});
  if (dbiases.defined()) sum_into(stream, op.d_dt_bias, dbiases, {dbiases.shape(), {0}});
  const auto sum_groups = [&](const Buffer& to, const Buffer& from) {
    if (a.group == 1 || !to.defined()) return;
    const Tensor groups = from.reshaped({to.numel() / a.key_size, a.group, a.key_size});
    sum_into(stream, to, groups, {groups.shape(), {1}});
  };
  sum_groups(op.q.grad, dq);
  sum_groups(op.k.grad, dk);
}

void forward(Stream stream, const Call& op) {
  use_path(KernelPath::sm90) ? forward<KernelPath::sm90>(stream, op) : forward<KernelPath::sm80>(stream, op);
}

void backward(Stream stream, const Call& op) {
  use_path(KernelPath::sm80);
  use_path(KernelPath::sm90) ? backward<KernelPath::sm90>(stream, op) : backward<KernelPath::sm80>(stream, op);
}

}  // namespace

bool takes(const Tensor& q, const Tensor& v, const Tensor& cu_seqlens) {
  const bool is_empty = v.numel() == 0 || (cu_seqlens.defined() && cu_seqlens.numel() == 1);
  return q.dtype() == DType::bf16 && q.cols() % 8 == 0 && v.cols() % 8 == 0 && !is_empty;
}

void kda(Stream stream, ops::Kda& op) { forward(stream, call_of(op, op.g)); }
void kda(Stream stream, ops::GatedKda& op) { forward(stream, call_of(op)); }

void kda_vjp(Stream stream, ops::Kda& op) { backward(stream, call_of(op, op.g)); }
void kda_vjp(Stream stream, ops::GatedKda& op) { backward(stream, call_of(op)); }

}  // namespace pb::cuda::chunkwise
