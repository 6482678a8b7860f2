#include "progress.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <iostream>

namespace pb::cli {
namespace {

std::string duration(double seconds) {
  const auto s = convert<Index>(seconds + 0.5);
  return s < 3600 ? fmt::format("{}:{:02}", s / 60, s % 60)
                  : fmt::format("{}:{:02}:{:02}", s / 3600, s / 60 % 60, s % 60);
}

Index terminal_columns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

Progress::Progress(Index steps) : steps_(steps), on_terminal_(isatty(STDERR_FILENO) != 0) {}

Progress::~Progress() {
  if (on_terminal_ && shown_) std::cerr << '\n';
}

void Progress::update(const lm::StepRecord& record) {
  // The first step pays for warming up, so the second replaces it in the averages.
  const double weight = 1 / static_cast<double>(std::clamp<Index>(seen_++, 1, 20));
  seconds_ += weight * (record.seconds - seconds_);
  tokens_ += weight * (static_cast<double>(record.all_tokens) - tokens_);
  since_shown_ += record.seconds;
  if (shown_ && record.step < steps_ && since_shown_ < (on_terminal_ ? 0.1 : 5)) return;
  shown_ = true;
  since_shown_ = 0;

  std::string line = fmt::format("step {:>{}}/{}  loss {:.3f}  {:>7.0f} tokens/s  {:>5} left", record.step,
                                 text(steps_).size(), steps_, record.loss, tokens_ / seconds_,
                                 duration(seconds_ * static_cast<double>(steps_ - record.step)));
  if (!on_terminal_) {
    std::cerr << line + '\n';
    return;
  }
  // A line that wrapped could not be overwritten.
  const Index columns = terminal_columns() - 1;
  if (const Index width = std::min<Index>(30, columns - 61) / 5 * 5; width > 0) {
    const Index done = width * record.step / steps_;
    line = text('[', std::string(done, '#'), std::string(width - done, '.'), "] ", line);
  }
  std::cerr << text('\r', line.substr(0, columns), "\033[K");
}

}  // namespace pb::cli
