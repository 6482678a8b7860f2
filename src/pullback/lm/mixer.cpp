#include <pullback/lm/attention_mixer.h>

#include <cmath>
#include <numbers>

namespace pb::lm {
namespace {

template <class M>
std::shared_ptr<Mixer> make(const Site& site) {
  return std::make_shared<M>(site);
}

constexpr std::array mixers{
    std::pair{"attention", &make<AttentionMixer>},
};

}  // namespace

std::vector<std::string> mixer_names() {
  std::vector<std::string> names;
  names.reserve(mixers.size());
  for (const auto& mixer : mixers) names.emplace_back(mixer.first);
  return names;
}

std::shared_ptr<Mixer> make_mixer(std::string_view name, const Site& site) {
  for (const auto& [known, factory] : mixers) {
    if (name == known) return factory(site);
  }
  fail<InputError>("there is no layer \"", name, "\"; the layers are ", comma_separated(mixer_names()));
}

RopeTables RopeCache::rows(Index start, Index count, Index rotary_size) {
  const std::scoped_lock lock(mutex_);
  RopeTables& tables = tables_[rotary_size];
  const Index length = tables.cos.defined() ? tables.cos.size(0) : 0;
  if (length == 0 || length < start + count) {
    tables = rope_tables(std::max(start + count, 2 * length), frequencies(rotary_size), device_);
  }
  return {tables.cos.narrowed(0, start, count), tables.sin.narrowed(0, start, count)};
}

std::vector<double> RopeCache::frequencies(Index rotary_size) const {
  std::vector<double> all;
  for (Index i = 0; i < rotary_size; i += 2) {
    double frequency = std::pow(theta_, -static_cast<double>(i) / static_cast<double>(rotary_size));
    if (const auto& s = scaling_) {
      const double turns = static_cast<double>(s->original_context) * frequency / (2 * std::numbers::pi);
      const double kept = std::clamp((turns - s->low_turns) / (s->high_turns - s->low_turns), 0.0, 1.0);
      frequency *= kept + (1 - kept) / s->factor;
    }
    all.push_back(frequency);
  }
  return all;
}

}  // namespace pb::lm
