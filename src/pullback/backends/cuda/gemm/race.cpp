#include <pullback/backends/cuda/device/event.h>
#include <pullback/backends/cuda/device/lanes.h>
#include <pullback/backends/cuda/gemm/race.h>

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

constinit std::atomic<Index> races = 0;
constinit std::atomic<Clock::rep> ticks_spent = 0;

void copy_and_wait(Stream stream, void* to, const void* from, std::size_t bytes) {
  if (bytes == 0) return;
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copying");
  check(cudaStreamSynchronize(stream), "running queued work");
}

std::vector<double> time_round(Stream stream, const Race& race, const std::vector<std::size_t>& order) {
  hold(stream, 1ms);
  race.queue(order.back());  // so that the first to be timed does not start on an idle card
  std::deque<CudaEvent> marks;
  marks.emplace_back(stream, true);
  for (const std::size_t entrant : order) {
    for (int lap = 0; lap < race.laps; ++lap) race.queue(entrant);
    marks.emplace_back(stream, true);
  }
  std::vector<double> times(race.entrants, HUGE_VAL);
  for (std::size_t i = 0; i < order.size(); ++i) times[order[i]] = marks[i + 1].ms_since(marks[i]);
  return times;
}

std::vector<std::vector<double>> time_rounds(Stream stream, const Race& race) {
  std::vector<std::size_t> order;
  for (std::size_t entrant = 0; entrant < race.entrants; ++entrant) {
    if (race.queue(entrant)) order.push_back(entrant);  // a first run also loads the kernel
  }
  std::vector<std::vector<double>> rounds;
  while (rounds.size() < round_count && order.size() > 1) {
    const std::vector<double>& times = rounds.emplace_back(time_round(stream, race, order));
    std::erase_if(order, [&](std::size_t entrant) { return times[entrant] > hopeless_ratio * times[0]; });
    std::ranges::reverse(order);  // nobody is always timed on the hotter card
  }
  return rounds;
}

}  // namespace

void hold(Stream stream, std::chrono::microseconds time) {
  const auto sleep = [](void* count) {
    std::this_thread::sleep_for(std::chrono::microseconds(reinterpret_cast<std::intptr_t>(count)));
  };
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the number itself is the argument
  check(cudaLaunchHostFunc(stream, sleep, reinterpret_cast<void*>(time.count())), "holding the stream");
}

bool may_race(Stream stream) {
  static const Clock::time_point start = Clock::now();
  return Clock::duration(ticks_spent.load()) <= 10s + (Clock::now() - start) / 50 && !is_captured(stream);
}

std::size_t run_race(Stream stream, const Race& race) {
  check(cudaStreamSynchronize(stream), "running queued work");
  const Clock::time_point start = Clock::now();
  const auto copy = std::make_unique_for_overwrite<std::byte[]>(race.kept.size());
  copy_and_wait(stream, copy.get(), race.kept.data(), race.kept.size());
  const std::size_t winner = clear_winner(time_rounds(stream, race));
  copy_and_wait(stream, race.kept.data(), copy.get(), race.kept.size());
  ticks_spent += (Clock::now() - start).count();
  ++races;
  return winner;
}

Index race_count() { return races; }

std::size_t clear_winner(const std::vector<std::vector<double>>& rounds) {
  std::size_t winner = 0;
  double best = clear_ratio;
  for (std::size_t entrant = 1; !rounds.empty() && entrant < rounds[0].size(); ++entrant) {
    std::vector<double> ratios;
    ratios.reserve(rounds.size());
    for (const std::vector<double>& times : rounds) ratios.push_back(times[entrant] / std::max(times[0], 1e-6));
    std::ranges::sort(ratios);
    const double median = ratios[ratios.size() / 2];
    if (median >= best || std::isinf(ratios.back())) continue;
    best = median;
    winner = entrant;
  }
  return winner;
}

}  // namespace pb::cuda
