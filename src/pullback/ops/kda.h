// Kimi Delta Attention.
#pragma once

#include <pullback/autograd/call.h>

namespace pb {
namespace ops {

/// A linear attention whose K x V state decays by channel and is corrected by the delta rule (Kimi Team, "Kimi
/// Linear"). For each sequence and value head, which reads head h / (HV / H) of q and k:
///   S = diag(exp g_t) S;   S += beta_t k_t (v_t - S^T k_t)^T;   o_t = scale S^T q_t
/// With one decay for all channels of a head, it is Gated DeltaNet (Yang et al., "Gated Delta Networks").
/// `chunk_size` (16, 32 or 64) is a hint for tiling, which a kernel may ignore.
struct Kda {
  In<"B T H K", saved, strided> q;
  In<"B T H K", saved, strided> k;
  In<"B T HV V", saved, strided> v;
  In<"B T HV K_or_1", saved, wide> g;
  In<"B T HV", saved> beta;
  In<"N HV K V", saved, optional, wide> initial_state{};
  In<"Offsets", saved, optional, DType::int32> cu_seqlens{};
  std::optional<double> scale{};
  Index chunk_size = 64;
  Out<"B T HV V"> o{};
  Out<"N HV K V", wide, optional_grad> final_state{};
  Aux<"...", optional, wide> checkpoints{};     // of the state, from the GPU kernels that go token by token,
  Aux<"...", optional, wide> residuals{};       // and their v_t - S^T k_t
  Aux<"...", optional, DType::uint8> chunks{};  // all that the chunkwise kernels keep
  PB_OP("kda", q, k, v, g, beta, initial_state, cu_seqlens, scale, chunk_size, o, final_state, checkpoints, residuals,
        chunks);

  static constexpr bool native_fp32 = true;
  static constexpr int max_head_size = 256;
  static constexpr int max_length = 1'000'000'000;  // so that a position rounded up to a chunk fits an int

  double query_scale() const;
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

struct KdaOptions {
  Tensor initial_state;  ///< [N, HV, K, V], at least fp32; zeros by default. N = B unless the input is packed.
  /// Packed sequences, for B = 1: integers [N + 1] that start at 0 and never decrease. Tokens cu_seqlens[n] to
  /// cu_seqlens[n + 1] - 1 have a state of their own. Those from cu_seqlens[N] on are padding, and give zeros.
  Tensor cu_seqlens;
  std::optional<double> scale;  ///< Of q; by default 1 / sqrt(K).
  Index chunk_size = 64;        ///< 16, 32 or 64: a hint for tiling, which a kernel may ignore.
};

struct KdaResult {
  Tensor o;  ///< [B, T, HV, V]
  /// [N, HV, K, V], at least fp32. As the next call's `initial_state`, it continues the sequences.
  Tensor final_state;
};

/// q and k are [B, T, H, K] and v is [B, T, HV, V], where HV is a multiple of H, and K and V are 1 to 256.
/// g [B, T, HV, K or 1] is the log of the decay: at least fp32, finite and at most 0. beta [B, T, HV] lies in [0, 2].
/// Nothing is normalised here; keys longer than 1 can make the state grow. Results repeat bit for bit.
KdaResult kda(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g, const Tensor& beta,
              const KdaOptions& options = {}, Location where = {});

}  // namespace pb
