// The chunkwise form of `kda` and `gated_kda`.
#pragma once

#include <pullback/ops/gated_kda.h>

namespace pb::cuda::sm90 {

/// bf16, with K = V = 64 or 128, and nothing empty.
bool kda_takes(const Tensor& q, const Tensor& v, const Tensor& cu_seqlens);

/// These leave the padding after `cu_seqlens` alone, and are harmless whatever it holds.
void kda(Stream stream, ops::Kda& op);
void kda(Stream stream, ops::GatedKda& op);
void kda_vjp(Stream stream, ops::Kda& op);
void kda_vjp(Stream stream, ops::GatedKda& op);

}  // namespace pb::cuda::sm90
