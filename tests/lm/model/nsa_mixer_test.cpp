#include <pullback/pullback.h>

#include <cmath>
#include <set>

#include "lm/model/mixer_checks.h"
#include "testing.h"

namespace pb::lm {
namespace {

using namespace testing;

/// Grouped heads with forced blocks; one key head with none forced, so that a selection can be empty; blocks of one
/// token, with no groups and a window that holds everything.
std::vector<DecoderConfig> variants() {
  DecoderConfig config = small_config;
  config.layers = {"nsa"};
  std::vector all(3, config);
  all[0].nsa = {.block_size = 3, .top_k = 4, .window = 5};
  all[1].nsa = {.block_size = 4, .top_k = 2, .init_blocks = 0, .local_blocks = 0, .window = 2};
  all[1].kv_heads = 1;
  all[2].nsa = {.block_size = 1, .top_k = 3, .init_blocks = 2, .local_blocks = 0, .window = 100};
  all[2].kv_heads = 4;
  return all;
}

/// No weight is zero, and scores are far from uniform.
std::shared_ptr<Mixer> lively_layer(const DecoderConfig& config, TensorOptions options) {
  std::shared_ptr<Mixer> layer = new_mixer("nsa", config, options);
  for (const auto& [name, weight] : layer->parameters()) {
    assign(weight, normal(weight.shape(), options, 0, std::sqrt(2.0 / static_cast<double>(weight.cols()))));
  }
  return layer;
}

/// This one moves every block's key alike, which a softmax cannot see: its gradient is only what rounding leaves.
bool cancels(std::string_view name) { return name.ends_with("comp_k.intra_pos"); }

/// [B, Hkv, 1, T, T]: which tokens each query selects, from `importance` [B, Hkv, T, complete blocks].
Tensor selection_mask(const NsaConfig& m, const Tensor& importance) {
  const Index t = importance.size(2);
  const std::vector<double> all = importance.to_vector();
  std::vector<int> mask;
  for (Index row = 0; row < importance.rows(); ++row) {
    const Index query = row % t, own = query / m.block_size;
    std::set<Index> chosen;
    for (Index j = 0; j <= own; ++j) {
      if (j < m.init_blocks || j > own - m.local_blocks) chosen.insert(j);
    }
    std::multimap<double, Index> ranked;
    for (Index j = 0; j < (query + 1) / m.block_size; ++j) ranked.emplace(-all[row * importance.cols() + j], j);
    for (const auto& [weight, j] : ranked) {
      if (std::ssize(chosen) < m.top_k) chosen.insert(j);
    }
    for (Index u = 0; u < t; ++u) mask.push_back(u <= query && chosen.contains(u / m.block_size) ? 1 : 0);
  }
  return tensor(mask, {importance.size(0), importance.size(1), 1, t, t}, importance.device()) > 0;
}

/// The layer from masked softmaxes, with each summary made as it is defined. Heads are [B, Hkv, group, T, channels].
Tensor plain_layer(const DecoderConfig& c, const NamedTensors& weights, const Tensor& x) {
  const NsaConfig m = settings_of<NsaConfig>(c);
  const Index b = x.size(0), t = x.size(1), blocks = t / m.block_size, d = c.head_size;
  const auto project = [&](const Tensor& h, const std::string& name) {
    return matmul(h, transpose(weights.at(name + ".weight")));
  };
  const auto by_head = [&](const Tensor& flat, Index size) {
    return permute(reshape(flat, {b, t, c.kv_heads, -1, size}), {0, 2, 3, 1, 4});
  };
  const auto heads = [&](const std::string& name) { return by_head(project(x, name), d); };
  const auto summaries = [&](const std::string& of, const std::string& name) {
    const Tensor y = reshape(slice(heads(of), 3, 0, blocks * m.block_size), {b, c.kv_heads, 1, blocks, -1, d});
    const Tensor w = unsqueeze(softmax(weights.at(name + ".pool_logits")), 1);
    return project(sum(w * (y + weights.at(name + ".intra_pos")), -2), name + ".proj");
  };
  const Tensor q = heads("q_proj"), gates = sigmoid(by_head(project(x, "gate") + weights.at("gate.bias"), 3));
  const auto probabilities = [&](const Tensor& k, const Tensor& visible) {
    return where(visible, softmax(where(visible, matmul(q, transpose(k)) / std::sqrt(d), -1e30)), 0);
  };
  const auto below = [&](Index count) { return cumsum(ones({count}, x.options()), 0) - 1; };
  const Tensor query = unsqueeze(below(t), 1), distance = query - below(t);

  const Tensor pooled = probabilities(summaries("k_cmp", "comp_k"), (below(blocks) + 1) * m.block_size <= query + 1);
  const Tensor selected = probabilities(heads("k_slc"), selection_mask(m, sum(stop_gradient(pooled), 2)));
  const Tensor recent = probabilities(heads("k_win"), where(distance >= 0, distance, m.window) < m.window);
  const Tensor o = slice(gates, -1, 0, 1) * matmul(pooled, summaries("v_cmp", "comp_v")) +
                   slice(gates, -1, 1, 2) * matmul(selected, heads("v_slc")) +
                   slice(gates, -1, 2, 3) * matmul(recent, heads("v_win"));
  return project(reshape(permute(o, {0, 3, 1, 2, 4}), {b, t, -1}), "out_proj");
}

DEVICE_TEST_CASE("nsa layer: it has the output and the gradients of plain ops") {
  const TensorOptions options{DType::fp32, device};
  for (const DecoderConfig& config : variants()) {
    const std::shared_ptr<Mixer> layer = lively_layer(config, options);
    const NamedTensors weights = layer->parameters();
    CHECK(weights.size() == 16);
    NamedTensors inputs = weights;
    std::erase_if(inputs, [&](const auto& entry) {
      return cancels(entry.first) || (config.nsa->block_size == 1 && entry.first.ends_with("pool_logits"));
    });
    const Tensor x = inputs["x"] = normal({2, 23, config.width}, options).set_wants_grad();
    const Report report =
        compare([&] { return (*layer)(x, {}); }, [&] { return plain_layer(config, weights, x); }, inputs);
    check_passed(report, std::ssize(inputs) + 1);
  }
}

TEST_CASE("nsa layer: each variant passes gradcheck") {
  for (const DecoderConfig& config : variants()) {
    const std::shared_ptr<Mixer> layer = lively_layer(config, {DType::fp64});
    NamedTensors inputs = layer->parameters();
    const Tensor x = inputs["x"] = normal({1, 19, config.width}, {DType::fp64}).set_wants_grad();
    const Report report = gradcheck([&] { return (*layer)(x, {}); }, inputs);
    check_passed(report, std::ssize(inputs));
  }
}

TEST_CASE("nsa layer: gradcheck holds the selection where every block ties") {
  const std::shared_ptr<Mixer> layer = lively_layer(variants()[0], {DType::fp64});
  const Tensor queries = layer->parameters().at("q_proj.weight"), x = normal({1, 23, 8}, {DType::fp64});
  fill(queries, 0);
  const Report report = gradcheck([&] { return (*layer)(x, {}); }, {queries});
  check_passed(report, 1);
}

DEVICE_TEST_CASE("nsa layer: every parameter of a new layer gets a gradient") {
  const DecoderConfig config{
      .width = 64, .heads = 6, .kv_heads = 2, .head_size = 64, .layers = {"nsa"}, .context = 128};
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    const std::shared_ptr<Mixer> layer = new_mixer("nsa", config, {dtype, device});
    Tape tape;
    const Tensor y = (*layer)(normal({2, 100, 64}, {dtype, device}, 0, 5), {});
    const Gradients gradients = tape.backward({{y, normal(y.shape(), y.options())}});
    std::map<std::string, double> norms;
    for (const auto& [name, parameter] : layer->parameters()) {
      INFO(name);
      REQUIRE(gradients.contains(parameter));
      CHECK(gradients[parameter].shape() == parameter.shape());
      const double norm = norms[name] = std::sqrt(sum(square(gradients[parameter])).item());
      CHECK((std::isfinite(norm) && (norm > 0 || cancels(name))));
      const bool starts_at_zero = max(abs(parameter)).item() == 0;
      CHECK(starts_at_zero == !name.ends_with("weight"));
    }
    if (dtype == DType::fp32) CHECK(norms["comp_k.intra_pos"] < 1e-5 * norms["comp_v.intra_pos"]);
  }
}

DEVICE_TEST_CASE("nsa layer: later tokens do not change one bit of an output") {
  const DecoderConfig config{
      .width = 32, .heads = 4, .kv_heads = 2, .head_size = 64, .layers = {"nsa"}, .context = 128};
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    const std::shared_ptr<Mixer> layer = lively_layer(config, {dtype, device});
    const Tensor x = normal({2, 130, 32}, {dtype, device}), before = (*layer)(x, {});
    for (const Index cut : {111, 96, 95, 7}) {
      CAPTURE(cut);
      assign(x.narrowed(1, cut, 130 - cut), normal({2, 130 - cut, 32}, x.options()));
      const Tensor after = (*layer)(x, {});
      CHECK(identical(after.narrowed(1, 0, cut), before.narrowed(1, 0, cut)));
      CHECK_FALSE(identical(after.narrowed(1, cut, 1), before.narrowed(1, cut, 1)));
    }
  }
}

DEVICE_TEST_CASE("nsa layer: a cache gives the outputs of the whole forward") {
  const TensorOptions options{DType::fp32, device};
  for (const DecoderConfig& config : variants()) {
    const std::shared_ptr<Mixer> layer = lively_layer(config, options);
    const Tensor x = normal({2, 37, config.width}, options);
    for (const Index prompt : {1, 12, 14}) check_mixer_cache(*layer, x, prompt, 3, 1e-5);
    fill(layer->parameters().at("q_proj.weight"), 0);  // every block ties
    check_mixer_cache(*layer, x, 1, 3, 1e-5);
  }

  // In bf16 a near-tie may go either way, so here every block has the same summary.
  const DecoderConfig fast{.width = 32, .heads = 4, .kv_heads = 2, .head_size = 64, .layers = {"nsa"}, .context = 128};
  const std::shared_ptr<Mixer> layer = lively_layer(fast, {DType::bf16, device});
  fill(layer->parameters().at("k_cmp.weight"), 0);
  check_mixer_cache(*layer, normal({2, 100, 32}, {DType::bf16, device}), 70, 3, 2e-2);
}

DEVICE_TEST_CASE("nsa layer: a decoder takes a cache and a packing, and recomputes exactly") {
  DecoderConfig config = variants()[0];
  config.layers = {"nsa", "attention", "nsa"};
  const Decoder model = lively_decoder(config, {DType::fp32, device});
  check_decoder_cache(model, some_ids(19, device), {11, 8}, 1e-5);
  check_recomputation(model, some_ids(19, device));
  check_recomputation(model, some_ids(19, device), packing_of({0, 7, 18}, 19, device));
  for (DecoderConfig variant : variants()) {
    variant.layers = config.layers;
    check_packing(lively_decoder(variant, {DType::fp32, device}), some_ids(50, device), {0, 2, 2, 25, 47}, 1e-5);
  }
}

TEST_CASE("nsa layer: the defaults follow the context, and a checkpoint keeps every setting") {
  const auto at = [](Index context) { return settings_of<NsaConfig>({.context = context}); };
  CHECK((at(128) == NsaConfig{16, 4, 1, 2, 32}));
  CHECK((at(1024) == NsaConfig{32, 8, 1, 2, 256}));
  CHECK((at(2048) == NsaConfig{64, 8, 1, 2, 512}));
  for (const Index context : {0, 4096, 32768}) CHECK((at(context) == NsaConfig{64, 16, 1, 2, 512}));
  for (const Index context : {1, 700, 1500, 2047}) CHECK(std::set<Index>{16, 32}.contains(at(context).block_size));

  for (const DecoderConfig& config : variants()) {
    CHECK((std::get<NsaConfig>(check_checkpoint(config)) == settings_of<NsaConfig>(config)));
  }
}

TEST_CASE("nsa layer: senseless settings are refused") {
  const auto build = [](const NsaConfig& settings, Index head_size = 4) {
    DecoderConfig config = variants()[0];
    config.nsa = settings;
    config.head_size = head_size;
    return Decoder(config, {});
  };
  CHECK_ERROR(build({.block_size = 0}), "block_size");
  CHECK_ERROR(build({.top_k = 2}), "top_k (2)", "init_blocks + local_blocks");
  CHECK_ERROR(build({.init_blocks = -1}), "init_blocks");
  CHECK_ERROR(build({.local_blocks = -1}), "local_blocks");
  CHECK_ERROR(build({.window = 0}), "window");
  CHECK_ERROR(build({}, 258), "head_size", "256");
}

}  // namespace
}  // namespace pb::lm
