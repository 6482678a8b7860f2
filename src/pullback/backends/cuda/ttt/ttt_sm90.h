// `ttt` with its state on chip: one launch each way.
#pragma once

#include <pullback/ops/ttt.h>

namespace pb::cuda::sm90 {

/// bf16 with d = dh = 64, no Muon steps, and at least one row and one token, be it of the context.
bool ttt_takes(const ops::Ttt& op);
void ttt(Stream stream, ops::Ttt& op);
void ttt_vjp(Stream stream, ops::Ttt& op);

}  // namespace pb::cuda::sm90
