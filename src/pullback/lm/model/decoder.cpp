#include <pullback/autograd/tape.h>
#include <pullback/autograd/unfused.h>
#include <pullback/lm/decoder.h>
#include <pullback/lm/model/feed_forward.h>
#include <pullback/ops/add_rms_norm.h>
#include <pullback/ops/arithmetic.h>

namespace pb::lm {
namespace {

constexpr const char *mixer_norm_name = "input_layernorm", *mlp_norm_name = "post_attention_layernorm",
                     *last_norm_name = "model.norm";

/// The residual stream, which is sum + branch. The addition waits for the next norm, which makes it in the same pass.
struct Residual {
  Tensor sum, branch{};

  Tensor total() const { return branch.defined() ? sum + branch : sum; }

  /// The norm of the total, which becomes `sum`.
  Tensor normalize(const char* name, const RmsNorm& norm) {
    const NameScope scope(name);
    if (!branch.defined()) return norm(sum);
    const AddRmsNormResult made = add_rms_norm(sum, std::exchange(branch, {}), norm.weight, norm.eps);
    sum = made.sum;
    return made.y;
  }
};

}  // namespace

struct Decoder::Layer : Block {
  Layer(const Site& site, const LayerDescription& layer)
      : mixer_norm(norm(site, mixer_norm_name, site.decoder.width)),
        mlp_norm(norm(site, mlp_norm_name, site.decoder.width)),
        mixer(child("self_attn", make_mixer(site.within("self_attn"), layer.mixer))),
        feed_forward(child("mlp", make_feed_forward(site.within("mlp"), layer.feed_forward))) {}

  /// A layer that `settles` makes its last addition itself, and leaves no branch.
  Residual operator()(Residual h, const MixerContext& context, bool settles) const {
    h.branch = mixer(h.normalize(mixer_norm_name, *mixer_norm), context);
    h.branch = feed_forward(h.normalize(mlp_norm_name, *mlp_norm));
    return settles ? Residual{h.total()} : h;
  }

  Child<RmsNorm> mixer_norm, mlp_norm;
  Child<Mixer> mixer;
  Child<FeedForward> feed_forward;
};

Decoder::Decoder(Description description, WeightSource&& source)
    : config_(std::move(description)), rope_(std::make_shared<RopeCache>(source.options.device)) {
  check(config_);
  const auto table = [&](const std::string& name) {
    const Shape shape{config_.vocabulary, config_.width};
    return child(name, TokenTable(source.weight(name + ".weight", shape, {0, initial_deviation})));
  };
  embedding_ = table(embedding_module);
  for (const LayerDescription& layer : config_.layers) {
    const std::string name = text("model.layers.", layers_.size());
    layers_.push_back(child(name, Layer({config_, source, projections_, name + '.', layer.norms}, layer)));
  }
  norm_ = norm({config_, source, projections_, "", config_.last_norm}, last_norm_name, config_.width);
  head_ = config_.tied ? embedding_ : table(head_module);
}

std::map<std::string, double> Decoder::lr_scales() const {
  std::map<std::string, double> all;
  const auto add = [&](const char* name, const TokenTable& table) {
    if (table.rows().defined()) all[text(name, '.', TokenTable::rows_name)] = table.lr_scale();
  };
  add(embedding_module, *embedding_);
  if (!config_.tied) add(head_module, *head_);
  return all;
}

Tensor Decoder::operator()(const Tensor& ids, const ForwardOptions& options) const {
  require(ids.rank() == 2, "decoder: ids must have shape [B, T], got ", ids);
  Cache* cache = options.cache;
  const Packing& packing = options.packing;
  if (packing.cu_seqlens.defined() || packing.positions.defined()) {
    require(packing.cu_seqlens.defined() && packing.positions.defined() && ids.size(0) == 1 && !cache,
            "decoder: packing needs both cu_seqlens and positions, one row of ids, and no cache");
  }
  std::optional<Untaped> untaped;
  if (cache) {
    require(cache->length == 0 || (cache->rows == ids.size(0) && cache->layers.size() == layers_.size()),
            "decoder: the cache holds ", cache->rows, " rows of ", cache->layers.size(), " layers, but the call has ",
            ids.size(0), " of ", layers_.size());
    if (cache->length == 0) *cache = {ids.size(0), 0, std::vector<NamedTensors>(layers_.size())};
    untaped.emplace();
  }

  Residual h{embedding_(ids)};
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    const MixerContext context{cache ? cache->length : 0, rope_, cache ? &cache->layers[i] : nullptr, packing};
    if (options.recompute) {  // settled, so that the tape keeps one tensor for a layer, not two
      h.sum = recompute([layer = layers_[i], h, context] { return layer(h, context, true).sum; });
    } else {  // with fusions off, a layer's result appears under its own name
      h = layers_[i](std::move(h), context, Unfused::active());
    }
  }
  if (cache) cache->length += ids.size(1);
  return h.normalize(last_norm_name, *norm_);
}

Tensor Decoder::logits(const Tensor& hidden) const {
  const NameScope scope(head_module);
  return head_->logits(hidden);
}

Tensor Decoder::loss(const Tensor& ids, const Tensor& targets, const ForwardOptions& options) const {
  const Tensor hidden = (*this)(ids, options);
  const NameScope scope(head_module);
  return head_->loss(hidden, targets, no_target);
}

}  // namespace pb::lm
