#include <pullback/nn/ttt_layer.h>
#include <pullback/pullback.h>

#include "lm/model/mixer_checks.h"
#include "testing.h"

namespace pb::lm {
namespace {

using namespace testing;

/// The last one's heads are wider, together, than the model.
std::vector<DecoderConfig> variants() {
  DecoderConfig config = small_config;
  config.layers = {"ttt"};
  config.heads = 2;
  std::vector all(3, config);
  all[0].ttt = {.chunk_size = 5};
  all[1].ttt = {.chunk_size = 8, .muon_steps = 1, .inter_multi = 2, .base_lr = 0.5, .gate = true};
  all[2].ttt = {.chunk_size = 2};
  all[2].head_size = 16;
  return all;
}

std::shared_ptr<Mixer> lively_layer(const DecoderConfig& config, TensorOptions options) {
  std::shared_ptr<Mixer> layer = new_mixer("ttt", config, options);
  for (const auto& [name, weight] : layer->parameters()) {
    if (weight.rank() == 2) assign(weight, normal(weight.shape(), options, 0, 0.4));
  }
  return layer;
}

DEVICE_TEST_CASE("ttt layer: it is a TttLayer, with the same names") {
  const TensorOptions options{DType::fp32, device};
  const std::shared_ptr<Mixer> mixer = lively_layer(variants()[1], options);
  const TttLayer layer(8, options,
                       {.head_size = 4,
                        .inter_multi = 2,
                        .base_lr = 0.5,
                        .gate = true,
                        .context = false,
                        .chunk_size = 8,
                        .muon_steps = 1});
  layer.copy_from(*mixer);
  const Tensor x = normal({2, 21, 8}, options);
  CHECK(identical((*mixer)(x, {}), layer(x).y));
}

void check_cache(const DecoderConfig& config, const Tensor& x, Index prompt, double tolerance) {
  const auto keeps_one_chunk = [&](const NamedTensors& state, Index length) {
    CHECK(state.at("k").size(1) == length % settings_of<TttConfig>(config).chunk_size);
  };
  check_mixer_cache(*lively_layer(config, x.options()), x, prompt, 7, tolerance, keeps_one_chunk);
}

DEVICE_TEST_CASE("ttt layer: a cache gives the outputs of the whole forward, and keeps less than a chunk") {
  for (const DecoderConfig& config : variants()) {
    const bool on_cpu = device == Device::cpu;
    const Tensor x = normal({2, 37, config.width}, {on_cpu ? DType::fp64 : DType::fp32, device});
    for (const Index prompt : {1, 10, 16, 21}) check_cache(config, x, prompt, on_cpu ? 1e-9 : 1e-4);
  }
  const DecoderConfig fast{.width = 32, .heads = 2, .head_size = 64, .layers = {"ttt"}, .context = 256};
  check_cache(fast, normal({2, 200, 32}, {DType::bf16, device}), 70, 2e-2);
}

DEVICE_TEST_CASE("ttt layer: a decoder takes a cache and a packing, and recomputes exactly") {
  DecoderConfig config = variants()[1];
  config.layers = {"ttt", "attention", "ttt"};
  const Decoder model = lively_decoder(config, {DType::fp32, device});
  check_decoder_cache(model, some_ids(19, device), {11, 8}, 1e-4);
  const Gradients gradients = check_recomputation(model, some_ids(19, device));
  for (const auto& [name, weight] : model.parameters()) CHECK_MESSAGE(max(abs(gradients[weight])).item() > 0, name);
  check_packing(model, some_ids(50, device), {0, 2, 2, 25, 47}, 1e-4);
  check_recomputation(model, some_ids(19, device), packing_of({0, 7, 18}, 19, device));
}

TEST_CASE("ttt layer: the chunks follow the context, and a checkpoint keeps every setting") {
  for (const auto& [context, chunk] : {std::pair{0, 64}, {1, 1}, {128, 32}, {256, 64}, {2000, 64}, {4096, 256}}) {
    CHECK(settings_of<TttConfig>({.context = context}).chunk_size == chunk);
  }
  for (const DecoderConfig& config : variants()) {
    CHECK((std::get<TttConfig>(check_checkpoint(config)) == settings_of<TttConfig>(config)));
  }
}

}  // namespace
}  // namespace pb::lm
