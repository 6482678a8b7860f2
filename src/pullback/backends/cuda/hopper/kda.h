// The chunkwise form of `kda`.
#pragma once

#include <pullback/ops/kda.h>

namespace pb::cuda::hopper {

/// bf16, with K = V = 64 or 128, and nothing empty.
bool kda_takes(const ops::Kda& op);

/// These leave the padding after `cu_seqlens` alone, and are harmless whatever it holds.
void kda(Stream stream, ops::Kda& op);
void kda_vjp(Stream stream, ops::Kda& op);

}  // namespace pb::cuda::hopper
