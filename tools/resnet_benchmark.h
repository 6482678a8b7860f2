// The case `resnet18` of `pullback bench`.
#pragma once

#include <pullback/check/timing.h>

namespace pb::cli {

/// A whole AdamW step of ResNet-18 on 256 images of 224 x 224, as a CUDA graph.
Benchmark resnet_benchmark();

}  // namespace pb::cli
