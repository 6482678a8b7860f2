#include <pullback/backends/cuda/pointwise.cuh>

#include "pointwise_ops.h"

template struct pb::Pointwise<user::Blend>;
