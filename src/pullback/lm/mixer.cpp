#include <pullback/lm/attention_mixer.h>

#include <cmath>

namespace pb::lm {
namespace {

template <class M>
std::shared_ptr<Mixer> make(const DecoderConfig& config, TensorOptions options) {
  return std::make_shared<M>(config, options);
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

std::shared_ptr<Mixer> make_mixer(std::string_view name, const DecoderConfig& config, TensorOptions options) {
  for (const auto& [known, factory] : mixers) {
    if (name == known) return factory(config, options);
  }
  fail<InputError>("there is no layer \"", name, "\"; the layers are ", comma_separated(mixer_names()));
}

RopeTables RopeCache::rows(Index start, Index count, Index rotary_size) {
  const std::scoped_lock lock(mutex_);
  RopeTables& tables = tables_[rotary_size];
  const Index length = tables.cos.defined() ? tables.cos.size(0) : 0;
  if (length == 0 || length < start + count) {
    tables = rope_tables(std::max(start + count, 2 * length), rotary_size, device_, theta_);
  }
  return {tables.cos.narrowed(0, start, count), tables.sin.narrowed(0, start, count)};
}

Linear input_projection(const DecoderConfig& config, Index outputs, TensorOptions options) {
  return {config.width, outputs, options, {.bias = false, .deviation = initial_deviation}};
}

Linear output_projection(const DecoderConfig& config, Index inputs, TensorOptions options) {
  const double deviation = initial_deviation / std::sqrt(2 * static_cast<double>(config.layers.size()));
  return {inputs, config.width, options, {.bias = false, .deviation = deviation}};
}

}  // namespace pb::lm
