// Whole models with every fusion on, at sizes where the tuned kernels apply.
#include <pullback/autograd/unfused.h>
#include <pullback/check/probe_run.h>
#include <pullback/lm/adapter.h>
#include <pullback/lm/text_files.h>
#include <pullback/lm/trainer.h>
#include <pullback/ops/random.h>

#include <cmath>

#include "testing.h"

using namespace pb;
using namespace pb::lm;

namespace {

constexpr Index length = 128, steps = 100;

/// Drawn in fp32, so that a seed gives the same bytes in every dtype.
struct Nf4Weights : DrawnWeights {
  using DrawnWeights::DrawnWeights;

  Projection projection(const std::string& /*name*/, const Shape& shape, Initial initial, const Tensor& bias) override {
    return {nf4_quantize(normal(shape, {DType::fp32, options.device}, 0, initial.deviation)), options.dtype, bias};
  }
};

Decoder hybrid(TensorOptions options) {
  seed(1);
  return {{.vocabulary = 320,
           .width = 256,
           .ffn = 512,
           .heads = 4,
           .kv_heads = 4,
           .head_size = 64,
           .layers = {"attention", "mla", "kda"},
           .context = length},
          options};
}

/// With Qwen2's biases and Qwen3's norms.
Decoder adapted(TensorOptions options) {
  seed(1);
  const DecoderConfig config{.vocabulary = 320,
                             .width = 256,
                             .ffn = 512,
                             .heads = 4,
                             .kv_heads = 2,
                             .head_size = 128,
                             .layers = {"attention", "attention"},
                             .qkv_bias = true,
                             .qk_norm = true};
  Decoder decoder(config, Nf4Weights(options));
  add_lora(decoder, {});
  return decoder;
}

/// On the licence, which is English prose.
std::vector<double> train(const Decoder& decoder, Index count) {
  const auto data = std::make_shared<TextDataset>(tokenize(read_corpus("LICENSE").documents, ByteTokenizer()), length);
  Trainer trainer({decoder, std::make_shared<ByteTokenizer>()}, data,
                  {.schedule = {.peak = 3e-4, .warmup = 10, .steps = count}, .batch = 4});
  while (!trainer.finished()) trainer.step();
  std::vector<double> losses;
  for (const StepRecord& record : trainer.log()) losses.push_back(record.loss);
  return losses;
}

void check_curve(Decoder (*make)(TensorOptions)) {
  const std::vector<double> fused = train(make({DType::bf16, Device::cuda}), steps);
  const Unfused unfused;
  const std::vector<double> plain = train(make({DType::fp32, Device::cuda}), steps);
  REQUIRE(std::ssize(fused) == steps);
  CHECK(plain.back() < 0.9 * plain.front());  // or a model that learns nothing would pass
  for (Index i = 0; i < steps; ++i) CHECK_MESSAGE(std::abs(fused[i] / plain[i] - 1) < 0.02, "step ", i + 1);
}

void check_probe(const Decoder& decoder, const char* rope_op) {
  train(decoder, 3);  // LoRA's B starts at zero, and would hide A
  const auto draw = [&] { return randint({2, 96}, 0, 256, Device::cuda); };
  const Tensor ids = draw(), targets = draw();
  const ProbeReport report = probe_run([&] { return decoder.loss(ids, targets); });
  CHECK_MESSAGE(report.passed(), report.failure());
  for (const char* op : {"branch_rms_norm", rope_op}) {
    const auto is_its_vjp = [&](const ProbeRow& row) { return row.op == op && row.pass == Pass::vjp; };
    CHECK_MESSAGE(std::ranges::any_of(report.rows, is_its_vjp), std::string(op));
  }
}

}  // namespace

GPU_TEST_CASE("fusions: pretraining in bf16 follows the unfused fp32 curve") { check_curve(hybrid); }

GPU_TEST_CASE("fusions: QLoRA in bf16 follows the unfused fp32 curve") { check_curve(adapted); }

GPU_TEST_CASE("fusions: the probe is clean") {
  check_probe(hybrid({DType::bf16, Device::cuda}), "qkv_rope");
  check_probe(adapted({DType::bf16, Device::cuda}), "split_rope");
}
