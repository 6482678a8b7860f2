#include <pullback/lm/model/rope_cache.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/reduce.h>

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
  double frequency = std::pow(rope.theta, -2 * pair / size) / rope.linear_factor;
  if (const auto& s = rope.scaling) {
    const double turns = static_cast<double>(s->original_context) * frequency / (2 * std::numbers::pi);
    const double kept = std::clamp((turns - s->low_turns) / (s->high_turns - s->low_turns), 0.0, 1.0);
    frequency *= kept + (1 - kept) / s->factor;
  }
  return rope.yarn ? frequency * yarn_slowing(*rope.yarn, pair, size, rope.theta) : frequency;
}

RopeTables make_tables(const Rope& rope, Index length, Index size, bool is_stretched, Device device) {
  const std::optional<LongRope>& factors = rope.long_rope;
  std::vector<double> frequencies(size / 2);
  for (Index i = 0; i < std::min(size / 2, rope.turning_pairs.value_or(size)); ++i) {
    frequencies[i] = rope_frequency(rope, static_cast<double>(i), static_cast<double>(size));
    if (factors) frequencies[i] /= (is_stretched ? factors->long_factors : factors->short_factors).at(i);
  }
  return rope_tables(length, frequencies, device,
                     (rope.yarn ? rope.yarn->table_gain() : 1) * (factors ? factors->gain : 1));
}

}  // namespace

double Yarn::table_gain() const {
  if (gain) return *gain;
  if (mscale == 0 || mscale_all_dim == 0) return yarn_magnitude(factor, 1);
  return yarn_magnitude(factor, mscale) / yarn_magnitude(factor, mscale_all_dim);
}

double Yarn::score_gain() const { return std::pow(yarn_magnitude(factor, mscale_all_dim), 2); }

RopeTables RopeCache::rows(Index start, Index count, Index rotary_size, const std::optional<Rope>& rope,
                           const Tensor& positions) {
  const std::scoped_lock lock(mutex_);
  const Rope turns = rope.value_or(Rope{.turning_pairs = 0});
  Tables& tables = tables_[{rotary_size, turns}];
  const Index length = tables.usual.cos.defined() ? tables.usual.cos.size(0) : 0;
  if (length == 0 || length < start + count) {
    const Index longer = std::max(start + count, 2 * length);
    tables = {make_tables(turns, longer, rotary_size, false, device_),
              turns.long_rope ? make_tables(turns, longer, rotary_size, true, device_) : RopeTables()};
  }
  const auto part = [&](const RopeTables& all) {
    return RopeTables{all.cos.narrowed(0, start, count), all.sin.narrowed(0, start, count)};
  };
  if (!turns.long_rope || start + count <= turns.long_rope->original_context) return part(tables.usual);
  if (!positions.defined()) return part(tables.stretched);
  // Chosen on the device, since one CUDA graph serves all packed rows of a length.
  const Tensor is_long = max(to(positions, DType::fp32)) >= turns.long_rope->original_context;
  const RopeTables usual = part(tables.usual), stretched = part(tables.stretched);
  return {where(is_long, stretched.cos, usual.cos), where(is_long, stretched.sin, usual.sin)};
}

}  // namespace pb::lm
