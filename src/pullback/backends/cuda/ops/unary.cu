#include <pullback/ops/unary.h>

#include <pullback/backends/cuda/pointwise.cuh>

#define PB_INSTANTIATE(Op, ...) template struct pb::Pointwise<pb::ops::Op, pb::ops::Op::has_slopes>;
PB_EACH_UNARY(PB_INSTANTIATE)
