#include <pullback/backends/cuda/device/event.h>
#include <pullback/backends/cuda/device/stream_pool.h>
#include <pullback/backends/cuda/gemm/autotune.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <deque>
#include <thread>

namespace pb::cuda {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int round_count = 5;
constexpr double clear_ratio = 0.97, hopeless_ratio = 1.3;

constinit std::atomic<Index> calls = 0;
constinit std::atomic<Clock::rep> ticks_spent = 0;

void copy_and_wait(Stream stream, void* to, const void* from, std::size_t bytes) {
  if (bytes == 0) return;
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copying");
  check(cudaStreamSynchronize(stream), "running queued work");
}

std::vector<double> time_round(Stream stream, const Candidates& candidates, const std::vector<std::size_t>& order) {
  stall(stream, 1ms);
  candidates.queue(order.back());  // so that the first to be timed does not start on an idle card
  std::deque<CudaEvent> marks;
  marks.emplace_back(stream, true);
  for (const std::size_t candidate : order) {
    for (int run = 0; run < candidates.repeats; ++run) candidates.queue(candidate);
    marks.emplace_back(stream, true);
  }
  std::vector<double> times(candidates.count, HUGE_VAL);
  for (std::size_t i = 0; i < order.size(); ++i) times[order[i]] = marks[i + 1].ms_since(marks[i]);
  return times;
}

std::vector<std::vector<double>> time_rounds(Stream stream, const Candidates& candidates) {
  std::vector<std::size_t> order;
  for (std::size_t candidate = 0; candidate < candidates.count; ++candidate) {
    if (candidates.queue(candidate)) order.push_back(candidate);  // a first run also loads the kernel
  }
  std::vector<std::vector<double>> rounds;
  while (rounds.size() < round_count && order.size() > 1) {
    const std::vector<double>& times = rounds.emplace_back(time_round(stream, candidates, order));
    std::erase_if(order, [&](std::size_t candidate) { return times[candidate] > hopeless_ratio * times[0]; });
    std::ranges::reverse(order);  // no candidate is always timed on the hotter card
  }
  return rounds;
}

}  // namespace

void stall(Stream stream, std::chrono::microseconds time) {
  const auto sleep = [](void* count) {
    std::this_thread::sleep_for(std::chrono::microseconds(reinterpret_cast<std::intptr_t>(count)));
  };
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the number itself is the argument
  check(cudaLaunchHostFunc(stream, sleep, reinterpret_cast<void*>(time.count())), "holding the stream");
}

bool may_autotune(Stream stream) {
  static const Clock::time_point start = Clock::now();
  return Clock::duration(ticks_spent.load()) <= 10s + (Clock::now() - start) / 50 && !is_captured(stream);
}

std::size_t autotune(Stream stream, const Candidates& candidates) {
  check(cudaStreamSynchronize(stream), "running queued work");
  const Clock::time_point start = Clock::now();
  const auto copy = std::make_unique_for_overwrite<std::byte[]>(candidates.kept.size());
  copy_and_wait(stream, copy.get(), candidates.kept.data(), candidates.kept.size());
  const std::size_t chosen = clearly_fastest(time_rounds(stream, candidates));
  copy_and_wait(stream, candidates.kept.data(), copy.get(), candidates.kept.size());
  ticks_spent += (Clock::now() - start).count();
  ++calls;
  return chosen;
}

Index autotune_count() { return calls; }

std::size_t clearly_fastest(const std::vector<std::vector<double>>& rounds) {
  std::size_t chosen = 0;
  double best = clear_ratio;
  for (std::size_t candidate = 1; !rounds.empty() && candidate < rounds[0].size(); ++candidate) {
    std::vector<double> ratios;
    ratios.reserve(rounds.size());
    for (const std::vector<double>& times : rounds) ratios.push_back(times[candidate] / std::max(times[0], 1e-6));
    std::ranges::sort(ratios);
    const double median = ratios[ratios.size() / 2];
    if (median >= best || std::isinf(ratios.back())) continue;
    best = median;
    chosen = candidate;
  }
  return chosen;
}

}  // namespace pb::cuda
