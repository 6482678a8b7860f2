// Every family against transformers' answers, which tools/make_case.py writes into tests/cases/tiny-NAME.
#include <pullback/lm/families/family.h>
#include <pullback/lm/generate.h>
#include <pullback/pullback.h>

#include <set>

#include "lm/tiny_qwen2.h"
#include "tools/desk.h"

namespace pb::lm {
namespace {

using namespace testing;
using nlohmann::json;
namespace fs = std::filesystem;

std::set<fs::path> family_cases() {
  std::set<fs::path> folders;
  for (const fs::path& folder : fs::directory_iterator("tests/cases")) {
    if (folder.filename().string().starts_with("tiny-")) folders.insert(fs::absolute(folder));
  }
  return folders;
}

double distance(const json& got, const json& expected) { return std::abs(got.get<double>() - expected.get<double>()); }

/// It has a case's texts in texts.jsonl.
struct CaseDesk : Desk {
  CaseDesk(const fs::path& folder, Device device)
      : expected(read_json(folder / "expected.json")), on{"--device", text(device), "--json"} {
    std::string lines;
    for (const json& one : expected.at("texts")) lines += json{{"text", one.at("text")}}.dump() + '\n';
    write_file(path / "texts.jsonl", lines);
  }

  std::vector<json> lines(const Words& arguments, const char* dtype = "fp32") const {
    return json_lines(run(arguments + on + Words{"--dtype", dtype}).out);
  }
  json eval(const Words& model) const {
    return lines(Words{"eval", "--data", "texts.jsonl"} + model).back().at("loss");
  }
  /// The first of two steps, each on all the texts.
  json finetune(const Words& more, const char* dtype = "fp32") const {
    const Words steps{"--steps", "2", "--batch", text(expected.at("texts").size()), "--lr", "3e-3", "--warmup", "0"};
    return lines(Words{"finetune", "--data", "texts.jsonl"} + steps + more, dtype).at(0);
  }

  json expected;
  Words on;
};

TEST_CASE("each family has a case, and each case a family") {
  std::set<std::string> known, tested;
  for (const auto& family : families()) known.insert(family.first);
  for (const fs::path& folder : family_cases()) {
    tested.insert(JsonFields::read(folder / "config.json").string("model_type"));
  }
  CHECK_EQ(comma_separated(tested), comma_separated(known));
}

DEVICE_TEST_CASE("each family gives the tokens, the losses and the greedy text of transformers") {
  for (const fs::path& folder : family_cases()) {
    const json expected = read_json(folder / "expected.json");
    for (const DType dtype : {DType::fp32, DType::bf16}) {
      INFO(text(folder.filename().string(), " in ", dtype));
      const Model model = load_model({folder}, {dtype, device});
      for (const json& one : expected.at("texts")) {
        const std::vector<Token> ids = one.at("ids");
        const Index length = std::ssize(ids) - 1;
        const Tensor row = tensor(ids, {1, length + 1}, device), inputs = row.narrowed(1, 0, length);
        const double loss = model.decoder.loss(inputs, row.narrowed(1, 1, length)).item();
        CHECK_LT(distance(loss, one.at("loss")), dtype == DType::bf16 ? 0.05 : 1e-4);
      }
      if (dtype == DType::bf16) continue;  // in which transformers itself may choose other tokens
      const std::vector<Token> prompt = expected.at("greedy").at("prompt_ids"), ids = expected.at("greedy").at("ids");
      CHECK(generate(model, prompt, {.max_tokens = std::ssize(ids), .temperature = 0}) == ids);
      for (const json& one : expected.at("encodings")) {
        const std::vector<Token> encoded = model.tokenizer->encode(one.at("text").get<std::string>());
        CHECK(encoded == one.at("ids").get<std::vector<Token>>());
        CHECK_EQ(model.tokenizer->decode(encoded), one.at("decoded").get<std::string>());
      }
    }
  }
}

DEVICE_TEST_CASE("each family works with eval, generate and probe") {
  for (const fs::path& folder : family_cases()) {
    INFO(folder.filename().string());
    const CaseDesk desk(folder, device);
    const json &texts = desk.expected.at("texts"), &greedy = desk.expected.at("greedy");
    const std::vector<json> scored = desk.lines({"eval", "--model", folder, "--data", "texts.jsonl"});
    for (std::size_t i = 0; i < texts.size(); ++i) {
      const json &got = scored.at(i).at("token_losses"), &losses = texts[i].at("token_losses");
      REQUIRE(got.size() == losses.size() + 1);  // a record ends with the EOS
      for (std::size_t t = 0; t < losses.size(); ++t) CHECK_LT(distance(got[t], losses[t]), 1e-4);
    }
    const Words generate{"generate", "--model", folder, "--raw", "--temperature", "0"};
    const Words prompt{"--prompt", greedy.at("prompt"), "--max-tokens", text(greedy.at("ids").size())};
    CHECK_EQ(desk.lines(generate + prompt).at(0).at("ids").dump(), greedy.at("ids").dump());
    for (const char* dtype : {"fp32", "bf16"}) {
      CHECK(desk.lines({"probe", "--model", folder, "--tokens", "9"}, dtype).back().at("passed") == true);
    }
  }
}

DEVICE_TEST_CASE(
    "each family's gradient has its fp32 norm in bf16, but for the weights that its case calls ill-conditioned") {
  for (const fs::path& folder : family_cases()) {
    INFO(folder.filename().string());
    const json expected = read_json(folder / "expected.json");
    const auto left_out = expected.value(json::json_pointer("/ill_conditioned/weights"), Words{});
    const auto norm_in = [&](DType dtype) {
      const Model model = load_model({folder}, {dtype, device});
      Gradients gradients;
      for (const json& one : expected.at("texts")) {
        const std::vector<Token> ids = one.at("ids");
        const Index length = std::ssize(ids) - 1;
        const Tensor row = tensor(ids, {1, length + 1}, device);
        Tape tape;
        tape.backward(model.decoder.loss(row.narrowed(1, 0, length), row.narrowed(1, 1, length)), gradients);
      }
      double squares = 0;
      for (const auto& entry : model.decoder.parameters()) {
        const auto names_it = [&](const std::string& part) { return entry.first.find(part) != std::string::npos; };
        if (std::ranges::none_of(left_out, names_it)) squares += sum(square(gradients[entry.second])).item();
      }
      return std::sqrt(squares);
    };
    CHECK_LT(std::abs(norm_in(DType::bf16) / norm_in(DType::fp32) - 1), 0.05);
  }
}

DEVICE_TEST_CASE("each family is fine-tuned in full, with LoRA and with QLoRA, and merged") {
  for (const fs::path& folder : family_cases()) {
    INFO(folder.filename().string());
    const CaseDesk desk(folder, device);
    const json &loss = desk.expected.at("step_loss"), &norm = desk.expected.at("grad_norm");
    const Words base{"--model", folder};

    for (const auto& [dtype, tolerance] : {std::pair{"fp32", 1e-4}, {"bf16", 0.05}}) {
      const json step = desk.finetune(base + Words{"--full", "--out", dtype}, dtype);
      CHECK_LT(distance(step.at("loss"), loss), tolerance);
      if (dtype == std::string("bf16") && desk.expected.contains("ill_conditioned")) continue;  // the test above has it
      CHECK_LT(distance(step.at("grad_norm"), norm) / norm.get<double>(), tolerance);
    }
    CHECK_LT(desk.eval({"--model", "fp32"}).get<double>(), loss.get<double>() - 0.05);

    for (const std::string name : {"none", "nf4"}) {
      INFO("--quant ", name);
      const Words quant{"--quant", name};
      const json before = name == "none" ? loss : desk.eval(base + quant);
      CHECK_LT(distance(desk.finetune(base + quant + Words{"--out", name}).at("loss"), before), 1e-4);
      const Words adapted = base + quant + Words{"--adapter", name};
      const json after = desk.eval(adapted);
      CHECK_LT(after.get<double>(), before.get<double>() - 0.01);
      desk.run(Words{"merge", "--dtype", "fp32", "--out", text(name, "-merged")} + adapted);
      CHECK_LT(distance(desk.eval({"--model", text(name, "-merged")}), after), 1e-4);
    }
  }
}

DEVICE_TEST_CASE("each family has the same step in padded rows and with gradient checkpointing") {
  for (const fs::path& folder : family_cases()) {
    INFO(folder.filename().string());
    const CaseDesk desk(folder, device);
    const json step = desk.finetune({"--model", folder, "--full", "--out", "run", "--no-packing", "--recompute"});
    CHECK_LT(distance(step.at("loss"), desk.expected.at("step_loss")), 1e-4);
    const json& norm = desk.expected.at("grad_norm");
    CHECK_LT(distance(step.at("grad_norm"), norm) / norm.get<double>(), 1e-4);
  }
}

TEST_CASE("each family refuses by name the settings that it would not run exactly") {
  for (const auto& [family, path, value] : std::vector<std::tuple<const char*, std::string, json>>{
           {"mistral", "/sliding_window", 0},
           {"mistral", "/partial_rotary_factor", 0.5},
           {"phi3", "/resid_pdrop", 0.1},
           {"phi3", "/partial_rotary_factor", 0.2},
           {"phi3", "/rope_scaling/long_factor", {1, 2}},
           {"phi3", "/rope_scaling/long_mscale", 1.2},
           {"gemma3_text", "/attn_logit_softcapping", 50},
           {"gemma3_text", "/use_bidirectional_attention", true},
           {"gemma3_text", "/hidden_activation", "gelu"},
           {"gemma3_text", "/rope_parameters/rope_theta", 100},
           {"gemma3", "/text_config/final_logit_softcapping", 30},
           {"gemma3", "/text_config/is_causal", false},
           {"gemma3", "/text_config/rope_scaling/rope_type", "dynamic"},
           {"qwen3_5", "/text_config/attn_output_gate", false},
           {"qwen3_5", "/text_config/output_gate_type", "sigmoid"},
           {"qwen3_5", "/text_config/linear_num_value_heads", 3},
           {"qwen3_5", "/text_config/layer_types", {"full_attention", "sliding_attention", "full_attention"}},
           {"gemma4", "/text_config/enable_moe_block", true},
           {"gemma4", "/text_config/use_bidirectional_attention", "all"},
           {"gemma4", "/text_config/num_kv_shared_layers", 3},
           {"gemma4_text", "/per_layer_config/9", {{"head_dim", 8}}},
           {"gemma4_text", "/per_layer_config/0", {{"sliding_window", 2}}}}) {
    json config = read_json(text("tests/cases/tiny-", family, "/config.json"));
    config[json::json_pointer(path)] = value;
    std::string key = path.substr(1);
    std::ranges::replace(key, '/', '.');
    CHECK_ERROR(read_architecture({config.dump(), "file"}), "file: " + key);
  }
}

}  // namespace
}  // namespace pb::lm
