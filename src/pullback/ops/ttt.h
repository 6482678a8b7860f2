// Test-time training.
#pragma once

#include <pullback/autograd/call.h>

namespace pb {
namespace ops {

/// Each batch row owns an MLP, f(x) = (silu(x W0) * x W2) W1, which is trained on k and v, one step a chunk, and
/// evaluated on q (Zhang et al., "Test-Time Training Done Right"). With U the gradient of sum_t lr_t <f(k_t), v_t>:
///   X = newton_schulz(U / (|U| + 1e-7));   Y = W + X;   W = Y n / (column norms of Y + 1e-5)
/// n is the column norms of the weights that came in. No gradient flows through it.
/// `cu_seqlens` cuts every row into N sequences, each of which starts from the row's weights and context. S is N B.
struct Ttt {
  In<"B L d", saved> q, k, v;
  In<"B d dh", saved> w0;
  In<"B dh d", saved> w1;
  In<"B d dh", saved> w2;
  In<"B L 1", saved, wide> lr0, lr1, lr2;
  In<"B T d", saved, optional> ctx_k{}, ctx_v{};
  In<"B T 1", saved, optional, wide> ctx_lr0{}, ctx_lr1{}, ctx_lr2{};
  Index chunk_size = 64, muon_steps = 0;
  bool causal = true;
  In<"Offsets", saved, optional, DType::int32> cu_seqlens{};
  Out<"B L d"> o{};
  Out<"S d dh", optional_grad> w0_out{};
  Out<"S dh d", optional_grad> w1_out{};
  Out<"S d dh", optional_grad> w2_out{};
  Aux<"B dh", held, wide> n0{};  // the column norms that every update restores
  Aux<"B d", held, wide> n1{};
  Aux<"B dh", held, wide> n2{};
  Aux<"...", optional> steps{};  // from the kernels that keep their state on chip: W and U of each update
  // From the general GPU kernels: W before and after each update, in fp32 and as the products read it; and each U, with
  // sums of its squares.
  Aux<"...", optional, wide> states{};
  Aux<"...", optional> operands{};
  Aux<"...", optional, wide> updates{}, squares{};
  PB_OP("ttt", q, k, v, w0, w1, w2, lr0, lr1, lr2, ctx_k, ctx_v, ctx_lr0, ctx_lr1, ctx_lr2, chunk_size, muon_steps,
        causal, cu_seqlens, o, w0_out, w1_out, w2_out, n0, n1, n2, steps, states, operands, updates, squares);

  static constexpr bool native_fp32 = true;
  static constexpr double update_eps = 1e-7, column_eps = 1e-5;
  static constexpr Index max_muon_steps = 5;
  static constexpr Index max_packed_length = 1 << 29;  // and count of sequences, so that kernels can index them by int

  /// T, or 0 with no context.
  Index context_length() const { return ctx_k.defined() ? ctx_k.size(1) : 0; }
  /// N, or 1 unless the rows are packed.
  Index sequences() const { return cu_seqlens.defined() ? cu_seqlens.numel() - 1 : 1; }
  std::array<const Field*, 6> token_inputs() const { return {&q, &k, &v, &lr0, &lr1, &lr2}; }
  /// Those that the sequences of a row share.
  std::array<const Field*, 8> shared_inputs() const {
    return {&w0, &w1, &w2, &ctx_k, &ctx_v, &ctx_lr0, &ctx_lr1, &ctx_lr2};
  }
  /// Whether a VJP may follow.
  bool wants_any_grad() const;
  void shapes(Dims& d) const;
  void cpu();
  void cpu_vjp();
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  static void samples(Samples& s);
};

}  // namespace ops

/// The fast weights: w0 and w2 are [B, d, dh], and w1 is [B, dh, d].
struct TttWeights {
  Tensor w0, w1, w2;
};

/// Each token's learning rate for each matrix: [B, tokens, 1], at least fp32, of any sign.
struct TttRates {  // NOLINT(bugprone-exception-escape): as Tensor's assignment
  Tensor lr0, lr1, lr2;
};

/// Pairs that are learnt in one step, before the first chunk. k and v are [B, T, d]. Give all five tensors or none.
struct TttContext {  // NOLINT(bugprone-exception-escape): as Tensor's assignment
  Tensor k, v;
  TttRates rates;
};

struct TttOptions {
  TttContext context;
  Index chunk_size = 64;  ///< Tokens to an update. The last chunk may be shorter.
  Index muon_steps = 0;   ///< 0 to 5 Newton-Schulz steps on each update.
  bool causal = true;     ///< Whether a chunk's queries see the weights from before its own update.
  /// Packed sequences: integers [N + 1] that start at 0 and never decrease. In every batch row, tokens cu_seqlens[n] to
  /// cu_seqlens[n + 1] - 1 give what they would alone, with that row's weights and context. Those from cu_seqlens[N] on
  /// are padding, and give zeros.
  Tensor cu_seqlens;
};

struct TttResult {
  Tensor o;  ///< [B, L, d]
  /// After the last chunk's update. A later call can start from them, at a chunk's edge. Of packed sequences there are
  /// N B, and those of sequence n in batch row b come at n B + b.
  TttWeights weights;
};

/// q, k and v are [B, L, d]. Every input gets a gradient, through all the updates. Results repeat bit for bit.
TttResult ttt(const Tensor& q, const Tensor& k, const Tensor& v, const TttWeights& weights, const TttRates& rates,
              const TttOptions& options = {}, Location where = {});

}  // namespace pb
