// Native Sparse Attention.
#pragma once

#include <pullback/autograd/call.h>

namespace pb {
namespace ops {

/// o = sum_b sigmoid(gate_logits_b) softmax(scale q K_b^T) V_b (Yuan et al., "Native Sparse Attention"). With blocks of
/// L tokens, query t sees in branch
///   0, compression: the means of kc and vc over each block that ends at or before t
///   1, selection:   ks and vs at the tokens u <= t whose block u / L is in its row of block_idx
///   2, window:      kw and vw at the tokens t - window < u <= t
/// Query head h uses key and value head h / (Hq / Hkv). A branch that sees nothing gives zeros.
/// `cu_seqlens` packs sequences, as in `attention`: each counts its tokens and blocks from its own start.
struct Nsa {
  In<"B T Hq D", saved, strided> q;
  In<"B T Hkv D", saved, strided> kc, vc, ks, vs, kw, vw;
  In<"B T Hq 3", saved> gate_logits;
  In<"B T Hkv S", saved, DType::int32> block_idx;
  In<"Offsets", saved, optional, DType::int32> cu_seqlens{};
  Index block_size = 64, window = 512;
  std::optional<double> scale{};
  Out<"B T Hq D"> o{};
  Aux<"...", optional> branches{};   // from the tensor cores only: the three outputs before their gates,
  Aux<"...", optional, wide> lse{};  // and the logs of their denominators
  PB_OP("nsa", q, kc, vc, ks, vs, kw, vw, gate_logits, block_idx, cu_seqlens, block_size, window, scale, o, branches,
        lse);

  static constexpr bool native_fp32 = true;

  double score_scale() const;
  void shapes(Dims& d) const;
  void cpu();
  void cpu_vjp();
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  static void samples(Samples& s);
};

/// The blocks that each query's group of heads should select: the first and the latest ones, and then those with the
/// most weight in the compression branch, summed over the group. `cu_seqlens` packs sequences, as in `nsa`; the
/// padding selects nothing.
struct NsaSelect {
  In<"B T Hq D", constant, strided> q;
  In<"B T Hkv D", constant, strided> kc;
  In<"Offsets", optional, DType::int32> cu_seqlens{};
  Index block_size = 64, top_k = 16, init_blocks = 1, local_blocks = 2;
  std::optional<double> scale{};
  Out<"B T Hkv S", DType::int32, held> block_idx{};
  PB_OP("nsa_select", q, kc, cu_seqlens, block_size, top_k, init_blocks, local_blocks, scale, block_idx);

  static constexpr bool native_fp32 = true;

  double score_scale() const;
  void shapes(Dims& d) const;
  void cpu();
  void cuda(Stream stream);
  static void samples(Samples& s);
};

}  // namespace ops

/// The keys and values of the compression, selection and window branches, each [B, T, Hkv, D].
struct NsaKeys {
  Tensor kc, vc, ks, vs, kw, vw;
};

struct NsaOptions {
  Index block_size = 64;
  Index window = 512;           ///< In tokens, the query's own included.
  std::optional<double> scale;  ///< Of the scores; by default 1 / sqrt(D).
  /// Packed sequences, for B = 1: integers [N + 1] that start at 0 and never decrease. Tokens cu_seqlens[n] to
  /// cu_seqlens[n + 1] - 1 give what they would alone, so block_idx counts blocks from the first of them. Those from
  /// cu_seqlens[N] on are padding, which may hold anything and gives zeros.
  Tensor cu_seqlens{};
};

/// q and the result are [B, T, Hq, D], where Hq is a multiple of Hkv, and gate_logits is [B, T, Hq, 3].
/// Each row of the integers block_idx [B, T, Hkv, S] is a set: order and repeats mean nothing, and negative entries and
/// blocks after the query's own are ignored. A last partial block can be selected, but is never pooled.
/// Memory is linear in T. On the GPU, bf16 runs on tensor cores where D is a multiple of 8 up to 128, block_size is
/// 16, 32 or 64, and S is at most 32.
Tensor nsa(const Tensor& q, const NsaKeys& keys, const Tensor& gate_logits, const Tensor& block_idx,
           const NsaOptions& options = {}, Location where = {});

struct NsaSelectOptions {
  Index block_size = 64;
  Index top_k = 16;             ///< Blocks for each query, the forced ones included:
  Index init_blocks = 1;        ///< so many from the start,
  Index local_blocks = 2;       ///< and so many back from the query's own, which is one of them.
  std::optional<double> scale;  ///< Of the scores; by default 1 / sqrt(D).
  Tensor cu_seqlens{};          ///< Packed sequences, as for `nsa`. The rows of the padding are all -1.
};

/// `nsa`'s block_idx, as int32 [B, T, Hkv, top_k]. Each row ascends, and ends with -1 in its unused slots. Only
/// complete blocks compete for the slots that are not forced, and ties go to the lower index. Results repeat bit for
/// bit.
Tensor nsa_select(const Tensor& q, const Tensor& kc, const NsaSelectOptions& options = {}, Location where = {});

}  // namespace pb
