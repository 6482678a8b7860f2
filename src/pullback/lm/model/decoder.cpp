#include <pullback/autograd/tape.h>
#include <pullback/autograd/unfused.h>
#include <pullback/lm/decoder.h>
#include <pullback/lm/model/layer.h>
#include <pullback/ops/arithmetic.h>

#include <map>

namespace pb::lm {
namespace {

constexpr const char* last_norm_name = "model.norm";

std::optional<Index> kv_source_of(const LayerDescription& layer) {
  const auto* attention = std::get_if<AttentionConfig>(&layer.mixer);
  return attention ? attention->kv_source : std::nullopt;
}

/// The least length, from `length` on, past which some layer's `LongRope` changes its frequencies.
std::optional<Index> next_rope_change(const Description& description, Index length) {
  std::optional<Index> next;
  for (const LayerDescription& layer : description.layers) {
    const auto* attention = std::get_if<AttentionConfig>(&layer.mixer);
    if (!attention || !attention->rope || !attention->rope->long_rope) continue;
    const Index change = attention->rope->long_rope->original_context;
    if (change >= length) next = std::min(change, next.value_or(change));
  }
  return next;
}

/// Quantising costs a pass over each operand, which a narrow product does not win back. Keys and values share the
/// product of the queries, so they may be few.
bool gains_by_fp8(std::string_view name, const Projection& projection, Index model_width) {
  const Index inputs = projection.inputs(), outputs = projection.outputs(), least = std::min<Index>(256, model_width);
  const bool is_stacked = name.ends_with(".k_proj") || name.ends_with(".v_proj");
  return inputs % 16 == 0 && outputs % 16 == 0 && inputs >= least && (outputs >= least || is_stacked);
}

}  // namespace

Decoder::Decoder(Description description, WeightSource&& source)
    : config_(std::move(description)), rope_(std::make_shared<RopeCache>(source.options.device)) {
  check(config_);
  const auto table = [&](const std::string& name) {
    const Shape shape{config_.vocabulary, config_.width};
    return child(name, TokenTable(source.weight(name + ".weight", shape, {0, initial_deviation})));
  };
  embedding_ = table(embedding_module);
  embedding_scale_ = rounded_to(source.options.dtype, config_.embedding_scale);
  if (const auto& sizes = config_.per_layer_embedding) {
    per_layer_embedding_ =
        child("model", PerLayerEmbedding({config_, source, projections_, "model.", config_.last_norm}, *sizes));
  }
  for (const LayerDescription& layer : config_.layers) {
    const std::string name = text("model.layers.", layers_.size());
    layers_.push_back(child(name, Layer({config_, source, projections_, name + '.', layer.norms}, layer)));
  }
  norm_ = site_norm({config_, source, projections_, "", config_.last_norm}, last_norm_name, config_.width);
  head_ = config_.tied ? embedding_ : table(head_module);
}

void Decoder::set_fp8(bool fp8) const {
  for (const auto& [name, projection] : projections_) {
    projection->set_fp8(fp8 && gains_by_fp8(name, *projection, config_.width));
  }
  require<InputError>(
      !fp8 || std::ranges::any_of(projections_, [](const auto& entry) { return entry.second->is_fp8(); }),
      "fp8 needs projections whose widths are multiples of 16, and this model of width ", config_.width, " has none");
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
  if (!cache) return run_layers(ids, options);

  require(cache->length == 0 || (cache->rows == ids.size(0) && cache->layers.size() == layers_.size()),
          "decoder: the cache holds ", cache->rows, " rows of ", cache->layers.size(), " layers, but the call has ",
          ids.size(0), " of ", layers_.size());
  const Untaped untaped;
  const Index start = cache->length, count = ids.size(1);
  Tensor fresh = ids;
  if (const std::optional<Index> change = next_rope_change(config_, start);
      change && start > 0 && start + count > *change) {
    fresh = append_to_kv_cache(cache->ids, ids, start).copy();  // the cached keys are stale
    cache->length = 0;
  }
  if (cache->length == 0) *cache = {ids.size(0), 0, std::vector<NamedTensors>(layers_.size())};
  if (next_rope_change(config_, start + count)) append_to_kv_cache(cache->ids, fresh, cache->length);
  const Tensor hidden = run_layers(fresh, options);
  cache->length = start + count;
  return hidden.size(1) == count ? hidden : hidden.narrowed(1, start, count).copy();
}

Tensor Decoder::run_layers(const Tensor& ids, const ForwardOptions& options) const {
  Residual h{embedding_(ids)};
  if (embedding_scale_ != 1) h.sum = h.sum * embedding_scale_;
  const std::vector<Tensor> embedded =
      per_layer_embedding_ ? per_layer_embedding_(ids, h.sum) : std::vector<Tensor>(layers_.size());
  std::map<Index, KeysValues> shared;  // by the layer that makes them
  for (const LayerDescription& layer : config_.layers) {
    if (const std::optional<Index> source = kv_source_of(layer)) shared[*source] = {};
  }

  Cache* cache = options.cache;
  for (Index i = 0; i < std::ssize(layers_); ++i) {
    const auto found = shared.find(kv_source_of(config_.layers[i]).value_or(i));
    KeysValues* kv = found == shared.end() ? nullptr : &found->second;
    const MixerContext context{cache ? cache->length : 0, rope_, cache ? &cache->layers[i] : nullptr, options.packing,
                               kv};
    if (!options.recompute) {  // with fusions off, a layer's result appears under its own name
      h = layers_[i](std::move(h), embedded[i], context, Unfused::active());
      continue;
    }
    // Settled, so that the tape keeps one tensor for a layer, not two. Shared keys and values are results too.
    const bool gives = shared.contains(i);
    const std::vector<Tensor> made =
        recompute_all([layer = layers_[i], h, own = embedded[i], context, gives, taken = kv ? *kv : KeysValues()] {
          KeysValues local = taken;
          MixerContext again = context;
          if (again.shared) again.shared = &local;
          const Tensor result = layer(h, own, again, true).sum;
          return gives ? std::vector{result, local.k, local.v} : std::vector{result};
        });
    h.sum = made[0];
    if (gives) shared[i] = {made[1], made[2]};
  }
  return h.normalize(last_norm_name, *norm_);
}

Tensor Decoder::logits(const Tensor& hidden) const {
  const NameScope scope(head_module);
  return head_->logits(hidden, config_.logit_cap);
}

Tensor Decoder::loss(const Tensor& ids, const Tensor& targets, const ForwardOptions& options) const {
  const Tensor hidden = (*this)(ids, options);
  const NameScope scope(head_module);
  return head_->loss(hidden, targets, no_target, config_.logit_cap);
}

}  // namespace pb::lm
