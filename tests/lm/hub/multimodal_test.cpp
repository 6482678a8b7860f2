// Folders and adapters that hold more than the text model.
#include <pullback/lm/adapter.h>
#include <pullback/lm/hub/fitted_tokenizer.h>
#include <pullback/lm/merge.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/random.h>

#include "lm/tiny_qwen2.h"
#include "tools/desk.h"

namespace pb::lm {
namespace {

using namespace testing;
using nlohmann::json;
namespace fs = std::filesystem;

constexpr const char *model_file = "model.safetensors", *adapter_file = "adapter_model.safetensors";
constexpr const char *stored_tower = "vision_tower.vision_model.encoder.layers.0.self_attn.v_proj.weight",
                     *peft_tower = "base_model.model.model.vision_tower.encoder.layers.0.self_attn.v_proj";

fs::path tiny(std::string_view family) { return fs::absolute(text("tests/cases/tiny-", family)); }

double loss_under(const ModelSource& source) {
  const Tensor row = tensor(std::vector<Token>{2, 270, 303, 305, 272}, {1, 5});
  return load_model(source, {}).decoder.loss(row.narrowed(1, 0, 4), row.narrowed(1, 1, 4)).item();
}

Words finetune_words(const fs::path& model, const char* out) {
  return {"finetune", "--model", model, "--data", "data.jsonl", "--steps", "1", "--device", "cpu", "--out", out};
}

struct DataDesk : Desk {
  DataDesk() { write_file(path / "data.jsonl", R"({"text": "the tape"})"); }
};

/// An adapter of rank 1 and scale 2 on the first v_proj of tiny-gemma3, whose layers PEFT found under `prefix`.
struct GemmaAdapter : FolderCopy {
  explicit GemmaAdapter(const std::string& prefix, const json& targets = ".*v_proj") : FolderCopy(TempDir().path) {
    const json config{{"peft_type", "LORA"}, {"r", 1}, {"lora_alpha", 2}, {"target_modules", targets}};
    write_file(path / "adapter_config.json", config.dump());
    const std::string module = text("base_model.model.", prefix, "layers.0.self_attn.v_proj.lora_");
    save_safetensors(path / adapter_file,
                     {{module + "A.weight", full({1, 32}, 0.5)}, {module + "B.weight", full({16, 1}, 0.25)}});
  }
  void adapt_tower(double b) const {
    edit(adapter_file, [&](NamedTensors& all) {
      all[text(peft_tower, ".lora_A.weight")] = full({1, 8}, 1);
      all[text(peft_tower, ".lora_B.weight")] = full({8, 1}, b);
    });
  }
};

TEST_CASE("merge and --full carry a model's other parts, their settings and their files") {
  for (const char* family : {"gemma3", "gemma4", "qwen3_5"}) {
    INFO(family);
    const FolderCopy base(tiny(family));
    write_file(base.path / "preprocessor_config.json", R"({"do_resize": true})");
    const DataDesk desk;
    desk.run(finetune_words(base.path, "full") + Words{"--full"});
    merge({base.path}, desk.path / "merged");
    const NamedTensors original = read_tensors(base.path / model_file),
                       foreign = ModelFolder(base.path).foreign(DType::bf16);
    CHECK(foreign.size() > 10);
    for (const char* out : {"full", "merged"}) {
      const NamedTensors written = read_tensors(desk.path / out / model_file);
      CHECK(written.size() == original.size());
      for (const auto& entry : foreign) CHECK(identical(written.at(entry.first), original.at(entry.first)));
      CHECK(read_file(desk.path / out / "preprocessor_config.json") == R"({"do_resize": true})");
    }
    json config = read_json(desk.path / "merged/config.json"), expected = read_json(base.path / "config.json");
    for (json* one : {&config, &expected}) one->erase("torch_dtype");
    CHECK_EQ(config.dump(), expected.dump());
  }
}

TEST_CASE("an adapter loads under any of PEFT's prefixes, and is written so that PEFT leaves the vision tower alone") {
  const double loss = loss_under({tiny("gemma3"), GemmaAdapter("model.").path});
  CHECK(std::abs(loss - loss_under({tiny("gemma3")})) > 1e-3);
  for (const std::string prefix : {"model.language_model.", "language_model.model."}) {
    CHECK(loss_under({tiny("gemma3"), GemmaAdapter(prefix).path}) == loss);
    const json in_full = json::array({prefix + "layers.0.self_attn.v_proj"});
    CHECK(loss_under({tiny("gemma3"), GemmaAdapter(prefix, in_full).path}) == loss);
  }

  const DataDesk desk;
  desk.run(finetune_words(tiny("gemma3"), "out") + Words{"--adapter", GemmaAdapter("model.").path});
  const std::string module = "model.language_model.layers.0.self_attn.v_proj";
  CHECK(read_tensors(desk.path / "out" / adapter_file).contains("base_model.model." + module + ".lora_A.weight"));
  const json config = read_json(desk.path / "out/adapter_config.json");
  CHECK(config.at("target_modules") == json::array({module}));
  CHECK(config.at("exclude_modules") == R"((?!(.*\.)?language_model\.).*)");
}

TEST_CASE("a continued adapter keeps the class of Qwen3.5 that it was made for") {
  const DataDesk desk;
  const fs::path base = tiny("qwen3_5");
  desk.run(finetune_words(base, "causal"));
  const FolderCopy nested(desk.path / "causal");
  constexpr std::string_view plain = "base_model.model.model.";
  nested.edit(adapter_file, [&](NamedTensors& all) {
    for (const auto& [name, tensor] : std::exchange(all, {})) {
      REQUIRE(name.starts_with(text(plain, "layers.")));
      all[text(plain, "language_model.", name.substr(plain.size()))] = tensor;
    }
  });
  CHECK(loss_under({base, nested.path}) == loss_under({base, desk.path / "causal"}));
  desk.run(finetune_words(base, "out") + Words{"--adapter", nested.path});
  CHECK(Safetensors(desk.path / "out" / adapter_file).names() == Safetensors(nested.path / adapter_file).names());
}

TEST_CASE("what an adapter does to a vision tower is merged, or refused by name") {
  const fs::path base = tiny("gemma3");
  const GemmaAdapter adapter("model.language_model.");
  const double loss = loss_under({base, adapter.path});
  const DataDesk desk;
  const Words continued = finetune_words(base, "out") + Words{"--adapter", adapter.path};

  adapter.adapt_tower(0.5);
  CHECK(loss_under({base, adapter.path}) == loss);
  merge({base, adapter.path}, desk.path / "merged");
  const Tensor before = read_tensors(base / model_file).at(stored_tower);
  CHECK(identical(read_tensors(desk.path / "merged" / model_file).at(stored_tower),
                  (before.copy({}) + 1).copy({DType::bf16})));
  desk.fails(continued, "changes model.vision_tower.encoder.layers.0.self_attn.v_proj");
  adapter.adapt_tower(0);  // as after training on text alone
  const Result result = desk.run(continued);
  CHECK((result.out + result.errors).find("2 matrices outside the text model") != std::string::npos);

  adapter.patch("adapter_config.json", R"({"modules_to_save": ["mm_soft_emb_norm"]})");
  adapter.edit(adapter_file, [](NamedTensors& all) {
    all["base_model.model.model.multi_modal_projector.mm_soft_emb_norm.weight"] = zeros({8});
  });
  CHECK(loss_under({base, adapter.path}) == loss);
  CHECK_ERROR(merge({base, adapter.path}, desk.path / "refused"), "mm_soft_emb_norm.weight", "merge it with PEFT");
  CHECK(!fs::exists(desk.path / "refused"));
}

TEST_CASE("an adapter's matrices for the keys of a layer that shares another's change nothing, and are left out") {
  const FolderCopy base(tiny("gemma4"));
  const DataDesk desk;
  desk.run(finetune_words(base.path, "first") + Words{"--quant", "none"});
  const FolderCopy adapter(desk.path / "first");
  adapter.edit(adapter_file, [](NamedTensors& all) {
    const auto name = [](int layer, char matrix) {
      return text("base_model.model.model.language_model.layers.", layer, ".self_attn.k_proj.lora_", matrix, ".weight");
    };
    for (const char matrix : {'A', 'B'}) all[name(2, matrix)] = ones(all.at(name(0, matrix)).shape());
  });
  CHECK(loss_under({base.path, adapter.path}) == loss_under({base.path, desk.path / "first"}));
  const Result result = desk.run(finetune_words(base.path, "out") + Words{"--adapter", adapter.path});
  CHECK((result.out + result.errors).find("2 tensors for modules that the model never runs") != std::string::npos);
  CHECK(Safetensors(desk.path / "out" / adapter_file).names() ==
        Safetensors(desk.path / "first" / adapter_file).names());

  base.edit(model_file, [](NamedTensors& all) {  // as transformers saves it
    REQUIRE(all.erase("model.language_model.layers.2.self_attn.k_proj.weight") == 1);
  });
  merge({base.path, adapter.path}, desk.path / "merged");
  merge({base.path, desk.path / "first"}, desk.path / "expected");
  CHECK(read_file(desk.path / "merged" / model_file) == read_file(desk.path / "expected" / model_file));
}

TEST_CASE("a vision tower that bitsandbytes quantised is decoded in a merged folder") {
  const FolderCopy base(tiny("gemma3"));
  base.patch("config.json",
             R"({"quantization_config": {"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "nf4"}})");
  const Nf4Tensor packed = nf4_quantize(normal({8, 8}));
  base.edit(model_file, [&](NamedTensors& all) {
    constexpr std::string_view state = R"({"quant_type": "nf4", "blocksize": 64, "shape": [8, 8]})";
    all[stored_tower] = packed.packed;
    all[text(stored_tower, ".absmax")] = packed.absmax;
    all[text(stored_tower, ".quant_map")] = tensor(std::vector(nf4_levels.begin(), nf4_levels.end()), {16});
    all[text(stored_tower, ".quant_state.bitsandbytes__nf4")] =
        from_host(state.data(), std::ssize(state), {std::ssize(state)}, {DType::uint8});
  });
  const TempDir out;
  merge({base.path}, out.path);
  const NamedTensors written = read_tensors(out.path / model_file);
  CHECK(written.size() == read_tensors(tiny("gemma3") / model_file).size());
  CHECK(identical(written.at(stored_tower), nf4_dequantize(packed, DType::bf16)));
}

TEST_CASE("a marker that the model has no row for is refused only in a text") {
  const FolderCopy base(tiny("gemma3"));
  base.patch("tokenizer_config.json", R"({"additional_special_tokens": ["<a>", "<b>", "<c>", "<image_soft_token>"]})");
  const auto tokenizer = ModelFolder(base.path).tokenizer();
  CHECK(tokenizer->size() == 368);
  CHECK(tokenizer->encode("<c>") == std::vector{2, 367});
  CHECK_ERROR(tokenizer->encode("<image_soft_token>"), "<image_soft_token>", "only 368");
  CHECK_ERROR(fit_tokenizer(load_tokenizer(base.path), 364), "369 tokens", "only 364");
}

}  // namespace
}  // namespace pb::lm
