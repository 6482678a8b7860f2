#include <pullback/lm/model_folder.h>
#include <pullback/nn/ttt_layer.h>
#include <pullback/pullback.h>

#include "lm/small_model.h"
#include "testing.h"

namespace pb::lm {
namespace {

using testing::identical;
using testing::relative_error;

/// The last one's heads are wider, together, than the model.
std::vector<DecoderConfig> variants() {
  DecoderConfig config = testing::small_config;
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
  DrawnWeights source(options);
  Projections projections;
  std::shared_ptr<Mixer> layer = make_mixer("ttt", {config, source, projections});
  for (const auto& [name, weight] : layer->parameters()) {
    if (weight.rank() == 2) assign(weight, normal(weight.shape(), options, 0, 0.4));
  }
  return layer;
}

Tensor some_ids(Device device) {
  return tensor(std::vector{1, 4, 4, 9, 0, 3, 10, 2, 7, 5, 5, 8, 1, 6, 0, 2, 9, 3, 7}, {1, 19}, device);
}

DEVICE_TEST_CASE("ttt mixer: it is a TttLayer, with the same names") {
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

/// Feeds x through a cache, first `prompt` tokens and then 1 to 7 at a time.
void check_cache(const DecoderConfig& config, const Tensor& x, Index prompt, double tolerance) {
  const std::shared_ptr<Mixer> layer = lively_layer(config, x.options());
  const Tensor whole = (*layer)(x, {});
  const Index chunk = ttt_config(config).chunk_size;
  NamedTensors state;
  for (Index start = 0, count = prompt; start < x.size(1); start += count, count = count % 7 + 1) {
    CAPTURE(start);
    count = std::min(count, x.size(1) - start);
    const Tensor part = (*layer)(x.narrowed(1, start, count), {.start = start, .state = &state});
    CHECK_LE(relative_error(part, whole.narrowed(1, start, count)), tolerance);
    CHECK(state.at("k").size(1) == (start + count) % chunk);
  }
}

DEVICE_TEST_CASE("ttt mixer: a cache gives the outputs of the whole forward, and keeps less than a chunk") {
  for (const DecoderConfig& config : variants()) {
    const bool on_cpu = device == Device::cpu;
    const Tensor x = normal({2, 37, config.width}, {on_cpu ? DType::fp64 : DType::fp32, device});
    for (const Index prompt : {1, 10, 16, 21}) check_cache(config, x, prompt, on_cpu ? 1e-9 : 1e-4);
  }
  const DecoderConfig fast{.width = 32, .heads = 2, .head_size = 64, .layers = {"ttt"}, .context = 256};
  check_cache(fast, normal({2, 200, 32}, {DType::bf16, device}), 70, 2e-2);
}

DEVICE_TEST_CASE("ttt mixer: a decoder takes a cache and recomputes exactly, but refuses a packing") {
  DecoderConfig config = variants()[1];
  config.layers = {"ttt", "attention", "ttt"};
  const Decoder model = testing::lively_decoder(config, {DType::fp32, device});
  const Tensor ids = some_ids(device);
  Cache cache;
  model(ids.narrowed(1, 0, 11), {.cache = &cache});
  CHECK_LE(relative_error(model(ids.narrowed(1, 11, 8), {.cache = &cache}), model(ids).narrowed(1, 11, 8)), 1e-4);

  const auto gradients = [&](bool cheap, bool layers) {
    Tape tape({.recompute_cheap = cheap});
    return tape.backward(model.loss(ids, ids, {.recompute = layers}));
  };
  const Gradients kept = gradients(false, false), cheap = gradients(true, false), rerun = gradients(false, true);
  for (const auto& [name, weight] : model.parameters()) {
    INFO(name);
    CHECK(max(abs(kept[weight])).item() > 0);
    CHECK((identical(cheap[weight], kept[weight]) && identical(rerun[weight], kept[weight])));
  }

  const Packing packing{tensor({0, 2, 3}, device), tensor(std::vector{0, 1, 0}, {1, 3}, device)};
  CHECK_ERROR(model(ids.narrowed(1, 0, 3), {.packing = packing}), "ttt layer", "packed");
  CHECK_FALSE(config.takes_packing());
}

TEST_CASE("ttt mixer: the chunks follow the context, and a checkpoint keeps every setting") {
  for (const auto& [context, chunk] : {std::pair{0, 64}, {1, 1}, {128, 32}, {256, 64}, {2000, 64}, {4096, 256}}) {
    CHECK(ttt_config({.context = context}).chunk_size == chunk);
  }
  const testing::TempDir folder;
  for (DecoderConfig config : variants()) {
    config.vocabulary = 300;
    const Model model{testing::lively_decoder(config, {}), std::make_shared<ByteTokenizer>()};
    save_checkpoint(folder.path / checkpoint_name, model);
    const Decoder loaded = load_model({folder.path}, {}).decoder;
    CHECK((loaded.config().ttt == config.ttt));
    CHECK(identical(loaded(some_ids(Device::cpu)), model.decoder(some_ids(Device::cpu))));
  }
}

}  // namespace
}  // namespace pb::lm
