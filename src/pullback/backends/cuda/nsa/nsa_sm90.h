// `nsa` and `nsa_select` on Hopper's tensor cores.
#pragma once

#include <pullback/ops/nsa.h>

namespace pb::cuda::sm90 {

/// bf16 heads of 32, 64 or 128 channels; blocks of 16, 32 or 64 tokens, at least one; up to 32 slots.
bool nsa_takes(const ops::Nsa& op);
void nsa(Stream stream, ops::Nsa& op);
void nsa_vjp(Stream stream, ops::Nsa& op);

/// The same heads, in groups of up to 16; blocks of any size, at least one; `top_k` up to 32.
bool nsa_select_takes(const ops::NsaSelect& op);
void nsa_select(Stream stream, ops::NsaSelect& op);

}  // namespace pb::cuda::sm90
