// `kda` for every size, dtype and card.
#pragma once

#include <pullback/ops/kda.h>

namespace pb::cuda {

/// These leave the padding after `cu_seqlens` alone, and are harmless whatever it holds.
void kda_general(Stream stream, ops::Kda& op);
void kda_general_vjp(Stream stream, ops::Kda& op);

}  // namespace pb::cuda
