#include <pullback/lm/attention_mixer.h>
#include <pullback/lm/kda_mixer.h>
#include <pullback/lm/mla_mixer.h>
#include <pullback/lm/nsa_mixer.h>
#include <pullback/lm/ttt_mixer.h>
#include <pullback/ops/attention.h>
#include <pullback/ops/view.h>

namespace pb::lm {
namespace {

template <class M>
std::shared_ptr<Mixer> make(const Site& site) {
  return std::make_shared<M>(site);
}

constexpr std::array mixers{
    std::pair{"attention", &make<AttentionMixer>},
    std::pair{"mla", &make<MlaMixer>},
    std::pair{"kda", &make<KdaMixer>},
    std::pair{"nsa", &make<NsaMixer>},
    std::pair{"ttt", &make<TttMixer>},
};

}  // namespace

Tensor append_tokens(Tensor& kept, const Tensor& fresh, Index start) {
  const Index length = start + fresh.size(1);
  if (!kept.defined() || kept.size(1) < length) {
    Shape shape = fresh.shape();
    shape[1] = 2 * length;
    const Tensor larger = empty(shape, fresh.options());
    if (start > 0) assign(larger.narrowed(1, 0, start), kept.narrowed(1, 0, start));
    kept = larger;
  }
  assign(kept.narrowed(1, start, fresh.size(1)), fresh);
  return kept.narrowed(1, 0, length);
}

Tensor as_heads(const Tensor& flat, Index size, Location where) {
  return reshape(flat, {flat.size(0), flat.size(1), flat.cols() / size, size}, where);
}

Tensor attend(const Tensor& q, Tensor k, Tensor v, const MixerContext& context, Index window,
              std::optional<double> scale) {
  if (context.state) {
    k = append_tokens((*context.state)["keys"], k, context.start);
    v = append_tokens((*context.state)["values"], v, context.start);
  }
  const Tensor mixed = attention(q, k, v,
                                 {.causal = true,
                                  .window = k.size(1) > window ? window : 0,
                                  .scale = scale,
                                  .cu_seqlens = context.packing.cu_seqlens});
  return reshape(mixed, {q.size(0), q.size(1), q.size(2) * v.cols()});
}

std::vector<std::string> parse_layers(std::string_view list) {
  std::vector<std::string> layers(1);
  for (const char c : list) {
    if (c == ',') layers.emplace_back();
    if (c != ',' && c != ' ') layers.back() += c;
  }
  return layers;
}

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

}  // namespace pb::lm
