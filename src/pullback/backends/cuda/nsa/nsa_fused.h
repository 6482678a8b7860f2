// `nsa` and `nsa_select` on tensor cores. A path here is sm80 or sm90.
#pragma once

#include <pullback/core/settings.h>
#include <pullback/ops/nsa.h>

namespace pb::cuda {

/// bf16 heads of a multiple of 8 channels, up to 128; blocks of 16, 32 or 64 tokens, at least one; up to 32 slots.
bool nsa_fuses(const ops::Nsa& op);
void nsa_fused(Stream stream, KernelPath path, ops::Nsa& op);
/// After a forward on either path.
void nsa_fused_vjp(Stream stream, KernelPath path, ops::Nsa& op);

/// The same heads, in groups of up to 16; blocks of any size, at least one; `top_k` up to 32.
bool nsa_select_fuses(const ops::NsaSelect& op);
template <KernelPath Path>
void nsa_select_fused(Stream stream, ops::NsaSelect& op);

}  // namespace pb::cuda
