// `batch_norm` of a channels-last x. Its y and x's gradient are channels-last too.
#pragma once

#include <pullback/backends/channel_norm.h>

namespace pb::cuda {

/// x is channels-last and not empty, and its channels fill whole packs.
bool takes_channels_last(const ops::BatchNorm& op);

void batch_norm_channels_last(Stream stream, ops::BatchNorm& op);
void batch_norm_channels_last_vjp(Stream stream, ops::BatchNorm& op);

}  // namespace pb::cuda
