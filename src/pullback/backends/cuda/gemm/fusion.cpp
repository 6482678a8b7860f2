#include <pullback/autograd/kernel_run.h>
#include <pullback/backends/cuda/gemm/fusion.h>
#include <pullback/core/capability.h>

#include <map>
#include <mutex>

namespace pb::cuda {
namespace {

/// In tiny work, launches cost most, and the fused form has fewer. Small work is not worth timing on Hopper.
constexpr double tiny_flop = 0x1p26, small_flop = 0x1p33;
constexpr Index fewest_rows = 1024;  // with fewer, our one size of tile may leave much of the card idle

bool fuses(Stream stream, const Fusion& fusion, KernelPath best, const std::function<void(KernelPath)>& run) {
  const KernelPath tuned = std::min(best, kernel_limit());
  if (tuned == KernelPath::general) return false;
  const double flop = fusion.flop();
  if (flop < tiny_flop || tuned < best) return true;  // a limit below the card's path asks for those very kernels
  // Ours is known to keep up with cuBLASLt only on Hopper.
  const bool untimed = best == KernelPath::sm90 && fusion.rows >= fewest_rows;
  if (untimed && flop < small_flop) return true;
  const auto queue = [&](std::size_t way) { return run(way == 0 ? tuned : KernelPath::general), true; };
  return fastest_way(stream, fusion, {2, queue}).value_or(untimed ? 0 : 1) == 0;
}

}  // namespace

std::optional<std::size_t> fastest_way(Stream stream, const Fusion& fusion, const Candidates& ways) {
  if (deterministic() || !detail::is_training()) return {};
  static std::mutex mutex;
  static auto* const choices = new std::map<Fusion, std::size_t>;
  std::unique_lock lock(mutex);
  if (const auto found = choices->find(fusion); found != choices->end()) return found->second;
  lock.unlock();
  if (!may_autotune(stream) || !ways.queue(0)) return {};
  std::size_t chosen = 0;
  try {
    for (std::size_t way = 1; way < ways.count; ++way) ways.queue(way);  // so that cuBLASLt's own autotuning is over
    chosen = autotune(stream, ways);
  } catch (const OutOfMemory&) {
    chosen = 0;  // which has just run
  }
  lock.lock();
  if (choices->size() >= 1 << 14) choices->clear();  // ever-changing lengths must not grow it for ever
  return (*choices)[fusion] = chosen;
}

void run_on_fastest_path(Stream stream, const Fusion& fusion, const std::function<void(KernelPath)>& run) {
  const KernelPath best = detail::best_path(backend(Device::cuda).info().capability);
  if (!fuses(stream, fusion, best, run) || !use_path(KernelPath::sm80)) return run(KernelPath::general);
  run(use_path(KernelPath::sm90) ? KernelPath::sm90 : KernelPath::sm80);
}

}  // namespace pb::cuda
