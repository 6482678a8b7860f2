// One source for both tensor-core paths. A file named *_tiled.cu is compiled twice: for Hopper, into the namespace
// sm90, and for every card, into sm80. The kit gives both the same names.
#pragma once

#include <pullback/core/settings.h>

#ifdef PB_SM90
#define PB_PATH sm90
#else
#define PB_PATH sm80
#endif

namespace pb::cuda::PB_PATH {

inline constexpr KernelPath path = KernelPath::PB_PATH;
inline constexpr bool on_hopper = path == KernelPath::sm90;

}  // namespace pb::cuda::PB_PATH
