// `ttt` for any sizes, dtype and card.
#pragma once

#include <pullback/ops/ttt.h>

namespace pb::cuda {

void ttt_general(Stream stream, ops::Ttt& op);
void ttt_general_vjp(Stream stream, const ops::Ttt& op);

}  // namespace pb::cuda
