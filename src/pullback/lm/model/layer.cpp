#include <pullback/autograd/unfused.h>
#include <pullback/lm/model/layer.h>
#include <pullback/ops/add_rms_norm.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/concat.h>
#include <pullback/ops/swiglu.h>
#include <pullback/ops/view.h>

#include <cmath>
#include <numbers>

namespace pb::lm {
namespace {

// In transformers the second name is that of the norm before the MLP, unless the layer has `post_norms`.
constexpr const char *mixer_norm_name = "input_layernorm", *post_attention_name = "post_attention_layernorm";
constexpr const char *after_mlp_name = "post_feedforward_layernorm", *after_embedded_name = "post_per_layer_input_norm";

}  // namespace

void Residual::add(Tensor part, const char* name, const Child<Norm>& norm) {
  if (!sum.defined()) {
    *this = {.sum = std::move(part), .is_from_gemm = true};
    return;
  }
  branch = std::move(part);
  if (!norm) return;
  const NameScope scope(name);
  branch_norm = &*norm;
  branch_norm_name = NameScope::current();
}

Tensor Residual::normalized_branch() const {
  if (branch_norm == nullptr) return branch;
  const NameScope scope(branch_norm_name);
  return (*branch_norm)(branch);
}

Tensor Residual::total() const {
  if (branch_norm != nullptr && !Unfused::active()) {
    const NameScope scope(branch_norm_name);
    return residual_rms_norm(sum, branch, branch_norm->weight, {branch_norm->eps, branch_norm->zero_centered}, scale);
  }
  const Tensor added = branch.defined() ? sum + normalized_branch() : sum;
  return scale.defined() ? added * scale : added;
}

Tensor Residual::normalize(const char* name, const Norm& norm) {
  const NameScope scope(name);
  if (is_from_gemm) {
    const AddRmsNormResult made = branch_rms_norm(sum, norm.weight, {norm.eps, norm.zero_centered});
    *this = {made.sum};
    return made.y;
  }
  if (!branch.defined()) return norm(sum);
  // With fusions off, the branch's norm appears under its own name.
  const bool joins = branch_norm != nullptr && branch_norm->eps == norm.eps &&
                     branch_norm->zero_centered == norm.zero_centered && !Unfused::active();
  const AddRmsNormResult made =
      add_rms_norm(sum, joins ? branch : normalized_branch(), norm.weight,
                   {{norm.eps, norm.zero_centered}, joins ? branch_norm->weight : Tensor(), scale});
  *this = {made.sum};
  return made.y;
}

Decoder::Layer::Layer(const Site& site, const LayerDescription& layer)
    : mlp_norm_name(layer.post_norms ? "pre_feedforward_layernorm" : post_attention_name) {
  const Index width = site.decoder.width;
  const char* mixer_name = std::holds_alternative<GdnConfig>(layer.mixer) ? "linear_attn" : "self_attn";
  mixer_norm = site_norm(site, mixer_norm_name, width);
  mlp_norm = site_norm(site, mlp_norm_name, width);
  mixer = child(mixer_name, make_mixer(site.within(mixer_name), layer.mixer));
  feed_forward = child("mlp", make_feed_forward(site.within("mlp"), layer.feed_forward));
  if (layer.post_norms) {
    after_mixer = site_norm(site, post_attention_name, width);
    after_mlp = site_norm(site, after_mlp_name, width);
  }
  if (const auto& embedding = site.decoder.per_layer_embedding) {
    embedded_gate = input_projection(site, "per_layer_input_gate", embedding->width);
    embedded_projection = output_projection(site, "per_layer_projection", embedding->width);
    after_embedded = site_norm(site, after_embedded_name, width);
  }
  if (layer.scalar) scalar = buffer("layer_scalar", site.source.weight(site.prefix + "layer_scalar", {1}, {.mean = 1}));
}

Residual Decoder::Layer::operator()(Residual h, const Tensor& embedded, const MixerContext& context,
                                    bool settles) const {
  MixerContext offered = context;
  offered.residual = after_mixer ? nullptr : &h.sum;
  h.add(mixer(h.normalize(mixer_norm_name, *mixer_norm), offered), post_attention_name, after_mixer);
  Tensor* const residual = after_mlp || scalar.defined() ? nullptr : &h.sum;
  h.add(feed_forward(h.normalize(mlp_norm_name, *mlp_norm), residual), after_mlp_name, after_mlp);
  if (embedded_gate) {
    h = {h.total()};
    const Tensor gated = swiglu(embedded_gate(h.sum), embedded, GluActivation::gelu_tanh);
    h.add(embedded_projection(gated), after_embedded_name, after_embedded);
  }
  h.scale = scalar;
  return settles ? Residual{h.total()} : h;
}

Decoder::PerLayerEmbedding::PerLayerEmbedding(const Site& site, const PerLayerEmbeddingConfig& config)
    : width(config.width), table_scale(rounded_to(site.source.options.dtype, std::sqrt(static_cast<double>(width)))) {
  const Index all = std::ssize(site.decoder.layers) * width;
  const std::string name = "embed_tokens_per_layer";
  table = child(name, TokenTable(site.source.weight(text(site.prefix, name, ".weight"), {config.vocabulary, all},
                                                    {0, initial_deviation})));
  projection = input_projection(site, "per_layer_model_projection", all);
  projection_norm = site_norm(site, "per_layer_projection_norm", width);
}

std::vector<Tensor> Decoder::PerLayerEmbedding::operator()(const Tensor& ids, const Tensor& embedded) const {
  const Tensor projected = projection(embedded) / std::sqrt(static_cast<double>(embedded.cols()));
  const Tensor normalized = reshape(projection_norm(as_heads(projected, width)), projected.shape());
  const Tensor all = (normalized + table(ids) * table_scale) / std::numbers::sqrt2;
  return split(all, std::vector<Index>(all.cols() / width, width), -1);
}

double rounded_to(DType dtype, double scale) { return full({1}, scale, {dtype}).item(); }

}  // namespace pb::lm
