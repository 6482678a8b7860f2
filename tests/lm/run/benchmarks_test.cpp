#include <pullback/autograd/tape.h>
#include <pullback/core/generator.h>
#include <pullback/lm/dataset.h>
#include <pullback/lm/run/benchmarks.h>
#include <pullback/nn/accumulator.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/reduce.h>

#include <cmath>

#include "nondeterministic.h"
#include "testing.h"

using namespace pb;

namespace {

std::vector<lm::Example> random_examples(Index count, Index length, Index vocabulary) {
  std::vector<lm::Token> stream(count * length + 1);
  for (std::size_t i = 0; i < stream.size(); ++i)
    stream[i] = static_cast<lm::Token>(philox(3, 0, i).word[0] % vocabulary);
  const lm::TextDataset data(stream, length);
  std::vector<lm::Example> examples(count);
  for (Index i = 0; i < count; ++i) examples[i] = data.at(i);
  return examples;
}

/// The loss, under the name "loss", and the gradient of each parameter that trains.
NamedTensors gradients(const lm::Decoder& decoder, std::span<const lm::Example> examples, std::size_t per_batch) {
  Accumulator total(decoder.parameters());
  total.begin(std::ssize(examples) * (std::ssize(examples[0].ids) - 1));
  for (std::size_t first = 0; first < examples.size(); first += per_batch) {
    const lm::Batch batch = lm::make_packed_batch(examples.subspan(first, per_batch), decoder.options().device);
    Tape tape;
    total.add(tape, decoder.loss(batch.ids, batch.targets, {.packing = batch.packing}), batch.trained);
  }
  const Gradients& sums = total.finish();
  NamedTensors all{{"loss", total.loss()}};
  for (const auto& [name, parameter] : decoder.parameters()) {
    if (parameter.wants_grad()) all[name] = sums[parameter];
  }
  return all;
}

/// The worst of any tensor: its relative error, and the part of that which lies along the right value.
struct Errors {
  double total = 0, along = 0;
};

/// A step over packed examples, against a more precise copy of the model that takes them one at a time.
Errors errors_of_step(const lm::DecoderConfig& config, Index batch, Index length, TensorOptions tested,
                      TensorOptions precise) {
  const std::vector<lm::Example> examples = random_examples(batch, length, config.vocabulary);
  const lm::Decoder decoder = lm::random_adapted_decoder(describe(config), lm::Quant::nf4, tested);
  const lm::Decoder reference = lm::random_adapted_decoder(describe(config), lm::Quant::nf4, precise);
  reference.copy_from(decoder);
  const NamedTensors got = gradients(decoder, examples, examples.size());
  const NamedTensors expected = gradients(reference, examples, 1);
  CHECK_EQ(got.size(), 14 * config.layers.size() + 1);
  Errors worst;
  for (const auto& [name, gradient] : got) {
    const Tensor& right = expected.at(name);
    const double squares = sum(right * right).item();
    INFO(name);
    CHECK_GT(squares, 0);
    worst.total = std::max(worst.total, testing::relative_error(gradient, right));
    worst.along = std::max(worst.along, std::abs(sum(to(gradient, right.options()) * right).item() / squares - 1));
  }
  MESSAGE(config.layers.size(), " layers: off by ", worst.total, ", and by ", worst.along, " along the gradient");
  CHECK(std::isfinite(worst.total));
  return worst;
}

}  // namespace

TEST_CASE("every matrix of a benchmark's adapter gets a gradient") {
  lm::DecoderConfig config = lm::qwen2_1_5b();
  config.vocabulary = config.ffn = config.width = 32;
  config.head_size = 4;
  config.layers.resize(2);
  CHECK_LE(errors_of_step(config, 2, 9, {DType::fp32}, {DType::fp64}).total, 1e-4);
}

DEVICE_TEST_CASE("the benchmarks of Gemma 3 and Qwen3.5 train an adapter on every projection") {
  for (auto [model, layers, projections] : {std::tuple{lm::gemma3_1b(), 26, 14}, {lm::qwen3_5_4b(), 32, 15}}) {
    CHECK(model.tied);
    CHECK_EQ(model.layers.size(), layers);
    model.vocabulary = model.width = 16;
    model.layers = {model.layers[0], model.layers[11]};  // one of each kind
    for (lm::LayerDescription& layer : model.layers) layer.mlp().inner_width = 32;
    const lm::Decoder decoder = lm::random_adapted_decoder(model, lm::Quant::nf4, {DType::fp32, device});
    const NamedTensors all = gradients(decoder, random_examples(2, 3, model.vocabulary), 2);
    CHECK_EQ(all.size(), 2 * projections + 1);
    for (const auto& [name, gradient] : all) CHECK_GT(sum(gradient * gradient).item(), 0);
  }
}

LARGE_TEST_CASE("the step of qlora_long has the gradients of fp32") {
  const testing::Nondeterministic as_timed;
  const TensorOptions bf16{DType::bf16, Device::cuda}, fp32{DType::fp32, Device::cuda};
  lm::DecoderConfig config = lm::qwen2_1_5b();
  // Roundings add up from layer to layer, so the whole error is judged in one layer, and in all 28 only its bias.
  CHECK_LE(errors_of_step(config, 4, 2048, bf16, fp32).along, 2e-2);
  config.layers.resize(1);
  CHECK_LE(errors_of_step(config, 4, 2048, bf16, fp32).total, 2e-2);
}
