// NF4, the 4-bit format of Dettmers et al., "QLoRA: efficient finetuning of quantized LLMs", as bitsandbytes stores it.
#pragma once

#include <pullback/ops/lora.h>

namespace pb {

/// What the 16 indices stand for.
inline constexpr std::array<float, 16> nf4_levels{
    -1.0F,         -0.696192801F, -0.525073051F, -0.394917488F, -0.284441382F, -0.18477343F, -0.0910500363F, 0.0F,
    0.0795802996F, 0.160930201F,  0.246112302F,  0.337915242F,  0.440709829F,  0.562617004F, 0.722956836F,   1.0F};

/// Row-major element i is nf4_levels[index i] * absmax[i / block_size], rounded to fp32. Blocks ignore the ends of
/// rows, and the last may be short.
struct Nf4Tensor {  // NOLINT(bugprone-exception-escape): as Tensor's assignment
  Tensor packed;    ///< uint8 [ceil(elements / 2)]. The high nibble comes first; an odd count is padded with index 7.
  Tensor absmax;    ///< fp32 [ceil(elements / block_size)]
  Shape shape;
  Index block_size = 64;  ///< A power of two from 32 to 4096.

  /// Throws unless the members fit together.
  void validate() const;
};

namespace ops {

/// In fp32: absmax = max |weight| over a block, and each index is that of the level nearest to weight * (1 / absmax).
/// A tie goes down. A weight that is not finite is an error.
struct Nf4Quantize {
  In<"*S", constant> weight;
  Index block_size = 64;
  Out<"P", DType::uint8> packed{};
  Out<"B", DType::fp32, constant> absmax{};
  PB_OP("nf4_quantize", weight, block_size, packed, absmax);
  static constexpr bool native_fp32 = true;

  void shapes(Dims& d) const;
  void cpu();
  void cuda(Stream stream);
  static void samples(Samples& s);
};

/// The elements of an `Nf4Tensor`, converted to `dtype`.
struct Nf4Dequantize {
  In<"P", DType::uint8> packed;
  In<"B", DType::fp32, frozen> absmax;
  Shape shape;
  Index block_size = 64;
  DType dtype = DType::fp32;
  Out<"*S", constant> weight{};
  PB_OP("nf4_dequantize", packed, absmax, shape, block_size, dtype, weight);
  static constexpr bool native_fp32 = true;

  void shapes(Dims& d) const;
  void cpu();
  void cuda(Stream stream);
  static void samples(Samples& s);
};

/// `lora_linear` with a weight [out_features, K] in NF4. Each pass decodes it into a workspace, which no tape keeps.
struct Nf4Linear {
  In<"*M K", own_grad, saved_for<"lora_a">> x;
  In<"P", DType::uint8, saved_for<"x">> packed;
  In<"B", DType::fp32, frozen, saved_for<"x">> absmax;
  In<"N", optional, own_grad> bias{};
  In<"R K", optional, own_grad, saved> lora_a{};
  In<"N R", optional, own_grad, saved> lora_b{};
  In<"2", DType::int64, optional, saved> key{};
  Index out_features = -1;  ///< Required.
  Index block_size = 64;
  double lora_scale = 1, lora_dropout = 0;
  Out<"*M N"> y{};
  Aux<"...", optional> low_rank{};
  PB_OP("nf4_linear", x, packed, absmax, bias, lora_a, lora_b, key, out_features, block_size, lora_scale, lora_dropout,
        y, low_rank);
  static constexpr bool native_fp32 = true;

  void shapes(Dims& d) const;
  void cpu();
  void cpu_vjp();
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  void compose();
  static void samples(Samples& s);
};

}  // namespace ops

/// On the GPU, a weight that is not finite is reported by the next synchronisation.
Nf4Tensor nf4_quantize(const Tensor& weight, Index block_size = 64, Location where = {});
Tensor nf4_dequantize(const Nf4Tensor& weight, DType dtype = DType::fp32, Location where = {});

/// Undoes double quantisation: absmax[b] = levels[codes[b]] * scales[b / block_size] + offset, in fp32. `codes` is
/// uint8 [B], `levels` fp32 [256] and `scales` fp32 [ceil(B / block_size)]. bitsandbytes calls the five `absmax`,
/// `nested_quant_map`, `nested_absmax`, `nested_offset` and `nested_blocksize`.
Tensor nf4_expand_absmax(const Tensor& codes, const Tensor& levels, const Tensor& scales, double offset,
                         Index block_size = 256, Location where = {});

/// y = x weight^T + bias + lora.scale (dropout(x) lora.a^T) lora.b^T
Tensor nf4_linear(const Tensor& x, const Nf4Tensor& weight, const Tensor& bias = {}, const Lora& lora = {},
                  Location where = {});

}  // namespace pb
