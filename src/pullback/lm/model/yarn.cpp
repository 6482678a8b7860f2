#include <pullback/lm/model/yarn.h>

#include <algorithm>
#include <cmath>
#include <numbers>

namespace pb::lm {
namespace {

double magnitude(double factor, double weight) { return 1 + 0.1 * weight * std::log(factor); }

}  // namespace

double Yarn::slowing(Index pair, Index rotary_size, double theta) const {
  const auto size = static_cast<double>(rotary_size);
  const auto pair_that_turns = [&](double times) {
    return size * std::log(static_cast<double>(original_context) / (2 * std::numbers::pi * times)) /
           (2 * std::log(theta));
  };
  const double first = std::max(std::floor(pair_that_turns(beta_fast)), 0.0);
  const double last = std::min(std::ceil(pair_that_turns(beta_slow)), size - 1);
  const double slowed =
      std::clamp((static_cast<double>(pair) - first) / (last == first ? 1e-3 : last - first), 0.0, 1.0);
  return 1 - slowed + slowed / factor;
}

double Yarn::table_gain() const {
  if (mscale == 0 || mscale_all_dim == 0) return magnitude(factor, 1);
  return magnitude(factor, mscale) / magnitude(factor, mscale_all_dim);
}

double Yarn::score_gain() const { return std::pow(magnitude(factor, mscale_all_dim), 2); }

}  // namespace pb::lm
