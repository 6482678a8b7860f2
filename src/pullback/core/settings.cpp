#include <pullback/core/capability.h>
#include <pullback/core/capture.h>
#include <pullback/core/settings.h>

#include <atomic>
#include <cstdlib>
#include <utility>

namespace pb {
namespace {

std::string_view environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

constinit std::atomic<bool> deterministic_flag = false, tf32_flag = false;
constinit thread_local KernelPath path_used = KernelPath::general;

std::atomic<bool>& debug_flag() {
  static std::atomic<bool> flag = environment("PULLBACK_DEBUG") == "1";
  return flag;
}

std::atomic<KernelPath>& limit() {
  constexpr const char* name = "PULLBACK_KERNELS";
  static std::atomic<KernelPath> path =
      environment(name).empty() ? KernelPath::sm90 : parse_enum<KernelPath>(environment(name), name);
  return path;
}

}  // namespace

bool detail::caches_gpu_memory() { return environment("PULLBACK_NO_CACHE") != "1"; }

bool deterministic() { return deterministic_flag; }
void set_deterministic(bool on) { deterministic_flag = on; }

bool tf32_allowed() { return tf32_flag; }
void set_tf32_allowed(bool on) { tf32_flag = on; }

bool debug_mode() { return debug_flag(); }
void set_debug_mode(bool on) { debug_flag() = on; }

KernelPath kernel_limit() { return limit(); }
void set_kernel_limit(KernelPath path) { limit() = path; }

bool use_path(KernelPath path) {
  if (path > kernel_limit()) return false;
  if (path > KernelPath::sm80 && path > detail::best_path(backend(Device::cuda).info().capability)) return false;
  path_used = std::max(path_used, path);
  return true;
}

KernelPath take_path_used() { return std::exchange(path_used, KernelPath::general); }

}  // namespace pb
