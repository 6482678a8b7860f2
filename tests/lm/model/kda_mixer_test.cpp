#include <pullback/io/safetensors.h>
#include <pullback/lm/hub/model_folder.h>
#include <pullback/lm/merge.h>
#include <pullback/lm/model/presets.h>
#include <pullback/lm/text_files.h>
#include <pullback/lm/trainer.h>
#include <pullback/pullback.h>

#include <cmath>

#include "lm/model/mixer_checks.h"
#include "testing.h"

namespace pb::lm {
namespace {

using namespace testing;

/// The default sizes; grouped heads with keys and values of different sizes; the bounded gate, beside an mla layer.
std::vector<DecoderConfig> variants() {
  DecoderConfig config = small_config;
  config.layers = {"kda"};
  std::vector all(3, config);
  all[1].kda = {.heads = 2, .value_heads = 6, .key_size = 5, .value_size = 3};
  all[2].kda = {.heads = 1, .value_heads = 2, .key_size = 4, .value_size = 8, .lower_bound = -5};
  all[2].layers = {"kda", "mla"};
  return all;
}

/// The layer from unfused ops, a token at a time, with the weights found by name.
Tensor plain_layer(const KdaConfig& m, const NamedTensors& weights, const Tensor& x) {
  const Index b = x.size(0), t = x.size(1), group = m.value_heads / m.heads;
  const auto weight = [&](const std::string& name) { return weights.at(name + ".weight"); };
  const auto project = [&](const Tensor& h, const std::string& name) { return matmul(h, transpose(weight(name))); };
  const auto convolved = [&](const std::string& name) {
    const Tensor h = project(x, name + "_proj"), padded = concat({zeros({b, 3, h.cols()}, x.options()), h}, 1);
    Tensor total = zeros({}, x.options());
    for (Index w = 0; w < 4; ++w)
      total = total + slice(padded, 1, w, w + t) * transpose(slice(weight(name + "_conv1d"), 1, w, w + 1));
    return silu(total);
  };
  // States are [B, 1, heads, group, K, V], and the rest broadcasts against them.
  const auto unit = [&](const Tensor& flat) {
    const Tensor h = reshape(flat, {b, t, m.heads, 1, m.key_size, 1});
    return h * rsqrt(sum(h * h, -2, true) + 1e-6);
  };
  const auto as_values = [&](const Tensor& flat) { return reshape(flat, {b, t, m.heads, group, 1, -1}); };
  const Tensor q = unit(convolved("q")), k = unit(convolved("k")), v = as_values(convolved("v"));
  const Tensor beta = as_values(sigmoid(project(x, "b_proj"))), rate = reshape(exp(weights.at("A_log")), {-1, 1});
  const Tensor z =
      reshape(project(project(x, "f_a_proj"), "f_b_proj"), {b, t, m.value_heads, -1}) + weights.at("dt_bias");
  const Tensor g = m.lower_bound ? *m.lower_bound * sigmoid(rate * z) : -1 * rate * softplus(z);
  const Tensor decay = reshape(exp(g), {b, t, m.heads, group, -1, 1});

  Tensor state = zeros({b, 1, m.heads, group, m.key_size, m.value_size}, x.options());
  std::vector<Tensor> outputs;
  for (Index i = 0; i < t; ++i) {
    const auto now = [&](const Tensor& all) { return slice(all, 1, i, i + 1); };
    state = state * now(decay);
    state = state + now(beta) * now(k) * (now(v) - sum(state * now(k), -2, true));
    outputs.push_back(sum(state * now(q), -2, true) / std::sqrt(m.key_size));
  }
  const Tensor o = concat(outputs, 1), gate = as_values(project(project(x, "g_a_proj"), "g_b_proj"));
  const Tensor gated = o * rsqrt(mean(o * o, -1, true) + 1e-5) * weight("o_norm") * sigmoid(gate);
  return project(reshape(gated, {b, t, -1}), "o_proj");
}

void check_every_gradient(const NamedTensors& parameters, const Gradients& gradients) {
  for (const auto& [name, parameter] : parameters) {
    INFO(name);
    REQUIRE(gradients.contains(parameter));
    const Tensor& gradient = gradients[parameter];
    const double squares = sum(gradient * gradient).item();
    CHECK(gradient.shape() == parameter.shape());
    CHECK((std::isfinite(squares) && squares > 0));
  }
}

void check_every_gradient(const Decoder& decoder, const Batch& batch) {
  Tape tape;
  const Gradients gradients = tape.backward(decoder.loss(batch.ids, batch.targets, {.packing = batch.packing}));
  check_every_gradient(decoder.parameters(), gradients);
}

std::shared_ptr<const Dataset> prose(Index length) {
  return std::make_shared<TextDataset>(tokenize(read_corpus("LICENSE").documents, ByteTokenizer()), length);
}

Model small_hybrid(TensorOptions options) {
  DecoderConfig config = variants()[1];
  config.vocabulary = 300;
  config.layers = {"kda", "mla", "kda"};
  return {{config, options}, std::make_shared<ByteTokenizer>()};
}

bool stays_fp32(std::string_view name) { return name.ends_with("A_log") || name.ends_with("dt_bias"); }

DEVICE_TEST_CASE("kda layer: it has the output and the gradients of plain ops") {
  for (const DecoderConfig& config : variants()) {
    check_against_plain_ops("kda", config, device, std::bind_front(plain_layer, settings_of<KdaConfig>(config)));
  }
}

TEST_CASE("kda layer: each variant passes gradcheck") { check_decoder_gradients(variants(), 9); }

DEVICE_TEST_CASE("kda layer: with grouped heads, A_log and a dt_bias of rank 2 get gradients") {
  const DecoderConfig config{.width = 64,
                             .kda = KdaConfig{.heads = 4, .value_heads = 8, .key_size = 16, .value_size = 16}};
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    const std::shared_ptr<Mixer> layer = new_mixer("kda", config, {dtype, device});
    const NamedTensors weights = layer->parameters();
    Tape tape;
    const Gradients gradients = tape.backward(sum((*layer)(normal({2, 64, 64}, {dtype, device}), {})));
    CHECK(gradients[weights.at("A_log")].shape() == Shape{8});
    CHECK(gradients[weights.at("dt_bias")].shape() == Shape{8, 16});
    check_every_gradient(weights, gradients);
  }
}

DEVICE_TEST_CASE("kda layer: a cache of constant size, and packing, give the states of the plain forward") {
  std::vector<DecoderConfig> configs = variants();
  for (const Index head_size : {64, 128}) {
    configs.push_back(configs[0]);
    configs.back().head_size = head_size;
  }
  for (const DecoderConfig& config : configs) {
    for (const DType dtype : {DType::fp32, DType::bf16}) {
      const double tolerance = dtype == DType::bf16 ? 2e-2 : 1e-5;
      const Decoder model = lively_decoder(config, {dtype, device});
      const Tensor ids = some_ids(9, device), rows = concat({ids, tensor(std::vector(9, 5), {1, 9}, device)}, 0);
      const std::vector<Index> sizes = check_decoder_cache(model, rows, {2, 1, 5, 1}, tolerance);
      CHECK(sizes == std::vector(4, sizes[0]));
      check_packing(model, ids, {0, 2, 2, 7, 8}, tolerance);
    }
  }
}

DEVICE_TEST_CASE("kda layer: packed examples have the gradients of separate ones, and recomputation changes no bit") {
  const Decoder model = lively_decoder(variants()[2], {DType::fp32, device});
  const Tensor ids = some_ids(9, device);
  const Packing packing = packing_of({0, 4, 9}, 9, device);
  const Report report = compare([&] { return model(ids, {.packing = packing}); },
                                [&] { return concat({model(ids.narrowed(1, 0, 4)), model(ids.narrowed(1, 4, 5))}, 1); },
                                model.parameters());
  check_passed(report, 1);
  check_recomputation(model, ids, packing);
}

DEVICE_TEST_CASE("kda layer: initial values") {
  DecoderConfig config{.width = 64, .kda = KdaConfig{.heads = 256, .value_heads = 256, .key_size = 8, .value_size = 8}};
  const NamedTensors weights = new_mixer("kda", config, {DType::bf16, device})->parameters();
  const auto is_uniform = [](const Tensor& drawn, double low, double high) {
    const std::vector<double> values = drawn.to_vector();
    const auto [least, most] = std::ranges::minmax(values);
    const double span = high - low;
    return least > low - 1e-4 && least < low + 0.1 * span && most < high + 1e-4 && most > high - 0.1 * span &&
           std::abs(mean(drawn).item() - (low + high) / 2) < 0.1 * span;
  };
  CHECK(is_uniform(exp(weights.at("A_log")), 1, 16));
  CHECK(is_uniform(log(softplus(weights.at("dt_bias"))), std::log(0.001), std::log(0.1)));
  CHECK(weights.at("o_norm.weight").to_vector() == std::vector(8, 1.0));
  for (const auto& [name, weight] : weights) {
    INFO(name);
    CHECK(weight.dtype() == (stays_fp32(name) ? DType::fp32 : DType::bf16));
    if (name.ends_with("conv1d.weight")) CHECK(is_uniform(weight, -0.5, 0.5));
    if (name.ends_with("proj.weight")) CHECK(std::abs(std::sqrt(mean(square(weight)).item()) - 0.02) < 0.003);
  }
  config.kda->lower_bound = -5;
  CHECK(new_mixer("kda", config, {DType::bf16, device})->parameters().at("A_log").to_vector() == std::vector(256, 0.0));
}

DEVICE_TEST_CASE("kda layer: A_log, dt_bias and the norms train, and do not decay") {
  const auto after_a_step = [&](double lr, double weight_decay) {
    seed(3);
    Trainer trainer(small_hybrid({DType::bf16, device}), prose(16),
                    {.schedule = {.peak = lr, .steps = 1}, .batch = 2, .weight_decay = weight_decay});
    trainer.step();
    return trainer.weights();
  };
  const NamedTensors start = after_a_step(0, 0), plain = after_a_step(0.01, 0), decayed = after_a_step(0.01, 1);
  for (const auto& [name, weight] : plain) {
    INFO(name);
    CHECK_FALSE(identical(weight, start.at(name)));
    CHECK(identical(weight, decayed.at(name)) == (stays_fp32(name) || name.ends_with("norm.weight")));
  }
}

TEST_CASE("kda layer: a checkpoint keeps every setting") {
  for (const DecoderConfig& config : variants()) check_checkpoint(config);
}

DEVICE_TEST_CASE("kda layer: A_log and dt_bias keep their fp32 bits through every file of a bf16 model") {
  const TempDir saved, tuned, merged;
  const TensorOptions options{DType::bf16, device};
  const Model model = small_hybrid(options);
  save_checkpoint(saved.path / checkpoint_name, model);
  save_model(tuned.path, model.decoder, ModelFolder(saved.path), {});
  merge({saved.path}, merged.path, DType::bf16);
  for (const TempDir* folder : {&saved, &tuned, &merged}) {
    const Safetensors file(folder->path / checkpoint_name);
    const NamedTensors loaded = load_model({folder->path}, options).decoder.parameters();
    for (const auto& [name, weight] : model.decoder.parameters()) {
      INFO(name);
      CHECK(file.dtype(name) == (stays_fp32(name) ? DType::fp32 : DType::bf16));
      CHECK(identical(loaded.at(name), weight));
    }
  }
}

TEST_CASE("kda layer: senseless sizes are refused") {
  const auto build = [](const KdaConfig& sizes) {
    DecoderConfig config = variants()[0];
    config.kda = sizes;
    return Decoder(config, {});
  };
  CHECK_ERROR(build({0, 2, 4, 4}), "heads");
  CHECK_ERROR(build({2, 3, 4, 4}), "value_heads", "multiple");
  CHECK_ERROR(build({2, 2, 257, 4}), "key_size", "256");
  CHECK_ERROR(build({2, 2, 4, 0}), "value_size");
  for (const double bound : {0.0, -1e39, std::nan("")}) CHECK_ERROR(build({2, 2, 4, 4, bound}), "lower_bound");
}

/// Stand-ins that take no memory.
struct Outline : WeightSource {
  Outline() : WeightSource({}) {}
  Tensor weight(const std::string& /*name*/, const Shape& shape, Initial /*initial*/) override {
    return zeros({1}).expanded(shape);
  }
};

TEST_CASE("hybrid-500m has 488M parameters") {
  const DecoderConfig& config = preset("hybrid-500m").model;
  const Decoder outline(config, Outline());
  std::vector<Index> mixers(config.layers.size());
  for (std::size_t i = 0; i < mixers.size(); ++i) {
    for (const auto& [name, weight] : outline.parameters()) {
      if (name.starts_with(text("model.layers.", i, ".self_attn."))) mixers[i] += weight.numel();
    }
    CHECK(mixers[i] / 100'000 == (i % 4 == 3 ? 79 : 92));
  }
  CHECK(mixers.size() == 24);
  CHECK(outline.parameter_count() / 1'000'000 == 488);
  CHECK_FALSE(std::get<MlaConfig>(outline.config().layers[3].mixer).rotary);
}

DEVICE_TEST_CASE("every parameter of a small hybrid gets a gradient") {
  const std::vector examples{prose(70)->at(3), prose(20)->at(30)};
  const Decoder decoder = small_hybrid({DType::bf16, device}).decoder;
  for (const auto make : {make_batch, make_packed_batch}) check_every_gradient(decoder, make(examples, device, {}));
}

LARGE_TEST_CASE("every parameter of hybrid-500m gets a gradient") {
  const std::vector examples{prose(781)->at(0), prose(2048)->at(1)};
  const Decoder decoder(preset("hybrid-500m").model, {DType::bf16, Device::cuda});
  for (const auto make : {make_batch, make_packed_batch})
    check_every_gradient(decoder, make(examples, Device::cuda, {}));
}

}  // namespace
}  // namespace pb::lm
