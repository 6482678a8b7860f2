#include <pullback/lm/model/rope_cache.h>

#include <cmath>
#include <numbers>

namespace pb::lm {

RopeTables RopeCache::rows(Index start, Index count, Index rotary_size, const std::optional<Yarn>& yarn) {
  const std::scoped_lock lock(mutex_);
  RopeTables& tables = tables_[{rotary_size, yarn}];
  const Index length = tables.cos.defined() ? tables.cos.size(0) : 0;
  if (length == 0 || length < start + count) {
    tables = rope_tables(std::max(start + count, 2 * length), frequencies(rotary_size, yarn), device_,
                         yarn ? yarn->table_gain() : 1);
  }
  return {tables.cos.narrowed(0, start, count), tables.sin.narrowed(0, start, count)};
}

std::vector<double> RopeCache::frequencies(Index rotary_size, const std::optional<Yarn>& yarn) const {
  std::vector<double> all;
  for (Index i = 0; i < rotary_size; i += 2) {
    double frequency = std::pow(theta_, -static_cast<double>(i) / static_cast<double>(rotary_size));
    if (const auto& s = scaling_) {
      const double turns = static_cast<double>(s->original_context) * frequency / (2 * std::numbers::pi);
      const double kept = std::clamp((turns - s->low_turns) / (s->high_turns - s->low_turns), 0.0, 1.0);
      frequency *= kept + (1 - kept) / s->factor;
    }
    if (yarn) frequency *= yarn->slowing(i / 2, rotary_size, theta_);
    all.push_back(frequency);
  }
  return all;
}

}  // namespace pb::lm
