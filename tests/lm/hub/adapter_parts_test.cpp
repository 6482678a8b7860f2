// What an adapter may train beside its matrices: the rows of some tokens, and whole modules.
#include <pullback/autograd/tape.h>
#include <pullback/core/generator.h>
#include <pullback/lm/data/untrained_rows.h>
#include <pullback/lm/finetuning.h>
#include <pullback/lm/merge.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/random.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/unary.h>

#include <cmath>
#include <numeric>

#include "lm/tiny_qwen2.h"

using namespace pb;
using namespace pb::lm;
using namespace pb::testing;
using nlohmann::json;

namespace {

constexpr const char* stored_name = "adapter_model.safetensors";

/// Multiples of 1/64, which another program can make too.
Tensor waves(const Shape& shape, Index seed) {
  std::vector<float> values(shape.numel());
  for (Index i = 0; i < shape.numel(); ++i)
    values[i] = static_cast<float>((i * i * 7 + i * 13 + seed * 29) % 61 - 30) / 64;
  return tensor(values, shape);
}

struct UntiedModel : FolderCopy {
  UntiedModel() {
    patch("config.json", R"({"tie_word_embeddings": false})");
    edit("model.safetensors", [](NamedTensors& all) { all[head_weight] = waves({320, 64}, 9).copy({DType::bf16}); });
  }
};

struct Stored {
  std::string name;
  Shape shape;
  Index seed;
};

/// An adapter of rank 1 on v_proj, with the tensors that PEFT 0.22.0 saves for these settings.
struct Case {
  bool tied;
  const char* settings;
  std::vector<Stored> tensors;
  double loss, grad_norm;  ///< PEFT's, in fp32.
  Index layers = 2;        ///< Those that have matrices.

  void write(const std::filesystem::path& folder) const {
    json config = json::parse(settings);
    config.update(json::parse(R"({"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["v_proj"]})"));
    write_file(folder / "adapter_config.json", config.dump());
    NamedTensors all;
    for (const Stored& one : tensors) all["base_model.model." + one.name] = waves(one.shape, one.seed);
    for (Index layer = 0; layer < layers; ++layer) {
      const std::string name = text("base_model.model.model.layers.", layer, ".self_attn.v_proj.lora_");
      all[name + "A.weight"] = waves({1, 64}, 3);
      all[name + "B.weight"] = waves({32, 1}, 3);
    }
    save_safetensors(folder / stored_name, all);
  }
};

std::vector<Case> cases() {
  const auto rows = [](const std::string& table, Index count, Index seed) {
    return Stored{table + ".token_adapter.trainable_tokens_delta", {count, 64}, seed};
  };
  const Stored read = rows(embedding_module, 2, 5), table{embedding_weight, {320, 64}, 1},
               head{head_weight, {320, 64}, 2};
  const char *listed = R"({"trainable_token_indices": [312, 5]})",
             *alike = R"({"trainable_token_indices": {"embed_tokens": [312, 5], "lm_head": [312, 5]}})",
             *both = R"({"modules_to_save": ["embed_tokens", "lm_head"]})";
  const Shape grown{324, 64};
  return {{true, listed, {read}, 8.538192, 5.019402},
          {false, listed, {read}, 9.184884, 5.394797},
          {true, alike, {read}, 8.538192, 5.019402},
          {false, alike, {read, rows(head_module, 2, 6)}, 9.530513, 5.584929},
          {true,
           R"({"trainable_token_indices": {"embed_tokens": [312, 5], "lm_head": [7]}})",
           {read, rows(head_module, 1, 6)},
           8.937540,
           4.787652},
          {true, R"({"trainable_token_indices": {"lm_head": [7]}})", {rows(head_module, 1, 6)}, 10.192745, 3.192797},
          {true, both, {table, head}, 7.078624, 10.259125},
          {true, R"({"modules_to_save": ["embed_tokens"]})", {table}, 8.081771, 9.708410},
          {true,
           R"({"modules_to_save": ["model.embed_tokens"], "ensure_weight_tying": true})",
           {table, {head_weight, {320, 64}, 1}},
           7.780360,
           8.618128},
          {false,
           R"({"trainable_token_indices": [312, 5], "modules_to_save": ["lm_head"]})",
           {read, head},
           7.312354,
           6.277288},
          {true,
           R"({"modules_to_save": ["norm", "layers.1.self_attn.v_proj", "score"]})",
           {{"model.layers.1.self_attn.v_proj.bias", {32}, 1},
            {"model.layers.1.self_attn.v_proj.weight", {32, 64}, 1},
            {"model.norm.weight", {64}, 1}},
           5.545709,
           1.288773,
           1},
          // The vocabulary has grown.
          {true,
           R"({"trainable_token_indices": [322, 5]})",
           {read,
            rows(head_module, 2, 5),
            {"model.embed_tokens.token_adapter.base_layer.weight", grown, 1},
            {"lm_head.token_adapter.base_layer.weight", grown, 1}},
           7.462790,
           8.562436},
          {true,
           both,
           {{embedding_weight, grown, 1},
            {"model.embed_tokens.modules_to_save.weight", grown, 1},
            {"model.embed_tokens.original_module.weight", grown, 7},
            {head_weight, grown, 2},
            {"lm_head.modules_to_save.weight", grown, 2},
            {"lm_head.original_module.weight", grown, 7}},
           7.465600,
           7.974267},
          {false, "{}", {{embedding_weight, grown, 1}, {head_weight, grown, 2}}, 7.465600, 3.951200}};
}

Tensor loss_of(const Decoder& decoder) {
  std::vector<Token> ids{312, 5, 7, 9, 312, 44, 5, 7, 100};
  if (decoder.config().vocabulary > 320) ids.insert(ids.end(), {322, 5});
  const auto row = [&](std::size_t start) {
    return tensor(std::span(ids).subspan(start, ids.size() - 1), {1, std::ssize(ids) - 1}, decoder.options().device);
  };
  return decoder.loss(row(0), row(1));
}

double loss_from(const ModelSource& source) { return loss_of(load_model(source, {}).decoder).item(); }

}  // namespace

DEVICE_TEST_CASE("trainable tokens and saved modules give PEFT's loss and gradient") {
  const UntiedModel untied;
  for (const Case& one : cases()) {
    INFO(std::string(one.settings), one.tied);
    const TempDir adapter;
    one.write(adapter.path);
    const ModelSource source{one.tied ? tiny_qwen2() : untied.path, adapter.path};
    const Decoder decoder = load_model(source, {DType::fp32, device}).decoder;
    Tape tape;
    const Tensor loss = loss_of(decoder);
    const Gradients gradients = tape.backward(loss);
    double squares = 0;
    for (const auto& [name, weight] : decoder.parameters()) {
      if (weight.wants_grad()) squares += sum(square(gradients[weight])).item();
    }
    CHECK(std::abs(loss.item() - one.loss) < 1e-4);
    CHECK(std::abs(std::sqrt(squares) - one.grad_norm) < 1e-4);
    CHECK(std::abs(loss_of(load_model(source, {DType::bf16, device}).decoder).item() - one.loss) < 0.05);
  }
}

TEST_CASE("trainable tokens and saved modules outlive a merge, and a run that continues the adapter") {
  const UntiedModel untied;
  for (const Case& one : cases()) {
    INFO(std::string(one.settings), one.tied);
    const TempDir adapter, work;
    one.write(adapter.path);
    const std::filesystem::path base = one.tied ? tiny_qwen2() : untied.path;
    merge({base, adapter.path}, work.path / "merged", DType::fp32);
    CHECK(std::abs(loss_from({work.path / "merged"}) - one.loss) < 1e-4);

    write_file(work.path / "data.jsonl", R"({"text": "a"})");
    RunSettings settings;
    settings.model = base;
    settings.adapter = adapter.path;
    settings.data = work.path / "data.jsonl";
    settings.steps = 1;
    settings.lr = 0;
    settings.device = Device::cpu;
    settings.dtype = DType::bf16;
    settings.trainable_tokens = "none";
    FinetuningRun(settings, {.out = work.path / "run"}).train();
    CHECK(loss_from({base, work.path / "run"}) == loss_from({base, adapter.path}));
    const NamedTensors given = read_tensors(adapter.path / stored_name);
    for (const std::string& name : Safetensors(work.path / "run" / stored_name).names()) CHECK(given.contains(name));
  }
}

TEST_CASE("a saved projection stays dense on an NF4 base") {
  const TempDir adapter;
  cases()[10].write(adapter.path);
  for (const std::filesystem::path& base : {tiny_qwen2(), tiny_qwen2() / "bnb-4bit"}) {
    const Model model = load_model({base, adapter.path, Quant::nf4}, {});
    CHECK(model.decoder.projections().at("model.layers.0.self_attn.v_proj")->is_quantized());
    CHECK(identical(model.decoder.projections().at("model.layers.1.self_attn.v_proj")->decoded_weight(),
                    waves({32, 64}, 1)));
  }
}

TEST_CASE("trainable tokens and saved modules that do not fit are refused by name") {
  const auto open = [](std::size_t index, const char* settings) {
    Case changed = cases()[index];
    changed.settings = settings;
    const TempDir adapter;
    changed.write(adapter.path);
    ModelFiles({tiny_qwen2(), adapter.path});
  };
  CHECK_ERROR(open(0, R"({"trainable_token_indices": [320, 5]})"), "adapter_config.json", "token 320 is outside");
  CHECK_ERROR(open(0, R"({"trainable_token_indices": [5, 5]})"), "listed twice");
  CHECK_ERROR(open(0, R"({"trainable_token_indices": [5]})"), "trainable_tokens_delta must be fp32[1, 64]");
  CHECK_ERROR(open(0, R"({"trainable_token_indices": {"norm": [5]}})"), "trainable_token_indices.norm");
  CHECK_ERROR(open(0, "{}"), "trainable_tokens_delta is not expected");
  CHECK_ERROR(open(7, R"({"modules_to_save": ["embed_tokens", "lm_head"]})"), "lm_head.weight is missing");
  CHECK_ERROR(open(10, R"({"modules_to_save": ["layers.1.self_attn.v_proj"]})"), "model.norm.weight is not expected");
}

DEVICE_TEST_CASE("new trainable tokens change no output, and their table cannot be unfrozen") {
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    const Decoder decoder = load_model({.model = tiny_qwen2(), .quant = Quant::nf4}, {dtype, device}).decoder;
    const Tensor hidden = waves({3, 64}, 1).copy({dtype, device}), ids = tensor({5, 6, 312}, device);
    const Tensor logits = decoder.logits(hidden), rows = decoder.embedding()(ids);
    add_lora(decoder, {.embedding_tokens = {312, 5}});
    CHECK(relative_error(decoder.logits(hidden), logits) < (dtype == DType::bf16 ? 1e-3 : 1e-6));
    CHECK(identical(decoder.embedding()(ids), rows));
    decoder.set_frozen(false);
    CHECK_ERROR(loss_of(decoder), "must stay frozen");
  }
}

TEST_CASE("no weight that trains is left out of an adapter or a model") {
  const TempDir out;
  const Decoder decoder = load_model({tiny_qwen2()}, {}).decoder;
  add_lora(decoder, {});
  CHECK_ERROR(save_model(out.path, decoder, ModelFolder(tiny_qwen2())), "no place for", "lora_A");
  decoder.parameters().at("model.norm.weight").set_wants_grad();
  CHECK_ERROR(save_adapter(out.path, decoder.parameters(), {}, {}), "model.norm.weight trains");
  CHECK(std::filesystem::is_empty(out.path));
}

TEST_CASE("a run that the first release began goes on with no trainable tokens, and without attention_dropout") {
  const FolderCopy model;
  model.patch("config.json", R"({"attention_dropout": 0.1})");
  model.edit("model.safetensors", [](NamedTensors& all) { fill(all.at(embedding_weight).narrowed(0, 312, 1), 0); });
  write_file(model.path / "data.jsonl", R"({"text": "a"})");
  RunSettings settings;
  settings.model = model.path;
  settings.data = model.path / "data.jsonl";
  settings.data_hash = settings.model_hash = 1;  // and no `reading`, as it saved them
  const FinetuningInputs inputs = FinetuningInputs::read(settings);
  CHECK(untrained_tokens(inputs.files.base, *inputs.training) == std::vector<Index>{312});
  const Decoder decoder = inputs.load({}).decoder;
  CHECK(decoder.is_training());
  const double loss = loss_of(decoder).item();
  CHECK(loss_of(decoder).item() == loss);
  CHECK_FALSE(decoder.embedding().rows().defined());
  CHECK(inputs.base_name == model.path.filename());
}

TEST_CASE("rows count as untrained if they nearly equal another, the mean or zero") {
  seed(3);
  const Index size = 2000, width = 96;
  const Tensor table = normal({size, width}) + normal({width});  // as in real tables, the rows have much in common
  const auto row = [&](Index index) { return table.narrowed(0, index, 1); };
  const auto move_near = [&](Index index, const Tensor& other, double distance) {
    const Tensor step = normal({width});
    assign(row(index), other + step * (distance * sqrt(sum(square(other)) / sum(square(step)))));
  };
  std::vector<Index> expected(42), all(size);
  std::iota(expected.begin(), expected.end(), 0);
  std::iota(all.begin(), all.end(), 0);
  for (Index pair = 0; pair < 20; ++pair) move_near(2 * pair, row(2 * pair + 1), 0.07);
  move_near(100, row(101), 0.11);
  assign(row(40), row(40) * 1e-4);
  assign(row(41), mean(table, 0));
  CHECK(untrained_rows(table, all) == expected);
  CHECK(untrained_rows(table.copy({DType::bf16}), {41, 100, 7}) == std::vector<Index>{41, 7});
}
