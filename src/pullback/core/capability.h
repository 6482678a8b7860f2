// Which cards run which kernels. Internal.
#pragma once

#include <pullback/core/settings.h>

namespace pb::detail {

/// The most specialised path that a card runs, from its `DeviceInfo::capability`. Hopper's instructions exist on sm_90
/// alone, not on later cards.
constexpr KernelPath best_path(int capability) { return capability == 90 ? KernelPath::sm90 : KernelPath::sm80; }

}  // namespace pb::detail
