#include <pullback/nn/schedule.h>

#include <cmath>
#include <numbers>

namespace pb {

double Schedule::operator()(Index step) const {
  require(step >= 1, "schedule: steps count from 1, got ", step);
  if (step <= warmup) return peak * static_cast<double>(step) / static_cast<double>(warmup);
  if (decay == Decay::constant) return peak;
  const double done = step >= steps ? 1 : static_cast<double>(step - warmup) / static_cast<double>(steps - warmup);
  const double left = decay == Decay::linear ? 1 - done : (1 + std::cos(std::numbers::pi * done)) / 2;
  return peak * (floor + (1 - floor) * left);
}

}  // namespace pb
