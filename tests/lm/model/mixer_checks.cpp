#include "lm/model/mixer_checks.h"

#include <pullback/lm/checkpoint.h>
#include <pullback/ops/random.h>

#include <numeric>

#include "testing.h"

namespace pb::testing {

using namespace lm;

std::shared_ptr<Mixer> new_mixer(std::string_view name, const DecoderConfig& config, TensorOptions options) {
  DrawnWeights source(options);
  Projections projections;
  DecoderConfig one = config;
  one.layers = {text(name)};
  const Description description = describe(one);
  return make_mixer({description, source, projections}, description.layers[0].mixer);
}

Tensor some_ids(Index count, Device device) {
  std::vector ids{1, 4, 4, 9, 0, 3, 10, 2, 7, 5, 5, 8, 1, 6, 0, 2, 9, 3, 7};
  ids.resize(count);
  return tensor(ids, {1, count}, device);
}

void check_passed(const Report& report, Index least) {
  CHECK_MESSAGE(report.passed(), report.failures());
  CHECK(report.count(Status::pass) >= least);
}

void check_against_plain_ops(std::string_view name, const DecoderConfig& config, Device device,
                             const std::function<Tensor(const NamedTensors&, const Tensor&)>& plain) {
  const TensorOptions options{DType::fp32, device};
  const std::shared_ptr<Mixer> mixer = new_mixer(name, config, options);
  const NamedTensors weights = mixer->parameters();
  for (const auto& entry : weights) assign(entry.second, normal(entry.second.shape(), options, 0, 0.5));
  NamedTensors inputs = weights;
  const Tensor x = inputs["x"] = normal({2, 7, config.width}, options).set_wants_grad();
  const MixerContext context{.rope = std::make_shared<RopeCache>(device)};
  check_passed(compare([&] { return (*mixer)(x, context); }, [&] { return plain(weights, x); }, inputs),
               std::ssize(inputs) + 1);
}

void check_decoder_gradients(const std::vector<DecoderConfig>& configs, Index length) {
  for (const DecoderConfig& config : configs) {
    const Decoder model = lively_decoder(config, {DType::fp64});
    const NamedTensors weights = model.parameters();
    check_passed(gradcheck([&] { return model(some_ids(length)); }, weights), std::ssize(weights));
  }
}

std::vector<Index> check_decoder_cache(const Decoder& model, const Tensor& ids, const std::vector<Index>& counts,
                                       double tolerance) {
  const Tensor whole = model(ids);
  Cache cache;
  std::vector<Index> sizes;
  for (const Index count : counts) {
    const Index start = cache.length;
    CAPTURE(start);
    const Tensor part = model(ids.narrowed(1, start, count), {.cache = &cache});
    CHECK_LE(relative_error(part, whole.narrowed(1, start, count)), tolerance);
    Index& bytes = sizes.emplace_back();
    for (const auto& [name, kept] : cache.layers[0]) bytes += kept.bytes();
  }
  return sizes;
}

void check_mixer_cache(const Mixer& mixer, const Tensor& x, Index prompt, Index most, double tolerance,
                       const std::function<void(const NamedTensors&, Index)>& after) {
  const Tensor whole = mixer(x, {});
  NamedTensors state;
  for (Index start = 0, count = prompt; start < x.size(1); start += count, count = count % most + 1) {
    CAPTURE(start);
    count = std::min(count, x.size(1) - start);
    const Tensor part = mixer(x.narrowed(1, start, count), {.start = start, .cache = &state});
    CHECK_LE(relative_error(part, whole.narrowed(1, start, count)), tolerance);
    if (after) after(state, start + count);
  }
}

Packing packing_of(const std::vector<int>& offsets, Index length, Device device) {
  std::vector<int> positions(length);
  for (std::size_t i = 1; i < offsets.size(); ++i) {
    std::iota(positions.begin() + offsets[i - 1], positions.begin() + offsets[i], 0);
  }
  return {tensor(offsets, {std::ssize(offsets)}, device), tensor(positions, {1, length}, device)};
}

void check_packing(const Decoder& model, const Tensor& ids, const std::vector<int>& offsets, double tolerance) {
  const Tensor packed = model(ids, {.packing = packing_of(offsets, ids.size(1), ids.device())});
  for (std::size_t i = 1; i < offsets.size(); ++i) {
    const Index start = offsets[i - 1], count = offsets[i] - start;
    if (count == 0) continue;
    CHECK_LE(relative_error(packed.narrowed(1, start, count), model(ids.narrowed(1, start, count))), tolerance);
  }
}

Gradients check_recomputation(const Decoder& model, const Tensor& ids, const Packing& packing) {
  const auto gradients = [&](bool cheap, bool layers) {
    Tape tape({.recompute_cheap = cheap});
    return tape.backward(model.loss(ids, ids, {.recompute = layers, .packing = packing}));
  };
  Gradients kept = gradients(false, false);
  const Gradients cheap = gradients(true, false), rerun = gradients(false, true);
  for (const auto& [name, weight] : model.parameters()) {
    CHECK_MESSAGE((identical(cheap[weight], kept[weight]) && identical(rerun[weight], kept[weight])), name);
  }
  return kept;
}

MixerConfig check_checkpoint(DecoderConfig config) {
  const TempDir folder;
  config.vocabulary = 300;
  const Model model{lively_decoder(config, {}), std::make_shared<ByteTokenizer>()};
  save_checkpoint(folder.path / checkpoint_name, model);
  const Decoder loaded = load_model({folder.path}, {}).decoder;
  CHECK(identical(loaded(some_ids(19)), model.decoder(some_ids(19))));
  return loaded.config().layers[0].mixer;
}

}  // namespace pb::testing
