// The chunkwise form of `kda` and `gated_kda`, on either tensor-core path.
#pragma once

#include <pullback/ops/gated_kda.h>

namespace pb::cuda::chunkwise {

/// bf16, with K and V that are multiples of 8, and nothing empty.
bool takes(const Tensor& q, const Tensor& v, const Tensor& cu_seqlens);

/// These leave the padding after `cu_seqlens` alone, and are harmless whatever it holds. Both paths keep the same
/// `chunks`, so either one's backward can follow the other's forward.
void kda(Stream stream, ops::Kda& op);
void kda(Stream stream, ops::GatedKda& op);
void kda_vjp(Stream stream, ops::Kda& op);
void kda_vjp(Stream stream, ops::GatedKda& op);

}  // namespace pb::cuda::chunkwise
