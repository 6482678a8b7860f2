#include "stop_signals.h"

#include <atomic>
#include <cerrno>
#include <ctime>

namespace pb::cli {
namespace {

std::atomic<int> first_signal;
std::atomic<long long> interrupted_ms;  ///< When the first Ctrl-C or SIGTERM came, or 0.
std::function<void()> on_first_signal;

extern "C" void on_stop_signal(int number) {
  if (first_signal == 0) {
    first_signal = number;
    const Scoped kept(errno, 0);
    on_first_signal();
  }
  if (number != SIGINT && number != SIGTERM) return;
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  const long long ms = now.tv_sec * 1000LL + now.tv_nsec / 1'000'000;
  if (interrupted_ms == 0) interrupted_ms = ms;
  if (ms - interrupted_ms > 1000) {
    std::signal(number, SIG_DFL);
    std::raise(number);
  }
}

}  // namespace

StopSignals::StopSignals(std::function<void()> on_first) {
  on_first_signal = std::move(on_first);
  first_signal = 0;
  interrupted_ms = 0;
  struct sigaction action{};
  action.sa_handler = on_stop_signal;
  action.sa_flags = SA_RESTART;
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    sigaction(numbers[i], nullptr, &previous_[i]);
    const bool under_nohup = numbers[i] == SIGHUP && previous_[i].sa_handler == SIG_IGN;
    if (!under_nohup) sigaction(numbers[i], &action, nullptr);
  }
}

StopSignals::~StopSignals() {
  for (std::size_t i = 0; i < numbers.size(); ++i) sigaction(numbers[i], &previous_[i], nullptr);
}

int StopSignals::received() { return first_signal; }

}  // namespace pb::cli
