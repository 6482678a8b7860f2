#include <pullback/lm/model/rope_cache.h>

#include <algorithm>
#include <cmath>
#include <numbers>

namespace pb::lm {
namespace {

double yarn_magnitude(double factor, double weight) { return 1 + 0.1 * weight * std::log(factor); }

/// What the frequency of one pair of `size` channels is multiplied by.
double yarn_slowing(const Yarn& yarn, double pair, double size, double theta) {
  const auto pair_that_turns = [&](double times) {
    return size * std::log(static_cast<double>(yarn.original_context) / (2 * std::numbers::pi * times)) /
           (2 * std::log(theta));
  };
  const double fast = pair_that_turns(yarn.beta_fast), slow = pair_that_turns(yarn.beta_slow);
  const double first = std::max(yarn.truncate ? std::floor(fast) : fast, 0.0);
  const double last = std::min(yarn.truncate ? std::ceil(slow) : slow, size - 1);
  const double slowed = std::clamp((pair - first) / (last == first ? 1e-3 : last - first), 0.0, 1.0);
  return 1 - slowed + slowed / yarn.factor;
}

double rope_frequency(const Rope& rope, double pair, double size) {
  double frequency = std::pow(rope.theta, -2 * pair / size);
  if (const auto& s = rope.scaling) {
    const double turns = static_cast<double>(s->original_context) * frequency / (2 * std::numbers::pi);
    const double kept = std::clamp((turns - s->low_turns) / (s->high_turns - s->low_turns), 0.0, 1.0);
    frequency *= kept + (1 - kept) / s->factor;
  }
  return rope.yarn ? frequency * yarn_slowing(*rope.yarn, pair, size, rope.theta) : frequency;
}

}  // namespace

double Yarn::table_gain() const {
  if (gain) return *gain;
  if (mscale == 0 || mscale_all_dim == 0) return yarn_magnitude(factor, 1);
  return yarn_magnitude(factor, mscale) / yarn_magnitude(factor, mscale_all_dim);
}

double Yarn::score_gain() const { return std::pow(yarn_magnitude(factor, mscale_all_dim), 2); }

RopeTables RopeCache::rows(Index start, Index count, Index rotary_size, const std::optional<Rope>& rope) {
  const std::scoped_lock lock(mutex_);
  RopeTables& tables = tables_[{rotary_size, rope}];
  const Index length = tables.cos.defined() ? tables.cos.size(0) : 0;
  if (length == 0 || length < start + count) {
    std::vector<double> frequencies(rotary_size / 2);
    for (std::size_t i = 0; rope && i < frequencies.size(); ++i) {
      frequencies[i] = rope_frequency(*rope, static_cast<double>(i), static_cast<double>(rotary_size));
    }
    const double gain = rope && rope->yarn ? rope->yarn->table_gain() : 1;
    tables = rope_tables(std::max(start + count, 2 * length), frequencies, device_, gain);
  }
  return {tables.cos.narrowed(0, start, count), tables.sin.narrowed(0, start, count)};
}

}  // namespace pb::lm
