// A decoder-only language model, built from its description, with the parameter names of Hugging Face's transformers.
#pragma once

#include <pullback/lm/mixer.h>
#include <pullback/lm/model/config.h>
#include <pullback/lm/model/token_table.h>

namespace pb::lm {

/// A target that takes no part in the loss.
inline constexpr std::int32_t no_target = -100;

/// The names of a decoder's two tables, as modules and as weights.
inline constexpr const char *embedding_module = "model.embed_tokens", *embedding_weight = "model.embed_tokens.weight",
                            *head_module = "lm_head", *head_weight = "lm_head.weight";

/// The KV cache, or a layer's recurrent state: what generation keeps of the tokens so far. It starts empty.
struct Cache {
  Index rows = 0, length = 0;
  std::vector<NamedTensors> layers;
  Tensor ids{};  ///< Kept only while `LongRope` may yet change the frequencies, and all tokens must then run again.
};

struct ForwardOptions {
  /// Keep only each layer's input on the tape, and run the layer again in backward.
  bool recompute = false;
  /// The ids follow those in the cache, and join them. Such a call is not recorded on a tape.
  Cache* cache = nullptr;
  /// For ids [1, T], with no cache.
  Packing packing{};
};

///   h = embed_tokens[ids]
///   each layer:  h += self_attn(input_layernorm(h));  h += mlp(post_attention_layernorm(h))
///   logits = norm(h) head^T
/// A `Description` may add to this: scales, further norms, per-layer embeddings and a cap on the logits.
class Decoder : public Block {
 public:
  /// Draws the weights from this thread's generator. Sizes that make no model are an `InputError`.
  Decoder(Description description, TensorOptions options) : Decoder(std::move(description), DrawnWeights(options)) {}
  Decoder(Description description, WeightSource&& source);
  Decoder(const DecoderConfig& config, TensorOptions options) : Decoder(describe(config), options) {}
  Decoder(const DecoderConfig& config, WeightSource&& source) : Decoder(describe(config), std::move(source)) {}

  const Description& config() const { return config_; }
  TensorOptions options() const { return head_->options(); }
  /// Those of the layers, which may be quantised and may take LoRA.
  const Projections& projections() const { return projections_; }
  /// Sets those that gain by fp8, and is an `InputError` if there are none. The embedding and the head never use it.
  void set_fp8(bool fp8 = true) const;
  /// One and the same, if the description is `tied`.
  TokenTable& embedding() const { return *embedding_; }
  TokenTable& head() const { return *head_; }
  /// By name, the parameters that want a learning rate of their own, with its ratio to that of the others.
  std::map<std::string, double> lr_scales() const;

  /// Integer ids [B, T] to the normalised last hidden states, [B, T, width].
  Tensor operator()(const Tensor& ids, const ForwardOptions& options = {}) const;
  /// [..., width] to [..., vocabulary].
  Tensor logits(const Tensor& hidden) const;
  /// The mean cross-entropy of `targets` [B, T], which are already shifted. The logits never exist all at once.
  Tensor loss(const Tensor& ids, const Tensor& targets, const ForwardOptions& options = {}) const;

 private:
  struct Layer;
  struct PerLayerEmbedding;

  Tensor run_layers(const Tensor& ids, const ForwardOptions& options) const;

  Description config_;
  Projections projections_;
  std::vector<Child<Layer>> layers_;
  Child<Norm> norm_;
  Child<PerLayerEmbedding> per_layer_embedding_;
  double embedding_scale_ = 1;
  Child<TokenTable> embedding_, head_;
  std::shared_ptr<RopeCache> rope_;
};

}  // namespace pb::lm
