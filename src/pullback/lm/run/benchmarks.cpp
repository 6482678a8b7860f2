#include <pullback/lm/families/family.h>
#include <pullback/lm/model/presets.h>
#include <pullback/lm/run/benchmarks.h>
#include <pullback/lm/trainer.h>
#include <pullback/ops/random.h>

namespace pb::lm {
namespace {

struct DrawnNf4Weights : DrawnWeights {
  using DrawnWeights::DrawnWeights;

  /// A large model's embedding would take gigabytes on its way through fp32.
  Tensor weight(const std::string& name, const Shape& shape, Initial initial) override {
    if (initial.draw || initial.deviation == 0) return DrawnWeights::weight(name, shape, initial);
    return normal(shape, options_for(initial), initial.mean, initial.deviation);
  }

  Projection projection(const std::string& /*name*/, const Shape& shape, Initial initial, const Tensor& bias) override {
    const Tensor dense = normal(shape, {DType::fp32, options.device}, initial.mean, initial.deviation);
    return {nf4_quantize(dense), options.dtype, bias};
  }
};

/// For each token, forward and backward. Causal attention has 7 products over the keys that it sees, kda is
/// counted in chunks of 64, and ttt has 32 products with a fast weight.
Index mixing_flop(const MixerConfig& mixer, Index length) {
  const auto flop = [&]<class Kind>(const Kind& m) -> Index {
    if constexpr (std::is_same_v<Kind, KdaConfig> || std::is_same_v<Kind, GdnConfig>) {
      constexpr Index chunk = 64;
      return 3 * m.value_heads * (6 * m.key_size * m.value_size + 3 * chunk * m.key_size + chunk * chunk);
    } else if constexpr (std::is_same_v<Kind, TttConfig>) {
      return 27 * m.heads * 2 * m.head_size * m.head_size * m.inter_multi;
    } else if constexpr (std::is_same_v<Kind, MlaConfig>) {
      return m.heads * (4 * (m.nope_size + m.rope_size) + 3 * m.value_size) * length;
    } else if constexpr (std::is_same_v<Kind, AttentionConfig>) {
      const Index window = m.window > 0 ? std::min(m.window, length) : length;
      return 7 * m.heads * m.head_size * window * (2 * length - window) / length;
    } else {
      return 7 * m.heads * m.head_size * length;
    }
  };
  return std::visit(flop, mixer);
}

/// The mixers', and 6 FLOP for a weight that trains and 4 for a frozen one.
double flop_per_token(const Decoder& decoder, Index length) {
  const Description& c = decoder.config();
  Index weights = c.vocabulary * c.width, adapters = 0;
  for (const auto& [name, projection] : decoder.projections()) {
    weights += projection->inputs() * projection->outputs();
    if (projection->lora().a.defined()) adapters += projection->lora().a.numel() + projection->lora().b.numel();
  }
  Index mixing = 0;
  for (const LayerDescription& layer : c.layers) mixing += mixing_flop(layer.mixer, length);
  return static_cast<double>((adapters > 0 ? 4 : 6) * weights + 6 * adapters + mixing);
}

Workload steps(const Decoder& decoder, Index length, const TrainOptions& options) {
  constexpr Index steps_per_epoch = 64;
  const Index tokens = options.batch * length;
  std::vector<Token> stream(steps_per_epoch * tokens + 1);
  for (std::size_t i = 0; i < stream.size(); ++i) {
    stream[i] = static_cast<Token>(philox(generator().seed, 0, i).word[0] % decoder.config().vocabulary);
  }
  const auto really_trains = [](const StepRecord& record) {
    require(record.grad_norm > 0 && std::isfinite(record.grad_norm), "the norm of the gradient is ", record.grad_norm,
            " at step ", record.step, ", so the time would mean nothing");
  };
  const auto trainer =
      std::make_shared<Trainer>(Model{decoder, std::make_shared<ByteTokenizer>()},
                                std::make_shared<TextDataset>(std::move(stream), length), options, really_trains);
  return {.run = [trainer] { trainer->step(); },
          .work = {.flop = static_cast<double>(tokens) * flop_per_token(decoder, length)}};
}

enum class Products : std::uint8_t { plain, fp8 };

Benchmark pretraining(std::string name, const Preset& chosen, Products products = Products::plain) {
  const auto make = [=](TensorOptions options) {
    const Decoder decoder(chosen.model, options);
    decoder.set_fp8(products == Products::fp8);
    return steps(decoder, chosen.model.context,
                 {.schedule = {chosen.lr, chosen.warmup, chosen.steps}, .batch = chosen.batch});
  };
  return {.name = std::move(name), .phase = "step", .make = make, .device = Device::cuda};
}

Benchmark finetuning(std::string name, const Description& description, Quant quant, Index batch, Index length,
                     Device device, const LoraConfig& lora = {}, bool recompute = false,
                     Products products = Products::plain) {
  const auto make = [=](TensorOptions options) {
    const Decoder decoder = random_adapted_decoder(description, quant, options, lora);
    decoder.set_fp8(products == Products::fp8);
    return steps(decoder, length,
                 {.schedule = {2e-4, 0, 1000},
                  .batch = batch,
                  .weight_decay = 0,
                  .recompute = recompute,
                  .pack = true,
                  .beta2 = 0.999});
  };
  return {.name = std::move(name), .phase = "step", .make = make, .device = device};
}

Preset llama_1b() {
  return {.name = "llama-1b",
          .model = {.vocabulary = 32768,
                    .width = 2048,
                    .ffn = 5632,
                    .heads = 16,
                    .kv_heads = 16,
                    .head_size = 128,
                    .layers = std::vector<std::string>(20, "attention"),
                    .context = 2048},
          .batch = 8,
          .steps = 1000,
          .warmup = 100,
          .lr = 3e-4};
}

Description described(std::string_view config) { return read_architecture({config, "a benchmark"}).description; }

}  // namespace

DecoderConfig qwen2_1_5b() {
  return {.vocabulary = 151936,
          .width = 1536,
          .ffn = 8960,
          .heads = 12,
          .kv_heads = 2,
          .head_size = 128,
          .layers = std::vector<std::string>(28, "attention"),
          .rope_theta = 1e6,
          .qkv_bias = true};
}

DecoderConfig qwen2_5_7b() {
  DecoderConfig config = qwen2_1_5b();
  config.vocabulary = 152064;
  config.width = 3584;
  config.ffn = 18944;
  config.heads = 28;
  config.kv_heads = 4;
  config.tied = false;
  return config;
}

DecoderConfig smollm2_135m() {
  return {.vocabulary = 49152,
          .width = 576,
          .ffn = 1536,
          .heads = 9,
          .kv_heads = 3,
          .head_size = 64,
          .layers = std::vector<std::string>(30, "attention"),
          .norm_eps = 1e-5,
          .rope_theta = 1e5};
}

Description gemma3_1b() {
  return described(R"({"model_type": "gemma3_text", "vocab_size": 262144, "hidden_size": 1152,
      "intermediate_size": 6912, "num_hidden_layers": 26, "num_attention_heads": 4, "num_key_value_heads": 1,
      "head_dim": 256, "sliding_window": 512})");
}

Description qwen3_5_4b() {
  return described(R"({"model_type": "qwen3_5_text", "vocab_size": 248320, "hidden_size": 2560,
      "intermediate_size": 9216, "num_hidden_layers": 32, "num_attention_heads": 16, "num_key_value_heads": 4,
      "head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 32, "tie_word_embeddings": true})");
}

Decoder random_adapted_decoder(const Description& description, Quant quant, TensorOptions options, LoraConfig lora) {
  Decoder decoder =
      quant == Quant::nf4 ? Decoder(description, DrawnNf4Weights(options)) : Decoder(description, options);
  lora.targets.clear();
  for (const auto& [name, projection] : decoder.projections()) lora.targets.push_back(name);
  add_lora(decoder, lora);
  for (const auto& [name, projection] : decoder.projections()) {
    const Tensor& b = projection->lora().b;
    assign(b.detached(), normal(b.shape(), {DType::fp32, options.device}, 0, 1e-3));
  }
  return decoder;
}

std::vector<Benchmark> step_benchmarks() {
  const Description qwen2 = describe(qwen2_1_5b());
  return {pretraining("llama_124m", preset("llama-124m")),
          pretraining("llama_124m_fp8", preset("llama-124m"), Products::fp8),
          pretraining("llama_1b", llama_1b()),
          pretraining("llama_1b_fp8", llama_1b(), Products::fp8),
          pretraining("hybrid_500m", preset("hybrid-500m")),
          finetuning("qlora_long", qwen2, Quant::nf4, 4, 2048, Device::cuda),
          finetuning("qlora_long_fp8", qwen2, Quant::nf4, 4, 2048, Device::cuda, {}, false, Products::fp8),
          finetuning("qlora_dropout", qwen2, Quant::nf4, 4, 2048, Device::cuda, {.dropout = 0.05}),
          finetuning("qlora_rank4", qwen2, Quant::nf4, 4, 2048, Device::cuda, {.rank = 4, .alpha = 8}),
          finetuning("qlora_rank64", qwen2, Quant::nf4, 4, 2048, Device::cuda, {.rank = 64, .alpha = 128}),
          finetuning("qlora_short", qwen2, Quant::nf4, 1, 512, Device::cuda),
          finetuning("qlora_7b", describe(qwen2_5_7b()), Quant::nf4, 1, 2048, Device::cuda, {}, true),
          finetuning("gemma3_1b", gemma3_1b(), Quant::nf4, 4, 2048, Device::cuda),
          finetuning("qwen35_4b", qwen3_5_4b(), Quant::nf4, 4, 2048, Device::cuda),
          finetuning("lora_cpu", describe(smollm2_135m()), Quant::none, 1, 256, Device::cpu)};
}

}  // namespace pb::lm
