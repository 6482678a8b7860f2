#include <pullback/check/timing.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/random.h>

namespace pb {

Timing measure(const Workload& workload, Device device, int repeats) {
  constexpr int warm_ups = 2;
  require(repeats > 0, "measure: repeats must be positive, got ", repeats);
  Backend& queue = backend(device);
  const auto prepare = [&] {
    if (workload.prepare) workload.prepare();
  };
  for (int i = 0; i < warm_ups; ++i) {
    prepare();
    workload.run();
  }

  // One more run gives the memory, before the flush buffer exists.
  Timing timing;
  prepare();
  reset_peak_memory(device);
  take_path_used();
  workload.run();
  timing.path = take_path_used();
  timing.peak_bytes = memory_stats(device).peak;
  queue.synchronize();

  const Index flush_bytes = device == Device::cuda ? std::max(Index{256} << 20, 2 * queue.info().cache) : 0;
  const Tensor flush = empty({flush_bytes / 4}, {DType::fp32, device});
  std::vector<double> times;
  for (int i = 0; i < repeats; ++i) {
    prepare();
    fill(flush, 0);
    const auto start = queue.record();
    workload.run();
    times.push_back(queue.record()->ms_since(*start));
  }
  queue.synchronize();
  std::ranges::sort(times);
  timing.ms = (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2;
  timing.fastest_ms = times.front();
  timing.slowest_ms = times.back();
  return timing;
}

Roofline Roofline::measured(TensorOptions options) {
  const bool gpu = options.device == Device::cuda;
  const auto per_second = [&](double amount, std::function<void()> run) {
    return 1e3 * amount / measure({std::move(run)}, options.device).ms;
  };
  Roofline roofline;
  {
    const Tensor from = zeros({Index{gpu ? 128 : 16} << 20}, {DType::fp32, options.device}), to = from.copy();
    roofline.bytes_per_s = per_second(2 * static_cast<double>(from.bytes()), [&] { assign(to, from); });
  }
  const Index n = !gpu ? 512 : options.dtype == DType::bf16 ? 8192 : 4096;
  const Tensor a = normal({n, n}, options), b = normal({n, n}, options);
  roofline.flop_per_s = per_second(2 * static_cast<double>(n * n * n), [&] { linear(a, b); });
  return roofline;
}

}  // namespace pb
