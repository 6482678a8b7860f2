// What the commands make of an adapter's base, and what they write for others to read.
#include <pullback/lm/model_files.h>

#include "lm/tiny_qwen2.h"
#include "tools/desk.h"

using namespace pb;
using namespace pb::testing;
using nlohmann::json;
namespace fs = std::filesystem;

namespace {

constexpr const char *weights = "model.safetensors", *table = "model.embed_tokens.weight";

/// It has the model in base/, and one short chat.
struct TuningDesk : Desk {
  explicit TuningDesk(Device device = Device::cpu) : on{"--device", to_string(device), "--json"} {
    fs::create_directory_symlink(base.path, path / "base");
    write_file(path / "chat.jsonl",
               R"({"messages": [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Yo."}]})");
  }

  Words finetune(const std::string& out, const std::string& model = "base", const char* steps = "1") const {
    return Words{"finetune", "--model", model, "--data", "chat.jsonl", "--steps", steps, "--out", out} + on;
  }
  Words eval(const std::string& model = "base") const {
    return Words{"eval", "--model", model, "--data", "chat.jsonl", "--dtype", "fp32"} + on;
  }
  double loss(const Words& arguments) const { return json_lines(run(arguments).out).back().at("loss"); }
  json config_of(const std::string& adapter) const { return read_json(path / adapter / "adapter_config.json"); }

  /// Makes the rows of <|im_start|> and <|im_end|> equal to those that no token has.
  void forget_markers(const char* name) const {
    base.edit(weights,
              [&](NamedTensors& all) { assign(all.at(name).narrowed(0, 311, 9), all.at(name).narrowed(0, 315, 1)); });
  }

  FolderCopy base;
  Words on;
};

Words merge(const std::string& adapter, const std::string& out, const std::string& model = "base") {
  return {"merge", "--model", model, "--adapter", adapter, "--out", out};
}

bool says(const Result& result, const char* words) { return result.errors.find(words) != std::string::npos; }

}  // namespace

TEST_CASE("attention_dropout acts in training, and only there") {
  const TuningDesk desk;
  const auto first_norm = [&](const char* out, const Words& way = {}) -> double {
    for (const json& line : json_lines(desk.run(desk.finetune(out) + way).out)) {
      if (line.contains("grad_norm")) return line.at("grad_norm");
    }
    return NAN;
  };
  const double evaluated = desk.loss(desk.eval()), plain = first_norm("plain");
  desk.base.patch("config.json", R"({"attention_dropout": 0.5})");
  CHECK(desk.loss(desk.eval()) == evaluated);
  const double dropped = first_norm("dropped");
  CHECK(std::abs(dropped / plain - 1) > 1e-3);
  CHECK(first_norm("recomputed", {"--recompute"}) == doctest::Approx(dropped).epsilon(1e-5));

  desk.base.patch("config.json", R"({"attention_dropout": 1})");
  desk.fails(desk.eval(), "attention_dropout");
}

TEST_CASE("every command gives an adapter the base that it tells of, and else a dense one, with a note") {
  const TuningDesk desk;
  const FolderCopy adapter(tiny_qwen2() / "adapter");
  const Words tuned{"--adapter", adapter.path};
  const double dense = desk.loss(desk.eval() + tuned + Words{"--quant", "none"}),
               nf4 = desk.loss(desk.eval() + tuned + Words{"--quant", "nf4"});
  REQUIRE(std::abs(dense - nf4) > 1e-2);
  int runs = 0;
  for (const auto& [name, is_nf4] : {std::pair{"tiny-qwen2", false},
                                     {"/tests-bnb-4bit/qwen", false},
                                     {"some/Qwen-BNB-4bit", true},
                                     {"/hub/models--some--qwen-bnb-4bit/snapshots/0a1b/", true}}) {
    INFO(std::string(name));
    adapter.patch("adapter_config.json", json{{"base_model_name_or_path", name}}.dump().c_str());
    const Result scored = desk.run(desk.eval() + tuned), trained = desk.run(desk.finetune(text(++runs)) + tuned);
    CHECK(json_lines(scored.out).back().at("loss") == (is_nf4 ? nf4 : dense));
    CHECK(std::abs(losses_in(trained.out).at(0) - (is_nf4 ? nf4 : dense)) < 1e-4);
    for (const Result* result : {&scored, &trained}) CHECK(says(*result, "dense weights, and --quant nf4") != is_nf4);
  }

  const Words silent{"--model", "base", "--adapter", tiny_qwen2() / "adapter", "--json"};
  for (const Words& command :
       {Words{"generate", "--prompt", "a", "--max-tokens", "1", "--device", "cpu"},
        Words{"probe", "--ids", "1", "--layers", "1", "--device", "cpu"}, Words{"merge", "--out", "merged"}}) {
    const Result result = desk.run(command + silent);
    for (const char* words : {"does not record", "dense", "--quant nf4"}) check_says(result, words);
  }
  CHECK_FALSE(says(desk.run(desk.eval() + Words{"--adapter", tiny_qwen2() / "adapter", "--quant", "none"}), "--quant"));
  check_says(desk.run(desk.eval(tiny_qwen2() / "bnb-4bit") + Words{"--adapter", "1"}),
             "trained on dense weights; using NF4");
}

TEST_CASE("merge adds a QLoRA adapter to the original weights, in their precision") {
  const TuningDesk desk;
  desk.base.edit(weights, [](NamedTensors& all) {
    for (auto& [name, weight] : all) {
      weight = weight.copy({DType::fp32});
      weight.mutable_data<float>()[0] = 0.1F;  // which bf16 does not hold
    }
  });
  desk.run(desk.finetune("adapter") + Words{"--lora-targets", "v_proj", "--lr", "1e-2"});
  const Result result = desk.run(merge("adapter", "merged"));
  for (const char* words : {"original", "lose part of its tuning", "--quant nf4", "finetune --quant none"})
    check_says(result, words);
  const NamedTensors merged = read_tensors(desk.path / "merged" / weights);
  for (const auto& [name, original] : read_tensors(desk.base.path / weights)) {
    CHECK(identical(merged.at(name), original) != name.ends_with("v_proj.weight"));
  }
  CHECK(read_json(desk.path / "merged/config.json").at("torch_dtype") == "float32");
  const Words tuned = desk.eval() + Words{"--adapter", "adapter"};
  CHECK(std::abs(desk.loss(desk.eval("merged")) - desk.loss(tuned + Words{"--quant", "none"})) < 1e-5);
  CHECK(desk.run(merge("adapter", "rounded") + Words{"--quant", "nf4"}).errors.empty());
  CHECK(std::abs(desk.loss(desk.eval("rounded")) - desk.loss(tuned)) < 1e-5);
  check_says(desk.run(merge("adapter", "forced", tiny_qwen2() / "bnb-4bit")), "give the unquantised model");
  CHECK(Safetensors(desk.path / "forced" / weights).dtype(table) == DType::bf16);

  desk.run(desk.finetune("whole") + Words{"--full", "--dtype", "bf16", "--lr", "0"});
  const NamedTensors whole = read_tensors(desk.path / "whole" / weights);
  for (const auto& [name, original] : read_tensors(desk.base.path / weights))
    CHECK(identical(whole.at(name), original));
}

TEST_CASE("an adapter names its base as the user did, or by its hub name") {
  const TuningDesk desk;
  fs::create_directories(desk.path / "models--some--tiny/snapshots");
  fs::create_directory_symlink(desk.base.path, desk.path / "models--some--tiny/snapshots/0a1b");
  desk.run(desk.finetune("cached", desk.path / "models--some--tiny/snapshots/0a1b"));
  CHECK(desk.config_of("cached").at("base_model_name_or_path") == "some/tiny");

  desk.run(desk.finetune("adapter"));
  CHECK(desk.config_of("adapter").at("base_model_name_or_path") == "base");
  const TuningDesk elsewhere;
  elsewhere.run({"finetune", "--resume", "--out", desk.path / "adapter"});
  CHECK(desk.config_of("adapter").at("base_model_name_or_path") == "base");

  desk.base.patch("config.json", R"({"_name_or_path": "/home/someone/qwen"})");
  desk.run(merge("adapter", "merged"));
  CHECK_FALSE(read_json(desk.path / "merged/config.json").contains("_name_or_path"));
}

TEST_CASE("an adapter holds its templates and a tokenizer, as transformers reads them, and hands them on") {
  const TuningDesk desk;
  const FolderCopy theirs(tiny_qwen2() / "adapter");
  const std::string usual = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}";
  const json both{{{"name", "default"}, {"template", usual}}, {{"name", "tool_use"}, {"template", "T"}}};
  write_file(theirs.path / "tokenizer_config.json", json{{"chat_template", both}}.dump());
  desk.run(desk.finetune("first") + Words{"--adapter", theirs.path});
  write_file(desk.path / "chat.jsonl", R"({"text": "No chat."})");
  desk.run(desk.finetune("second") + Words{"--adapter", "first"});
  desk.run(merge("second", "merged"));
  for (const char* out : {"first", "second", "merged"}) {
    CHECK(read_file(desk.path / out / "chat_template.jinja") == usual);
    CHECK(read_file(desk.path / out / "additional_chat_templates/tool_use.jinja") == "T");
    CHECK(read_json(desk.path / out / "tokenizer_config.json").at("chat_template") == usual);
    CHECK(read_file(desk.path / out / "tokenizer.json") == read_file(tiny_qwen2() / "tokenizer.json"));
  }

  fs::create_directory(desk.path / "own");
  write_file(desk.path / "own/chat_template.jinja", "mine");
  desk.fails(desk.finetune("own") + Words{"--adapter", "first"}, "already holds a chat_template.jinja");
  CHECK(read_file(desk.path / "own/chat_template.jinja") == "mine");
  write_file(desk.path / "own/chat_template.jinja", usual);
  desk.run(desk.finetune("own") + Words{"--adapter", "first"});
}

TEST_CASE("the tokenizer that a trainer saved with an adapter is used, and handed on") {
  const TuningDesk desk;
  const FolderCopy theirs(tiny_qwen2() / "adapter");
  json tokenizer = read_json(tiny_qwen2() / "tokenizer.json"), added = tokenizer["added_tokens"].back();
  added.update({{"id", 313}, {"content", "<|stop|>"}});
  tokenizer["added_tokens"].push_back(added);
  write_file(theirs.path / "tokenizer.json", tokenizer.dump());
  write_file(theirs.path / "tokenizer_config.json", R"({"eos_token": "<|stop|>"})");
  write_file(desk.path / "chat.jsonl", R"({"text": "a"})");
  desk.run(desk.finetune("ours") + Words{"--adapter", theirs.path});
  desk.run(merge("ours", "merged"));
  for (const Words& eval :
       {desk.eval() + Words{"--adapter", theirs.path}, desk.eval() + Words{"--adapter", "ours"}, desk.eval("merged")}) {
    CHECK(json_lines(desk.run(eval).out).at(0).at("ids").back() == 313);
  }
  CHECK(read_file(desk.path / "merged/chat_template.jinja") ==
        read_json(tiny_qwen2() / "tokenizer_config.json").at("chat_template").get<std::string>());
}

TEST_CASE("all-linear names every projection") {
  const TuningDesk desk;
  desk.run(desk.finetune("all") + Words{"--lora-targets", "all-linear"});
  CHECK_EQ(desk.config_of("all").at("target_modules"),
           json{"down_proj", "gate_proj", "k_proj", "o_proj", "q_proj", "up_proj", "v_proj"});
  CHECK_FALSE(desk.config_of("all").contains("trainable_token_indices"));  // this model's rows are all distinct
  desk.run(desk.finetune("more") + Words{"--adapter", "all", "--lora-targets", "all-linear"});
  desk.fails(desk.finetune("less") + Words{"--adapter", "all", "--lora-targets", "q_proj"}, "cannot change");
}

DEVICE_TEST_CASE("a head whose rows were never trained learns to end a turn, tied or not") {
  for (const bool tied : {true, false}) {
    const TuningDesk desk(device);
    if (!tied) {
      desk.base.patch("config.json", R"({"tie_word_embeddings": false})");
      desk.base.edit(weights, [](NamedTensors& all) { all["lm_head.weight"] = all.at(table).copy(); });
    }
    desk.forget_markers(tied ? table : "lm_head.weight");
    const Words way{"--lr", "1e-2", "--quant", tied ? "nf4" : "none"};
    check_says(desk.run(desk.finetune("adapter", "base", "20") + way), "312 \"<|im_end|>\"");
    CHECK_EQ(desk.config_of("adapter").at("trainable_token_indices").dump(),
             tied ? "[311,312]" : R"({"embed_tokens":[312],"lm_head":[312]})");
    desk.run(merge("adapter", "merged") + Words{"--quant", way.back()});
    for (const Words& eval : {desk.eval() + Words{"--adapter", "adapter"}, desk.eval("merged")}) {
      CHECK(json_lines(desk.run(eval).out).at(0).at("token_losses").back() < 0.5);  // ln 9 at best, with frozen rows
    }
  }
}

DEVICE_TEST_CASE("trainable tokens can be chosen, join an adapter's own, and resume bit for bit") {
  const TuningDesk desk(device);
  desk.forget_markers(table);
  desk.run(desk.finetune("none") + Words{"--trainable-tokens", "none"});
  CHECK_FALSE(desk.config_of("none").contains("trainable_token_indices"));
  desk.fails(desk.finetune("bad") + Words{"--trainable-tokens", "1,320"}, "token 320 is outside");
  desk.fails(desk.finetune("bad") + Words{"--trainable-tokens", "<|im_end|>"}, "takes ids");
  desk.run(desk.finetune("chosen") + Words{"--trainable-tokens", "312,7", "--lr", "1e-2"});
  const Result continued = desk.run(desk.finetune("joined") + Words{"--adapter", "chosen", "--dtype", "fp32"});
  CHECK(desk.config_of("joined").at("trainable_token_indices").dump() == "[312,7,311]");
  CHECK(std::abs(losses_in(continued.out).at(0) - desk.loss(desk.eval() + Words{"--adapter", "chosen"})) < 1e-4);

  const Words way{"--dtype", "bf16", "--deterministic"};
  desk.run(desk.finetune("whole", "base", "6") + way + Words{"--no-graph"});
  std::array<int, 2> ends{};  // with nobody to read its output, a run saves and stops at once
  REQUIRE(pipe2(ends.data(), O_CLOEXEC) == 0);
  close(ends[0]);
  check_says(Process(desk.path, desk.finetune("parts", "base", "6") + way, ends[1]).finish(), "--resume");
  close(ends[1]);
  desk.run({"finetune", "--resume", "--out", "parts"});
  CHECK(read_file(desk.path / "parts/adapter_model.safetensors") ==
        read_file(desk.path / "whole/adapter_model.safetensors"));
}
