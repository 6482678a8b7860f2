// The projection to queries, keys and values, with RoPE as the epilogue of its GEMM.
#pragma once

#include <pullback/ops/split_rope.h>
#include <pullback/ops/stacked_linear.h>

namespace pb::ops {

/// q, k, v = `split_rope` of `stacked_linear` of x, in the "half" style, with no norms, dropout or fp8. The fields mean
/// what they do in those ops. The GPU fuses the two in bf16, if RoPE turns the whole of a head of 16, 32, 64 or 128
/// channels. Layers call this op through `project_qkv`.
struct QkvRope {
  In<"B T X", saved, own_grad> x;
  In<"P Pairs", saved, frozen, DType::fp32> cos;
  In<"P Pairs", saved, frozen, DType::fp32> sin;
  In<"B T", saved, optional, DType::int32> positions{};
  InList<"...", optional, saved, own_grad> weights{};
  InList<"...", optional, DType::uint8, saved> packed{};
  InList<"...", optional, DType::fp32, frozen, saved> absmax{};
  InList<"...", optional, own_grad> biases{};
  InList<"...", optional, saved, own_grad> lora_a{}, lora_b{};
  std::vector<Index> out_features{};
  Index block_size = 64;
  double lora_scale = 1;
  Index heads = 0, kv_heads = 0;  ///< Required.
  Out<"B T H D"> q{};
  Out<"B T G D"> k{}, v{};
  Aux<"...", optional> low_rank{};
  PB_OP("qkv_rope", x, cos, sin, positions, weights, packed, absmax, biases, lora_a, lora_b, out_features, block_size,
        lora_scale, heads, kv_heads, q, k, v, low_rank);

  /// The two ops, with copies of this one's fields. `stacked` is the result of the first.
  StackedLinear projection() const;
  SplitRope rotation(const Tensor& stacked) const;
  /// The shape of that result.
  Shape stacked_shape() const;
  /// Takes the layers of `from`.
  void set_layers(const StackedLinear& from);
  void shapes(Dims& d) const;
  void compose();
  bool cuda_applies() const;
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  static void samples(Samples& s);
};

}  // namespace pb::ops
