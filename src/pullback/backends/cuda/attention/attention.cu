// Attention on the GPU: the small passes that every path needs, and the choice of path.
#include <pullback/backends/cuda/kit/offsets.h>
#include <pullback/backends/cuda/kit/sum.h>
#include <pullback/backends/cuda/kit/tensor_map_sm90.h>
#include <pullback/ops/gated_attention.h>
#include <pullback/ops/mla_attention.h>

#include <pullback/backends/cuda/attention/attention.cuh>
#include <pullback/backends/cuda/kit/logistic.cuh>
#include <pullback/backends/cuda/pack.cuh>

namespace pb::cuda {
namespace {

__global__ void find_sequences(TokenRange* sequences, int tokens, const int* offsets, Index count) {
  const Index i = thread_index();
  if (i < tokens) sequences[i] = sequence_of(static_cast<int>(i), offsets, count, tokens);
}

/// Each token's `TokenRange`; undefined unless the input is packed.
Buffer sequences_of(Stream stream, const ops::Attention& op) {
  if (!op.cu_seqlens.defined()) return {};
  const Index tokens = op.q.size(1), count = op.cu_seqlens.numel();
  const Buffer sequences = empty({tokens, 2}, op.cu_seqlens.options());
  launch(find_sequences, per_item(tokens), stream, reinterpret_cast<TokenRange*>(sequences.data<int>()),
         static_cast<int>(tokens), op.cu_seqlens.data<int>(), count);
  return sequences;
}

/// `shape` is the plane's, with its padding. A warp writes 8 rows of 16 columns, so that neither orientation reads
/// scattered bytes.
__global__ void write_bias(float* to, const ScoreBias<float> bias, bool by_key, float scale, std::array<Index, 4> shape,
                           Index columns) {
  const Index across = ceil_div(shape[3], 16), down = ceil_div(shape[2], 8), warp = thread_index() / 32;
  const Index first = warp % across * 16 + threadIdx.x % 4 * 4, row = warp / across % down * 8 + threadIdx.x % 32 / 4;
  const Index plane = warp / across / down, batch = plane / shape[1], head = plane % shape[1];
  if (batch >= shape[0] || row >= shape[2]) return;
  for (Index col = first; col < std::min(first + 4, shape[3]); ++col) {
    to[(plane * shape[2] + row) * shape[3] + col] =
        col < columns ? bias.at(batch, head, by_key ? col : row, by_key ? row : col) / scale : 0;
  }
}

/// The plane lies in `memory`. With dropout alone it is one zero, which spares the kernels a test.
BiasPlane bias_plane(Stream stream, const ops::Attention& op, bool by_key, Buffer& memory) {
  const ScoreBias<float> bias(op);
  if ((!bias && op.dropout == 0) || op.score_shape().numel() == 0) return {};
  const auto size = [&](int axis) { return bias.varies(axis) ? op.score_shape()[axis] : 1; };
  const Index rows = size(by_key ? 3 : 2), columns = size(by_key ? 2 : 3);
  const std::array shape{size(0), size(1), rows, columns > 1 ? round_up(columns, 16) + BiasPlane::padding : 1};
  memory = empty({shape[0], shape[1], shape[2], shape[3]}, {DType::fp32, Device::cuda});
  launch(write_bias, per_item(32 * shape[0] * shape[1] * ceil_div(rows, 8) * ceil_div(shape[3], 16)), stream,
         memory.data<float>(), bias, by_key, static_cast<float>(op.score_scale()), shape, columns);
  const auto stride = [&](int axis) { return shape[axis] > 1 ? memory.stride(axis) : 0; };
  return {memory.data<float>(),       stride(0),  stride(1), static_cast<int>(stride(2)),
          static_cast<int>(rows - 1), columns > 1};
}

constexpr int lanes_per_query = 8;

/// With an output gate, where dO and the gate's gradient go. The second may be null.
template <class T>
struct GateCotangents {
  Heads<T> d_o, dgate;
};

/// The padded length is a multiple of the queries in a block, so the grid is exact. The kernel mostly waits for its
/// loads, so it clears the workspace of the later ones on the way. If `Gated`, a.o and a.d_o are those after
/// the gate: see output_gate.cuh.
template <class T, int N, bool Gated = false>
__global__ void find_statistics(const AttentionArguments<T> a, float4* workspace, Index count, float* dsinks,
                                GateCotangents<T> to) {
#pragma unroll 1
  for (Index i = thread_index(); i < count; i += Index{gridDim.x} * blockDim.x) workspace[i] = {};
  const Index row = thread_index() / lanes_per_query, query = row % a.statistics.padded_length;
  const Index flat_head = row / a.statistics.padded_length, batch = flat_head / a.heads, head = flat_head % a.heads;
  const int lane = static_cast<int>(threadIdx.x % lanes_per_query);
  float lse = INFINITY, delta = 0;
  if (query < a.by_query.real_rows()) {
    lse = a.lse[flat_head * a.by_query.rows + query];
    for (int c = lane * N; c < a.v_size; c += lanes_per_query * N) {
      const auto o = Pack<T, N>::load(a.o.at(batch, query, head) + c);
      const auto d_o = Pack<T, N>::load(a.d_o.at(batch, query, head) + c * a.d_o.channel_stride);
#pragma unroll
      for (int i = 0; i < N; ++i) delta = fmaf(o[i], d_o[i], delta);
      if constexpr (Gated) {
        const auto gate = Pack<T, N>::load(a.gate.at(batch, query, head) + c);
        store_whole(to.d_o.at(batch, query, head) + c,
                    make_pack<T, N>([&](int i) { return d_o[i] * Logistic(gate[i]).value(); }));
        const auto dgate = make_pack<T, N>([&](int i) { return d_o[i] * o[i] * Logistic(gate[i]).complement(); });
        if (to.dgate.data) store_whole(to.dgate.at(batch, query, head) + c, dgate);
      }
    }
  }
  delta = warp_reduce<Sum, lanes_per_query>(delta);
  if (lane > 0) return;
  a.statistics.lse2[row] = lse * std::numbers::log2e_v<float>;
  a.statistics.delta[row] = delta;
  if (dsinks) dsinks[row] = -expf(a.sinks[head] - lse) * delta;
}

using KeyTail = AttentionTensors::KeyTail;

bool is_wide(const ops::Attention& op) { return std::max(op.q.cols(), op.v.cols()) > widest_fused_head; }

KernelPath path_of(const ops::Attention& op) {
  if (op.q.dtype() != DType::bf16 || op.q.size(2) == 0 || (op.q.cols() | op.v.cols()) % 8 != 0)
    return KernelPath::general;
  const bool is_empty = op.q.numel() == 0 || op.k.numel() == 0;
  if (is_empty && is_wide(op)) return KernelPath::general;
  if (!is_empty && !is_wide(op) && use_path(KernelPath::sm90)) return KernelPath::sm90;
  return use_path(KernelPath::sm80) ? KernelPath::sm80 : KernelPath::general;
}

/// Of a tensor that may be undefined.
Tensor channels_of(const Tensor& heads, Index first, Index count) {
  return heads.defined() ? heads.narrowed(3, first, count) : Tensor();
}

/// One call: its path, and the tensors that must outlive the launches.
class Call {
 public:
  /// With a `tail`, which only Hopper's kernels take, op.k is the front of the keys. With a `gate`, which only the
  /// fused kernels take, op.o is the gated output.
  Call(Stream stream, const ops::Attention& op, const KeyTail& tail = {}, const Field* gate = nullptr)
      : stream_(stream),
        op_(op),
        gate_(gate),
        path_(tail.k.defined() ? KernelPath::sm90 : path_of(op)),
        q_(readable(op.q)),
        k_(readable(op.k)),
        v_(readable(op.v)),
        sequences_(sequences_of(stream, op)) {
    using sm90::key_front;
    if (tail.k.defined()) {
      tail_ = {readable(tail.k), tail.dk};
    } else if (path_ == KernelPath::sm90 && sm90::qk_tile_for(k_.cols(), v_.cols()) == key_front + sm90::key_tail) {
      const Index rest = k_.cols() - key_front;
      tail_ = {channels_of(k_, key_front, rest), channels_of(op.k.grad, key_front, rest)};
    }
  }

  template <class T>
  void forward() {
    const AttentionArguments<T> a = arguments<T>();
    if constexpr (std::is_same_v<T, BFloat16>) {
      if (path_ == KernelPath::sm90) return sm90::attention(stream_, a, {q_, k_, v_, {}, tail_});
      if (path_ == KernelPath::sm80)
        return is_wide(op_) ? attention_by_gemm(stream_, a, op_) : attention_sm80(stream_, a);
    }
    attention_general(stream_, a);
  }

  template <class T>
  void backward() {
    AttentionArguments<T> a = arguments<T>();
    const Tensor cotangent = readable(op_.o.grad);
    const Buffer ungated = gate_ ? empty(cotangent.shape(), cotangent.options()) : Tensor();
    const Tensor d_o = gate_ ? Tensor(ungated) : cotangent;
    const Index length = RowStatistics::length_for(q_.size(1));
    const Index rows = q_.size(0) * q_.size(2) * length;
    const Buffer statistics = empty({2, rows}, q_.options(DType::fp32));
    a.d_o = heads_of<const T>(d_o);
    a.dq = heads_of<T>(op_.q.grad);
    a.dk = heads_of<T>(op_.k.grad);
    a.dv = heads_of<T>(op_.v.grad);
    a.statistics = {statistics.data<float>(), statistics.data<float>() + rows, length};
    a.bias_by_key = bias_plane(stream_, op_, true, bias_by_key_);
    const auto prepare = [&](float* workspace, Index size) {
      const PartialSums dsinks(op_.sinks.grad, {q_.size(0), q_.size(2), length}, {0, 2});
      AttentionArguments<T> given = a;
      given.d_o = heads_of<const T>(cotangent);
      const GateCotangents<T> to{heads_of<T>(ungated), gate_ ? heads_of<T>(gate_->grad) : Heads<T>()};
      with_pack<T>(has_aligned_heads(op_.o) && has_aligned_heads(cotangent), [&]<int N>() {
        constexpr bool can_gate = std::is_same_v<T, BFloat16> && N > 1;
        launch(gate_ ? find_statistics<T, N, can_gate> : find_statistics<T, N>, per_item(rows * lanes_per_query),
               stream_, given, reinterpret_cast<float4*>(workspace), size / 4, dsinks.data(), to);
      });
      dsinks.add_up(stream_);
      if (op_.bias.wants_grad()) find_bias_gradient(a);
    };
    if constexpr (std::is_same_v<T, BFloat16>) {
      if (path_ == KernelPath::sm90) {
        const bool repeatable = deterministic();
        const Buffer workspace = empty({sm90::attention_workspace(a, repeatable)}, statistics.options());
        prepare(workspace.data<float>(), workspace.numel());
        return sm90::attention_vjp(stream_, a, {q_, k_, v_, d_o, tail_}, repeatable, workspace);
      }
    }
    prepare(nullptr, 0);
    if constexpr (std::is_same_v<T, BFloat16>) {
      if (path_ == KernelPath::sm80)
        return is_wide(op_) ? attention_by_gemm_vjp(stream_, a, op_) : attention_sm80_vjp(stream_, a);
    }
    attention_general_vjp(stream_, a);
  }

 private:
  template <class T>
  void find_bias_gradient(const AttentionArguments<T>& a) const {
    const Buffer& gradient = op_.bias.grad;
    const Shape shape = broadcast_shapes({1, 1, q_.size(1), k_.size(1)}, gradient.shape());
    const Buffer ds = shape.numel() == gradient.numel() ? gradient.reshaped(shape) : empty(shape, gradient.options());
    attention_bias_gradient(stream_, a, ds);
    if (ds.numel() != gradient.numel()) sum_into(stream_, gradient, ds, ops::Reduction::onto(shape, gradient.shape()));
  }

  /// A copy costs far less than leaving the tensor cores.
  Tensor readable(const Tensor& tensor) const {
    if (path_ == KernelPath::sm90) return mappable(tensor);
    return (path_ == KernelPath::general && !gate_) || has_aligned_heads(tensor) ? tensor : tensor.copy();
  }

  template <class T>
  AttentionArguments<T> arguments() {
    const auto mask = AttentionMask::of(q_.size(1), k_.size(1), op_.causal, op_.window,
                                        reinterpret_cast<const TokenRange*>(sequences_.data<int>()));
    auto a = AttentionArguments<T>::of(q_, k_, v_, op_.o, op_.lse, op_.score_scale(), mask);
    a.bias_by_query = bias_plane(stream_, op_, false, bias_by_query_);
    a.dropout = ScoreDropout(op_);
    a.sinks = op_.sinks.data<float>();
    if (gate_) a.gate = heads_of<const T>(*gate_);
    return a;
  }

  Stream stream_;
  const ops::Attention& op_;
  const Field* gate_;
  KernelPath path_;
  Tensor q_, k_, v_;
  Buffer sequences_, bias_by_query_, bias_by_key_;
  KeyTail tail_;
};

/// The same call, with the front of the keys and the values as slices of kv_latent, and their gradients likewise.
ops::Attention sliced(const ops::MlaAttention& op) {
  const auto keys = [&](const Tensor& latent) { return channels_of(latent, 0, op.d_nope()); };
  const auto values = [&](const Tensor& latent) { return channels_of(latent, op.d_nope(), op.o.cols()); };
  ops::Attention whole{op.q, keys(op.kv_latent), values(op.kv_latent), op.cu_seqlens, op.causal, op.window, op.scale};
  whole.o = op.o;
  whole.lse = op.lse;
  whole.o.grad = op.o.grad;
  whole.q.grad = op.q.grad;
  whole.k.grad = keys(op.kv_latent.grad);
  whole.v.grad = values(op.kv_latent.grad);
  return whole;
}

/// The same call but for the gate.
ops::Attention without_gate(const ops::GatedAttention& op) {
  ops::Attention plain{op.q, op.k, op.v, op.cu_seqlens, op.causal, op.window, op.scale};
  plain.o = op.o;
  plain.lse = op.lse;
  plain.o.grad = op.o.grad;
  plain.q.grad = op.q.grad;
  plain.k.grad = op.k.grad;
  plain.v.grad = op.v.grad;
  return plain;
}

Tensor as_one_head(const Tensor& k_pe) { return k_pe.reshaped({k_pe.size(0), k_pe.size(1), 1, k_pe.cols()}); }

}  // namespace
}  // namespace pb::cuda

namespace pb::ops {

void Attention::cuda(Stream stream) {
  cuda::check_offsets(stream, *this, q.size(1));
  cuda::with_float(q.dtype(), [&]<class T>() { cuda::Call(stream, *this).forward<T>(); });
}

void Attention::cuda_vjp(Stream stream) {
  cuda::with_float(q.dtype(), [&]<class T>() { cuda::Call(stream, *this).backward<T>(); });
}

bool GatedAttention::cuda_applies() const {
  const Attention plain{q, k, v};
  return q.numel() > 0 && k.numel() > 0 && !cuda::is_wide(plain) && cuda::path_of(plain) != KernelPath::general;
}

void GatedAttention::cuda(Stream stream) {
  cuda::check_offsets(stream, *this, q.size(1));
  cuda::Call(stream, cuda::without_gate(*this), {}, &gate).forward<BFloat16>();
}

void GatedAttention::cuda_vjp(Stream stream) {
  cuda::clear_padding(stream, cu_seqlens, gate.grad);
  cuda::Call(stream, cuda::without_gate(*this), {}, &gate).backward<BFloat16>();
}

bool MlaAttention::cuda_applies() const {
  const bool tiled =
      d_nope() == cuda::sm90::key_front && k_pe.cols() == cuda::sm90::key_tail && kv_latent.cols() - d_nope() == 128;
  return tiled && q.dtype() == DType::bf16 && q.numel() > 0 && kv_latent.numel() > 0 && use_path(KernelPath::sm90);
}

void MlaAttention::cuda(Stream stream) {
  cuda::check_offsets(stream, *this, q.size(1));
  cuda::Call(stream, cuda::sliced(*this), {cuda::as_one_head(k_pe), {}}).forward<BFloat16>();
}

void MlaAttention::cuda_vjp(Stream stream) {
  const Shape by_head{k_pe.size(0), k_pe.size(1), kv_latent.size(2), k_pe.cols()};
  const Buffer shares = k_pe.wants_grad() ? empty(by_head, k_pe.options()) : Tensor();
  cuda::Call(stream, cuda::sliced(*this), {cuda::as_one_head(k_pe), shares}).backward<BFloat16>();
  if (shares.defined()) cuda::sum_into(stream, k_pe.grad, shares, Reduction(by_head, {2}));
}

}  // namespace pb::ops
