// One layer of a decoder. Internal.
#pragma once

#include <pullback/lm/decoder.h>
#include <pullback/lm/model/feed_forward.h>

namespace pb::lm {

/// The residual stream, which is (sum + branch_norm(branch)) scale. All but `sum` may be absent. That work waits for
/// the next norm, which does it in the same pass.
struct Residual {
  Tensor sum, branch{};
  const Norm* branch_norm = nullptr;
  ScopeName branch_norm_name{};  ///< In full, since the next norm may be in the next layer.
  Tensor scale{};
  bool is_from_gemm = false;  ///< The last part added `sum` to its result, so the next norm has nothing to add.

  /// Sets the branch, which must be absent. `norm`, if there is one, is this scope's child `name`. But a part that has
  /// taken `sum` is the new sum.
  void add(Tensor part, const char* name, const Child<Norm>& norm);
  Tensor total() const;
  /// The norm of the total, which becomes `sum`.
  Tensor normalize(const char* name, const Norm& norm);

 private:
  Tensor normalized_branch() const;
};

struct Decoder::Layer : Block {
  Layer(const Site& site, const LayerDescription& layer);

  /// `embedded` is the layer's share of the per-layer embeddings, if there are any. A layer that `settles` makes its
  /// last addition itself, and leaves no branch.
  Residual operator()(Residual h, const Tensor& embedded, const MixerContext& context, bool settles) const;

  const char* mlp_norm_name;
  Child<Norm> mixer_norm, mlp_norm, after_mixer, after_mlp, after_embedded;
  Child<Mixer> mixer;
  Child<FeedForward> feed_forward;
  Child<Projection> embedded_gate, embedded_projection;
  Tensor scalar;
};

/// See `PerLayerEmbeddingConfig`.
struct Decoder::PerLayerEmbedding : Block {
  PerLayerEmbedding(const Site& site, const PerLayerEmbeddingConfig& config);

  /// For each layer [B, T, config.width], from the ids and their scaled embeddings.
  std::vector<Tensor> operator()(const Tensor& ids, const Tensor& embedded) const;

  Child<TokenTable> table;
  Child<Projection> projection;
  Child<Norm> projection_norm;
  Index width;
  double table_scale;
};

/// As transformers rounds the scale of an embedding: in bf16, the root of 1152 is 34.
double rounded_to(DType dtype, double scale);

}  // namespace pb::lm
