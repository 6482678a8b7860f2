#include <pullback/autograd/tape.h>
#include <pullback/lm/decoder.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/cross_entropy.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/swiglu.h>

namespace pb::lm {
namespace {

struct Mlp : Module {
  Mlp(const DecoderConfig& config, TensorOptions options)
      : gate_proj(child("gate_proj", input_projection(config, config.ffn, options))),
        up_proj(child("up_proj", input_projection(config, config.ffn, options))),
        down_proj(child("down_proj", output_projection(config, config.ffn, options))) {}

  Tensor operator()(const Tensor& x) const {
    const Tensor gate = gate_proj(x), up = up_proj(x);
    return down_proj(swiglu(gate, up));
  }

  Child<Linear> gate_proj, up_proj, down_proj;
};

void check(const DecoderConfig& c) {
  constexpr Index largest = 1 << 24;  // so that no product of sizes overflows
  for (const auto& [name, size] : {std::pair{"vocabulary", c.vocabulary},
                                   {"width", c.width},
                                   {"ffn", c.ffn},
                                   {"heads", c.heads},
                                   {"kv_heads", c.kv_heads},
                                   {"head_size", c.head_size},
                                   {"the number of layers", std::ssize(c.layers)}}) {
    require<InputError>(size > 0 && size <= largest, "decoder: ", name, " must be from 1 to ", largest, ", got ", size);
  }
  require<InputError>(c.heads % c.kv_heads == 0, "decoder: heads (", c.heads, ") must be a multiple of kv_heads (",
                      c.kv_heads, ")");
  require<InputError>(c.head_size % 2 == 0, "decoder: head_size must be even, got ", c.head_size);
  require<InputError>(c.context >= 0, "decoder: context must not be negative, got ", c.context);
  require<InputError>(c.norm_eps > 0 && c.rope_theta > 0, "decoder: norm_eps and rope_theta must be positive, got ",
                      c.norm_eps, " and ", c.rope_theta);
}

}  // namespace

struct Decoder::Layer : Module {
  Layer(std::string_view mixer, const DecoderConfig& config, TensorOptions options)
      : mixer_norm(child("input_layernorm", RmsNorm(config.width, options, config.norm_eps))),
        mlp_norm(child("post_attention_layernorm", RmsNorm(config.width, options, config.norm_eps))),
        mixer(child("self_attn", make_mixer(mixer, config, options))),
        mlp(child("mlp", Mlp(config, options))) {}

  Tensor operator()(const Tensor& x, const MixerContext& context) const {
    const Tensor h = x + mixer(mixer_norm(x), context);
    return h + mlp(mlp_norm(h));
  }

  Child<RmsNorm> mixer_norm, mlp_norm;
  Child<Mixer> mixer;
  Child<Mlp> mlp;
};

Decoder::Decoder(DecoderConfig config, TensorOptions options)
    : config_(std::move(config)), rope_(std::make_shared<RopeCache>(config_.rope_theta, options.device)) {
  check(config_);
  embed_tokens_ = child("model.embed_tokens", Embedding(config_.vocabulary, config_.width, options, initial_deviation));
  for (const std::string& mixer : config_.layers) {
    layers_.push_back(child(text("model.layers.", layers_.size()), Layer(mixer, config_, options)));
  }
  norm_ = child("model.norm", RmsNorm(config_.width, options, config_.norm_eps));
  head_ = config_.tied ? embed_tokens_->weight
                       : child("lm_head", input_projection(config_, config_.vocabulary, options))->weight;
}

Tensor Decoder::operator()(const Tensor& ids, const ForwardOptions& options) const {
  require(ids.rank() == 2, "decoder: ids must have shape [B, T], got ", ids);
  Cache* cache = options.cache;
  std::optional<Untaped> untaped;
  if (cache) {
    require(cache->length == 0 || (cache->rows == ids.size(0) && cache->layers.size() == layers_.size()),
            "decoder: the cache holds ", cache->rows, " rows of ", cache->layers.size(), " layers, but the call has ",
            ids.size(0), " of ", layers_.size());
    if (cache->length == 0) *cache = {ids.size(0), 0, std::vector<NamedTensors>(layers_.size())};
    untaped.emplace();
  }

  Tensor h = embed_tokens_(ids);
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    const MixerContext context{cache ? cache->length : 0, rope_, cache ? &cache->layers[i] : nullptr};
    h = options.recompute ? recompute([layer = layers_[i], h, context] { return layer(h, context); })
                          : layers_[i](h, context);
  }
  if (cache) cache->length += ids.size(1);
  return norm_(h);
}

Tensor Decoder::logits(const Tensor& hidden) const {
  const NameScope scope("lm_head");
  return linear(hidden, head_);
}

Tensor Decoder::loss(const Tensor& ids, const Tensor& targets, const ForwardOptions& options) const {
  const Tensor hidden = (*this)(ids, options);
  const NameScope scope("lm_head");
  return linear_cross_entropy(hidden, head_, targets, no_target);
}

}  // namespace pb::lm
