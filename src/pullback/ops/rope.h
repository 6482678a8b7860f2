// Rotary position embedding.
#pragma once

#include <pullback/autograd/call.h>

namespace pb {

/// Which of the R rotary channels form pair i: (i, i + R/2), as in Llama and GPT-NeoX; or (2i, 2i + 1), as in GPT-J.
enum class RopeStyle : std::uint8_t { half, interleaved };
constexpr auto names_of(RopeStyle /*tag*/) { return std::array{"half", "interleaved"}; }

namespace ops {

/// Turns pair i, (a, b), into (a c - b s, a s + b c), with c = cos[position, i] and s = sin[position, i]
/// (Su et al., "RoFormer"). Channels past the first R = 2 Pairs stay as they are. The VJP is the same map with -s: the
/// transpose, which is not the inverse if the tables carry a gain.
template <bool InPlace>
struct Rotary {
  In<"B T H D", strided, own_grad> x;
  In<"P Pairs", saved, frozen, DType::fp32> cos;
  In<"P Pairs", saved, frozen, DType::fp32> sin;
  In<"B T", saved, optional, DType::int32> positions;
  RopeStyle style = RopeStyle::half;
  std::conditional_t<InPlace, Out<"B T H D", reused<"x">>, Out<"B T H D", strided>> y{};
  PB_OP(InPlace ? "rope_" : "rope", x, cos, sin, positions, style, y);

  static constexpr bool native_fp32 = true, is_linear = true;

  void shapes(Dims& d) const;
  void cpu();
  void cpu_vjp();
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  static void samples(Samples& s);
};

using Rope = Rotary<false>;
using RopeInPlace = Rotary<true>;

}  // namespace ops

/// fp32 [positions, R/2] each, whatever the dtype of the activations. R is the number of channels that turn.
struct RopeTables {
  Tensor cos, sin;
};

struct RopeOptions {
  Tensor positions;  ///< Integers [B, T]: each token's row of the tables. Without them, token t takes row t.
  RopeStyle style = RopeStyle::half;
};

/// The tables for angles position * theta^(-2i / rotary_size), taken in fp64: in fp32 they are 1e-4 off by position
/// 4096.
RopeTables rope_tables(Index length, Index rotary_size, Device device, double theta = 10000);
/// The tables for angles position * frequencies[i], times `gain`: for rescaled frequencies, as in Llama 3 and YaRN.
RopeTables rope_tables(Index length, std::span<const double> frequencies, Device device, double gain = 1);

/// Turns the first R channels of x, which is [B, T, H, D].
Tensor rope(const Tensor& x, const RopeTables& tables, const RopeOptions& options = {}, Location where = {});
/// `rope` in place: the same bits, written over x, whose history becomes this call.
Tensor rope_(const Tensor& x, const RopeTables& tables, const RopeOptions& options = {}, Location where = {});

}  // namespace pb
