#include <pullback/autograd/tape.h>
#include <pullback/core/generator.h>
#include <pullback/lm/generate.h>
#include <pullback/lm/merge.h>
#include <pullback/lm/model_files.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/random.h>

#include <cmath>
#include <numeric>

#include "lm/small_model.h"
#include "lm/tiny_qwen2.h"

using namespace pb;
using namespace pb::lm;
using namespace pb::testing;
using nlohmann::json;
namespace fs = std::filesystem;

namespace {

constexpr TensorOptions exact{DType::fp64};
constexpr const char *weights = "model.safetensors", *matrices = "adapter_model.safetensors";

const json& texts() {
  static const json all = read_json(tiny_qwen2() / "expected.json").at("texts");
  return all;
}

std::vector<Token> first_ids() { return texts()[0]["ids"]; }

double loss_of(const Model& model, const std::vector<Token>& ids = first_ids()) {
  const Index length = std::ssize(ids) - 1;
  const Tensor row = tensor(ids, {1, length + 1}, model.decoder.options().device);
  return model.decoder.loss(row.narrowed(1, 0, length), row.narrowed(1, 1, length)).item();
}

double loss_from(const ModelSource& source) { return loss_of(load_model(source, exact)); }

ModelSource tuned() { return {tiny_qwen2(), tiny_qwen2() / "adapter", Quant::nf4}; }

std::vector<std::pair<TensorOptions, double>> tolerances(Device device) {
  std::vector<std::pair<TensorOptions, double>> all{{{DType::fp32, device}, 1e-4}, {{DType::bf16, device}, 0.05}};
  if (device == Device::cpu) all.emplace_back(exact, 1e-4);
  return all;
}

/// Multiples of 1/64 that depend only on the name, so that another program can make them too.
Tensor named_values(const std::string& name, const Shape& shape) {
  std::uint64_t state = 0xCBF29CE484222325;
  for (const char c : name) state = (state ^ static_cast<unsigned char>(c)) * 0x100000001B3;
  std::vector<double> values(shape.numel());
  for (double& value : values) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    value = (static_cast<double>(state >> 58) - 32) / 64 + (name.ends_with("norm.weight") ? 1 : 0);
  }
  return tensor(values, shape).copy({DType::bf16});
}

struct Family {
  const char* config;
  double loss;  ///< From a forward pass in NumPy that shares no code with the decoder.
  Index head_size = 6, kv_heads = 2;
  bool tied = false, attention_bias = false, mlp_bias = false, qk_norm = false;

  NamedTensors tensors() const {
    NamedTensors all;
    const auto add = [&](const std::string& name, const Shape& shape, bool bias = false) {
      all[name + ".weight"] = named_values(name + ".weight", shape);
      if (bias) all[name + ".bias"] = named_values(name + ".bias", {shape[0]});
    };
    add("model.embed_tokens", {320, 24});
    add("model.norm", {24});
    if (!tied) add("lm_head", {320, 24});
    for (const std::string at : {"model.layers.0.", "model.layers.1."}) {
      for (const char* name : {"input_layernorm", "post_attention_layernorm"}) add(at + name, {24});
      for (const char* name : {"mlp.gate_proj", "mlp.up_proj"}) add(at + name, {20, 24}, mlp_bias);
      add(at + "mlp.down_proj", {24, 20}, mlp_bias);
      add(at + "self_attn.q_proj", {4 * head_size, 24}, attention_bias);
      add(at + "self_attn.o_proj", {24, 4 * head_size}, attention_bias);
      for (const char* which : {"k", "v"})
        add(text(at, "self_attn.", which, "_proj"), {kv_heads * head_size, 24}, attention_bias);
      for (const char* which : {"q", "k"}) {
        if (qk_norm) add(text(at, "self_attn.", which, "_norm"), {head_size});
      }
    }
    return all;
  }
};

const std::vector<Family> families{
    {.config = R"({"model_type": "llama", "num_key_value_heads": 2, "rope_theta": 100, "rope_scaling": null,
                   "rope_interleaved": false, "tie_word_embeddings": true, "sliding_window": 4})",
     .loss = 6.230061520860466,
     .tied = true},
    {.config =
         R"({"model_type": "llama", "num_key_value_heads": 2, "rope_theta": 100.0, "rope_scaling": {"type": "llama3",
                   "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 64}})",
     .loss = 6.441919210731278},
    {.config = R"({"model_type": "llama", "num_key_value_heads": 2, "head_dim": null, "rope_parameters": {"factor": 8,
                   "rope_type": "llama3", "rope_theta": 100, "low_freq_factor": 1, "high_freq_factor": 4,
                   "original_max_position_embeddings": 64}})",
     .loss = 6.441919210731278},
    {.config =
         R"({"model_type": "llama", "num_key_value_heads": 2, "hidden_act": "swish", "max_position_embeddings": 64,
                   "rope_parameters": {"rope_type": "llama3", "rope_theta": 100, "factor": 8, "low_freq_factor": 1,
                   "high_freq_factor": 4}})",
     .loss = 6.441919210731278},
    {.config = R"({"model_type": "llama", "attention_bias": true, "mlp_bias": true})",
     .loss = 6.734918450680091,
     .kv_heads = 4,
     .attention_bias = true,
     .mlp_bias = true},
    {.config = R"({"model_type": "qwen3", "num_key_value_heads": 2, "head_dim": 10, "tie_word_embeddings": true,
                   "rope_parameters": {"rope_type": "default", "rope_theta": 100}})",
     .loss = 6.824649852119306,
     .head_size = 10,
     .tied = true,
     .qk_norm = true},
    {.config = R"({"model_type": "qwen3", "num_key_value_heads": 2, "head_dim": 10, "rope_theta": 100,
                   "attention_bias": true})",
     .loss = 7.042395270430676,
     .head_size = 10,
     .attention_bias = true,
     .qk_norm = true},
};

/// Replaces model.safetensors with two shards and their index.
void shard(const fs::path& folder) {
  std::map<std::string, NamedTensors> shards;
  json index;
  for (const auto& [name, tensor] : read_tensors(folder / weights)) {
    const std::string file = text("part-", index["weight_map"].size() % 2, ".safetensors");
    shards[file][name] = tensor;
    index["weight_map"][name] = file;
  }
  for (const auto& [file, tensors] : shards) save_safetensors(folder / file, tensors);
  write_file(folder / "model.safetensors.index.json", index.dump());
  fs::remove(folder / weights);
}

}  // namespace

DEVICE_TEST_CASE("a Qwen2 folder gives transformers' losses: as stored, in NF4, pre-quantised and with an adapter") {
  for (const auto& [key, source] : {std::pair{"loss", ModelSource{tiny_qwen2()}},
                                    {"loss_nf4", {.model = tiny_qwen2(), .quant = Quant::nf4}},
                                    {"loss_bnb_4bit", {tiny_qwen2() / "bnb-4bit"}},
                                    {"loss_nf4_adapter", tuned()}}) {
    for (const auto& [options, tolerance] : tolerances(device)) {
      const Model model = load_model(source, options);
      const std::string setting = text(key, ' ', options.dtype);
      INFO(setting);
      for (const json& one : texts()) CHECK(std::abs(loss_of(model, one["ids"]) - one[key].get<double>()) < tolerance);
    }
  }
}

DEVICE_TEST_CASE("a loaded model is right at lengths 1, 15 and 33") {
  const std::vector<Token> all = first_ids();
  const std::vector<double> terms = texts()[0]["token_losses"];
  const Model reference = load_model(tuned(), exact);
  for (const auto& [options, tolerance] : tolerances(device)) {
    const Model plain = load_model({tiny_qwen2()}, options), adapted = load_model(tuned(), options);
    for (const int length : {1, 15, 33}) {
      const std::vector<Token> ids(all.begin(), all.begin() + length + 1);
      CHECK(std::abs(loss_of(plain, ids) - std::accumulate(terms.begin(), terms.begin() + length, 0.0) / length) <
            tolerance);
      CHECK(std::abs(loss_of(adapted, ids) - loss_of(reference, ids)) < tolerance);
    }
  }
}

DEVICE_TEST_CASE("Llama and Qwen3 folders, in both spellings, give the losses of an independent forward pass") {
  std::vector<Token> ids(34);
  for (Token i = 0; i < 34; ++i) ids[i] = (7 + 37 * i * i) % 320;
  for (const Family& family : families) {
    const FolderCopy folder;
    json config = json::parse(family.config);
    config.update(json::parse(R"({"vocab_size": 320, "hidden_size": 24, "intermediate_size": 20,
                                  "num_hidden_layers": 2, "num_attention_heads": 4, "rms_norm_eps": 1e-5})"));
    INFO(config.dump());
    write_file(folder.path / "config.json", config.dump());
    save_safetensors(folder.path / weights, family.tensors());
    shard(folder.path);
    for (const auto& [options, tolerance] : tolerances(device)) {
      CHECK(std::abs(loss_of(load_model({folder.path}, options), ids) - family.loss) < tolerance);
    }
    save_checkpoint(folder.path / checkpoint_name, load_model({folder.path}, {DType::fp32, device}));
    CHECK(std::abs(loss_of(load_model({folder.path / checkpoint_name}, exact), ids) - family.loss) < 1e-6);
  }
}

DEVICE_TEST_CASE("packed sequences give the loss and the gradients that they give apart") {
  const Model model = load_model(tuned(), {DType::fp32, device});
  const std::vector<Token> ids = first_ids();
  const auto piece = [&](Index start, Index count) {
    return tensor(std::span(ids).subspan(start, count), {1, count}, device);
  };
  std::vector<Token> targets(ids.begin() + 1, ids.begin() + 21), positions(20, 0);
  targets[18] = targets[19] = no_target;
  std::iota(positions.begin() + 1, positions.begin() + 16, 0);
  std::iota(positions.begin() + 16, positions.begin() + 18, 0);
  const Packing packing{tensor({0, 1, 16, 18}, device), tensor(positions, {1, 20}, device)};

  const Gradients apart = [&] {
    Tape tape;
    const auto sum = [&](Index start, Index count) {
      return model.decoder.loss(piece(start, count), piece(start + 1, count)) * static_cast<double>(count);
    };
    return tape.backward((sum(0, 1) + sum(1, 15) + sum(16, 2)) / 18.0);
  }();
  CHECK(apart.size() == 28);  // the adapter's matrices, and nothing of the base
  for (const bool again : {false, true}) {
    Tape tape;
    const Gradients packed = tape.backward(
        model.decoder.loss(piece(0, 20), tensor(targets, {1, 20}, device), {.recompute = again, .packing = packing}));
    for (const auto& [name, weight] : model.decoder.parameters()) {
      if (weight.wants_grad()) CHECK(relative_error(packed[weight], apart[weight]) < 1e-4);
    }
  }
  CHECK_ERROR(model.decoder(piece(0, 20), {.packing = {packing.cu_seqlens, {}}}), "both cu_seqlens and positions");
}

TEST_CASE("loading a model draws no random numbers") {
  seed(5);
  const Tensor expected = normal({4});
  seed(5);
  load_model(tuned(), {});
  CHECK(identical(normal({4}), expected));
}

TEST_CASE("a configuration that would not run exactly is refused by name") {
  for (const auto& [changes, words] : std::vector<std::pair<const char*, std::string>>{
           {R"({"model_type": "gemma2"})", "model_type is \"gemma2\""},
           {R"({"hidden_act": "gelu"})", "hidden_act is \"gelu\""},
           {R"({"per_layer_config": {"1": {"rms_norm_eps": 1}}})", "per_layer_config"},
           {R"({"transformers_weights": "other.safetensors"})", "transformers_weights"},
           {R"({"is_causal": false})", "is_causal is false"},
           {R"({"rope_scaling": {"type": "default"}, "rope_parameters": {"rope_theta": 5}})",
            "rope_scaling replaces it"},
           {R"({"model_type": "llama", "use_sliding_window": true})", "use_sliding_window is true"},
           {R"({"use_sliding_window": true, "sliding_window": 4, "layer_types": ["sliding_attention"]})",
            "there are 2 layers"},
           {R"({"layer_types": ["full_attention", "chunked_attention"]})", "chunked_attention is not"},
           {R"({"layer_types": ["full_attention", "sliding_attention"]})",
            "sliding_attention needs use_sliding_window"},
           {R"({"rope_scaling": {"type": "dynamic", "factor": 4}})", "rope_scaling.type is \"dynamic\""},
           {R"({"rope_scaling": {"type": "yarn", "factor": 0.5}})", "yarn.factor must be at least 1"},
           {R"({"rope_scaling": {"factor": 4}})", "rope_scaling.rope_type is missing"},
           {R"({"rope_parameters": {"rope_type": "linear"}})", "rope_parameters.factor is missing"},
           {R"({"rope_scaling": {"rope_type": "llama3"}})", "rope_scaling.factor is missing"},
           {R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
           {R"({"hidden_size": "64"})", "hidden_size is \"64\", but it must be a whole number"},
           {R"({"num_hidden_layers": 1000000000000})", "num_hidden_layers"},
           {R"({"num_key_value_heads": 3})", "num_key_value_heads is 3"},
           {R"({"head_dim": 15})", "head_dim is 15"},
           {R"({"quantization_config": {"quant_method": "gptq"}})", "gptq"},
           {R"({"quantization_config": {"quant_method": "bitsandbytes", "load_in_8bit": true}})", "load_in_8bit"},
           {R"({"quantization_config": {"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "fp4"}})", "fp4"},
           {R"({"model_type": "llama"})", "k_proj.bias has no place"},
           {R"({"num_hidden_layers": 1})", "model.layers.1.input_layernorm.weight has no place"},
           {R"({"tie_word_embeddings": false})", "lm_head.weight is missing"},
           {R"({"intermediate_size": 96})", "gate_proj.weight must be a float tensor of shape [96, 64]"}}) {
    const FolderCopy folder;
    folder.patch("config.json", changes);
    CHECK_ERROR(ModelFolder(folder.path), folder.path.string(), words);
  }
  const FolderCopy folder;
  write_file(folder.path / "config.json", "{\n\"a\": 1,\n}");
  CHECK_ERROR(ModelFolder(folder.path), "config.json", "line 3");
  write_file(folder.path / "config.json", "{\"a\":" + std::string(100000, '['));
  CHECK_ERROR(ModelFolder(folder.path), "config.json", "nested");
  CHECK_ERROR(ModelFolder(tiny_qwen2() / "adapter"), "give it as --adapter");
}

DEVICE_TEST_CASE("a folder may repeat a tied head, but may not contradict it or hold a NaN to quantise") {
  const FolderCopy folder;
  folder.edit(weights, [](NamedTensors& all) {
    all["lm_head.weight"] = all["model.embed_tokens.weight"].copy({DType::fp32});
    all["model.layers.0.self_attn.rotary_emb.inv_freq"] = ones({8});
  });
  CHECK(loss_from({folder.path}) == loss_from({tiny_qwen2()}));
  folder.edit(weights,
              [](NamedTensors& all) { fill(all["model.layers.1.mlp.up_proj.weight"].narrowed(0, 3, 1), NAN); });
  CHECK_ERROR(load_model({.model = folder.path, .quant = Quant::nf4}, {DType::fp32, device}), "layers.1.mlp.up_proj");
  folder.edit(weights, [](NamedTensors& all) { fill(all["lm_head.weight"].narrowed(0, 319, 1), 0); });
  CHECK_ERROR(ModelFolder(folder.path), "lm_head.weight differs");
}

TEST_CASE("tensors without the prefix model. load, and keep their names through merging and saving") {
  for (const fs::path& original : {tiny_qwen2(), tiny_qwen2() / "bnb-4bit"}) {
    const FolderCopy folder(original);
    folder.edit(weights, [](NamedTensors& all) {
      for (const auto& [name, tensor] : std::exchange(all, {})) all[name.substr(name.find('.') + 1)] = tensor;
    });
    const ModelSource source{folder.path, tiny_qwen2() / "adapter", Quant::nf4};
    CHECK(loss_from(source) == loss_from({original, source.adapter, Quant::nf4}));
    const TempDir merged, saved;
    merge(source, merged.path, DType::fp32);
    save_model(saved.path, load_model({merged.path}, {}).decoder, ModelFolder(merged.path));
    for (const TempDir* out : {&merged, &saved}) {
      CHECK(read_tensors(out->path / weights).contains("layers.1.mlp.up_proj.weight"));
      CHECK(std::abs(loss_from({out->path}) - loss_from(source)) < 1e-5);
    }
    folder.edit(weights, [](NamedTensors& all) { all["model.norm.weight"] = all.at("norm.weight"); });
    CHECK_ERROR(ModelFolder(folder.path), "model.norm.weight has no place");
  }
}

TEST_CASE("an index must name shards in its own folder, which hold what it says") {
  const FolderCopy folder;
  shard(folder.path);
  for (const std::string& bad : {std::string("../part-0.safetensors"), (folder.path / "part-0.safetensors").string()}) {
    folder.patch("model.safetensors.index.json", json{{"weight_map", {{"a", bad}}}}.dump().c_str());
    CHECK_ERROR(ModelFolder(folder.path), "weight_map.a", "in the same folder");
  }
  folder.patch("model.safetensors.index.json", R"({"weight_map": {"a": "part-0.safetensors"}})");
  CHECK_ERROR(ModelFolder(folder.path), "weight_map.a", "no such tensor");
  folder.patch("model.safetensors.index.json", R"({"weight_map": {"a": null}})");
  fs::remove(folder.path / "part-1.safetensors");
  CHECK_ERROR(ModelFolder(folder.path), "the shard part-1.safetensors is missing");
}

TEST_CASE("a pre-quantised folder may mix dense, nested, single-level and relabelled matrices") {
  const ModelFolder original(tiny_qwen2() / "bnb-4bit");
  const FolderCopy folder(original.path());
  const std::string dense = "model.layers.0.mlp.up_proj.weight", single = "model.layers.1.mlp.down_proj.weight",
                    half = "model.layers.1.mlp.gate_proj.weight";
  folder.edit(weights, [&](NamedTensors& all) {
    take_if(all, [&](std::string_view name, const Tensor&) {
      return name.starts_with(dense) || name.starts_with(single + ".nested");
    });
    all[dense] = nf4_dequantize(original.load_nf4(dense, Device::cpu));
    all[single + ".absmax"] = original.load_nf4(single, Device::cpu).absmax;
    const std::string state = R"({"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": [64, 128]})";
    all[single + ".quant_state.bitsandbytes__nf4"] =
        from_host(state.data(), std::ssize(state), {std::ssize(state)}, {DType::uint8});
    all[single] = all[single].reinterpreted(DType::fp32, {1024, 1}, {1, 1});
    all[half] = all[half].reinterpreted(DType::bf16, {2048, 1}, {1, 1});
  });
  std::string bytes = read_file(folder.path / weights);
  bytes.replace(bytes.find("\"BF16\"", bytes.find(half + '"')), 6, "\"F16\" ");
  write_file(folder.path / weights, bytes);

  const Model mixed = load_model({.model = folder.path, .quant = Quant::nf4}, exact);
  CHECK(std::abs(loss_of(mixed) - loss_from({original.path()})) < 1e-12);
  CHECK_FALSE(mixed.decoder.projections().at("model.layers.0.mlp.up_proj")->is_quantized());

  folder.edit(weights, [&](NamedTensors& all) { fill(all[single + ".quant_map"], 1); });
  CHECK_ERROR(ModelFolder(folder.path), "quant_map does not hold the levels");
  folder.edit(weights, [&](NamedTensors& all) { all[single + ".absmax"] = ones({127}); });
  CHECK_ERROR(ModelFolder(folder.path), "absmax must be fp32[128]");
}

TEST_CASE("generation stops at any EOS id of generation_config.json") {
  const FolderCopy folder;
  const auto run = [&] { return generate(load_model({folder.path}, {}), first_ids(), {12, 2, 1, 3}); };
  const std::vector<Token> free = run();
  REQUIRE(free.size() == 12);
  folder.patch("generation_config.json", text("{\"eos_token_id\": [312, ", free[5], "]}").c_str());
  CHECK(run() == std::vector(free.begin(), std::ranges::find(free, free[5])));
}

TEST_CASE("an adapter that we write has PEFT's tensors and settings, and brings its quantisation back") {
  const TempDir out;
  const Adapter theirs(tiny_qwen2() / "adapter");
  save_adapter(out.path, load_model(tuned(), {}).decoder.parameters(), theirs.config(),
               {"tiny-qwen2", Quant::nf4, "T"});
  const NamedTensors written = read_tensors(out.path / matrices),
                     expected = read_tensors(tiny_qwen2() / "adapter" / matrices);
  CHECK(written.size() == expected.size());
  for (const auto& [name, tensor] : expected) CHECK(identical(written.at(name), tensor));
  const json settings = read_json(out.path / "adapter_config.json"),
             peft = read_json(tiny_qwen2() / "adapter/adapter_config.json");
  CHECK(settings.size() == 9);
  for (const auto& item : settings.items()) CHECK(item.value().dump() == peft.at(item.key()).dump());

  CHECK(Adapter(out.path).base().chat_template == "T");
  CHECK(loss_from({tiny_qwen2(), out.path}) == loss_from(tuned()));
  CHECK(loss_from({tiny_qwen2(), out.path, Quant::none}) == loss_from({tiny_qwen2(), tiny_qwen2() / "adapter"}));
  write_file(out.path / "pullback-adapter.json", R"({"format": 2})");
  CHECK_ERROR(Adapter(out.path), "pullback-adapter.json: format is 2");
}

TEST_CASE("a new adapter changes nothing, and may have any targets") {
  const Model model = load_model({tiny_qwen2()}, exact);
  CHECK_ERROR(add_lora(model.decoder, {.targets = {"qkv"}}), "qkv", "down_proj, gate_proj");
  const LoraConfig config{.rank = 3, .targets = {"v_proj", "layers.1.mlp.up_proj"}};
  add_lora(model.decoder, config);
  CHECK(loss_of(model) == loss_from({tiny_qwen2()}));
  const TempDir out;
  save_adapter(out.path, model.decoder.parameters(), config, {});
  CHECK(read_tensors(out.path / matrices).size() == 6);
  CHECK(loss_from({tiny_qwen2(), out.path}) == loss_of(model));
}

TEST_CASE("an adapter's settings are followed or refused by name") {
  const auto loss_with = [](const char* changes) {
    const FolderCopy adapter(tiny_qwen2() / "adapter");
    adapter.patch("adapter_config.json", changes);
    return loss_from({tiny_qwen2(), adapter.path, Quant::nf4});
  };
  for (const char* same :
       {R"({"use_rslora": true, "lora_alpha": 4})", R"({"target_modules": ".*_proj"})",
        R"({"lora_dropout": 0.5, "from_the_future": [1]})", R"({"init_lora_weights": "eva"})",
        R"({"fan_in_fan_out": true})", R"({"layers_to_transform": [0, 1], "exclude_modules": ["lm_head"]})",
        R"({"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj",
                                                  "down_proj", "query_key_value"]})"}) {
    CHECK(loss_with(same) == loss_from(tuned()));
  }
  CHECK_ERROR(loss_with(R"({"use_dora": true})"), "adapter_config.json: use_dora");
  CHECK_ERROR(loss_with(R"({"lora_bias": true})"), "lora_bias");
  CHECK_ERROR(loss_with(R"({"modules_to_save": ["lm_head"]})"), "lm_head.weight is missing");
  CHECK_ERROR(loss_with(R"({"rank_pattern": {"q_proj": 2}})"), "rank_pattern");
  CHECK_ERROR(loss_with(R"({"alpha_pattern": {"q_proj": 2}})"), "alpha_pattern");
  for (const char* start : {"pissa", "pissa_niter_4", "OLoRA", "corda", "astra", "loftq", "lora_ga", "unheard_of"}) {
    CHECK_ERROR(loss_with(json{{"init_lora_weights", start}}.dump().c_str()), "init_lora_weights", start);
  }
  for (const char* key : {"layer_replication", "target_parameters", "alora_invocation_tokens", "arrow_config",
                          "kasa_config", "monteclora_config", "velora_config", "use_bdlora"}) {
    CHECK_ERROR(loss_with(json{{key, {1}}}.dump().c_str()), key, "only plain LoRA");
  }
  CHECK_ERROR(loss_with(R"({"layers_to_transform": 0})"), "layers_to_transform is 0", "matrices for model.layers.1");
  CHECK_ERROR(loss_with(R"({"exclude_modules": ["up_proj"]})"), "exclude_modules", "layers.0.mlp.up_proj");
  CHECK_ERROR(loss_with(R"({"peft_type": "IA3"})"), "IA3");
  CHECK_ERROR(loss_with(R"({"r": 8})"), "lora_A.weight must be fp32[8, 128]", "made for tiny-qwen2");
  CHECK_ERROR(loss_with(R"({"target_modules": ["q_proj"]})"), "down_proj.lora_A.weight is not expected");
}

TEST_CASE("merging keeps the loss of the adapter on the weights that it is merged into") {
  for (const ModelSource& source : {tuned(), ModelSource{tiny_qwen2(), tiny_qwen2() / "adapter"},
                                    ModelSource{tiny_qwen2() / "bnb-4bit", tiny_qwen2() / "adapter"}}) {
    const TempDir out;
    merge(source, out.path / "wide", DType::fp32);
    CHECK(std::abs(loss_from({out.path / "wide"}) - loss_from(source)) < 1e-5);
    merge(source, out.path / "narrow");
    const NamedTensors wide = read_tensors(out.path / "wide" / weights),
                       narrow = read_tensors(out.path / "narrow" / weights);
    CHECK(narrow.size() == read_tensors(tiny_qwen2() / weights).size());
    for (const auto& [name, tensor] : wide) CHECK(identical(narrow.at(name), tensor.copy({DType::bf16})));
    CHECK_FALSE(read_json(out.path / "narrow/config.json").contains("quantization_config"));
    CHECK(Safetensors(out.path / "narrow" / weights).metadata().at("format") == "pt");
    for (const char* name : {"tokenizer.json", "tokenizer_config.json", "generation_config.json"}) {
      CHECK(read_file(out.path / "narrow" / name) == read_file(source.model / name));
    }
    CHECK_ERROR(merge(source, out.path / "narrow"), "not empty");
  }
}

TEST_CASE("a merge that fails leaves nothing") {
  const FolderCopy folder;
  folder.edit(weights, [](NamedTensors& all) { fill(all["model.layers.1.mlp.up_proj.weight"], INFINITY); });
  CHECK_ERROR(merge({folder.path, tiny_qwen2() / "adapter", Quant::nf4}, folder.path / "out"), "up_proj");
  CHECK_FALSE(fs::exists(folder.path / "out"));
}

TEST_CASE("a model that train wrote takes NF4, an adapter and a merge") {
  const TempDir folder;
  const Model model = small_byte_model({});
  save_checkpoint(folder.path / checkpoint_name, model, {{"step", ones({1})}});
  add_lora(model.decoder, {.rank = 2});
  for (const auto& [name, projection] : model.decoder.projections()) fill(projection->lora().b, 0.01);
  save_adapter(folder.path / "adapter", model.decoder.parameters(), {.rank = 2}, {"", Quant::nf4, "T"});
  merge({folder.path, folder.path / "adapter", Quant::nf4}, folder.path / "merged", DType::fp32);
  const std::vector<Token> ids{1, 200, 3, 44, 5};
  const double adapted = loss_of(load_model({folder.path, folder.path / "adapter"}, exact), ids);
  CHECK(std::abs(loss_of(load_model({folder.path / "merged"}, exact), ids) - adapted) < 1e-5);
  CHECK(std::abs(loss_of(model, ids) - adapted) > 1e-3);
  CHECK(read_file(folder.path / "merged/chat_template.jinja") == "T");
}

TEST_CASE("a hub name is looked up in the cache, whose files are links") {
  const TempDir cache;
  const fs::path entry = cache.path / "models--some--tiny", snapshot = entry / "snapshots/0a1b";
  fs::create_directories(snapshot);
  fs::create_directories(entry / "refs");
  write_file(entry / "refs/main", "0a1b");
  const char* before = std::getenv("HF_HUB_CACHE");
  const std::string previous = before ? before : "";
  setenv("HF_HUB_CACHE", cache.path.c_str(), 1);
  CHECK_ERROR(ModelFolder("some/tiny"), "hf download some/tiny");
  write_file(snapshot / "config.json", R"({"model_type": "bert"})");
  CHECK_ERROR(ModelFolder("some/tiny"), "bert", "the supported types are");
  write_file(snapshot / "config.json", read_file(tiny_qwen2() / "config.json"));
  CHECK_ERROR(ModelFolder("some/tiny"), "hf download some/tiny");
  fs::remove(snapshot / "config.json");
  write_file(snapshot / "tiny.gguf", "");
  CHECK_ERROR(ModelFolder("some/tiny"), "tiny.gguf is a GGUF file");
  for (const auto& file : fs::directory_iterator(tiny_qwen2()))
    fs::create_symlink(file, snapshot / file.path().filename());
  CHECK(loss_from({"some/tiny"}) == loss_from({tiny_qwen2()}));
  CHECK_ERROR(ModelFolder("some/other"), "hf download some/other");
  CHECK(missing_from_error([] { ModelFolder("some/a b"); }, {"hf download"}) != "");
  setenv("HF_HUB_CACHE", previous.c_str(), 1);
}
