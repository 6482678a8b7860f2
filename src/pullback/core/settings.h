// Switches that apply to the whole process.
#pragma once

#include <pullback/core/dtype.h>

namespace pb {

/// On: a run repeats bit for bit. Off (the default): reruns may differ in the order of fp32 sums.
bool deterministic();
void set_deterministic(bool on);

/// On: fp32 matrix products on the GPU may round their operands to TF32. Off by default.
bool tf32_allowed();
void set_tf32_allowed(bool on);

/// On: synchronise after each op, and name the first fault or NaN. `PULLBACK_DEBUG=1` sets the default.
bool debug_mode();
void set_debug_mode(bool on);

/// The threads that a CPU kernel uses; no result depends on it. 0 restores OpenMP's default. The host's own OpenMP
/// settings are left alone.
int cpu_threads();
void set_cpu_threads(int count);

/// Families of CUDA kernels, from the one that takes every shape to the most specialised.
enum class KernelPath : std::uint8_t { general, sm80, sm90 };
constexpr auto names_of(KernelPath /*tag*/) { return std::array{"general", "sm80", "sm90"}; }

/// The most specialised path that may run. `PULLBACK_KERNELS` sets the default.
KernelPath kernel_limit();
void set_kernel_limit(KernelPath limit);

/// For kernels, as the last condition for a tuned path: whether the limit and the card allow it. If so, it is noted.
bool use_path(KernelPath path);
/// The most specialised path that this thread has taken since it last asked.
KernelPath take_path_used();

}  // namespace pb
