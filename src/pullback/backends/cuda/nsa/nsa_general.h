// `nsa` and `nsa_select` for any dtype, size and card, in IEEE fp32. All results repeat bit for bit.
#pragma once

#include <pullback/ops/nsa.h>

namespace pb::cuda {

/// The forward saves nothing for the VJP.
void nsa_general(Stream stream, const ops::Nsa& op);
void nsa_general_vjp(Stream stream, const ops::Nsa& op);

void nsa_select_general(Stream stream, const ops::NsaSelect& op);

}  // namespace pb::cuda
