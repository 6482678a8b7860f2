// finetune, as a user runs it.
#include "lm/tiny_qwen2.h"
#include "tools/desk.h"

using namespace pb;
using namespace pb::testing;
using nlohmann::json;

namespace {

/// A folder with the chats of expected.json.
struct ChatDesk : Desk {
  explicit ChatDesk(Device device = Device::cpu) : on{"--device", to_string(device), "--deterministic", "--json"} {
    for (const json& chat : expected["chats"]) chats += json{{"messages", chat["messages"]}}.dump() + '\n';
    write_file(path / "chats.jsonl", chats);
    for (json chat : expected["chats"]) {
      chat["messages"][0]["content"] = chat["messages"][0]["content"].get<std::string>() + '!';
      held += json{{"messages", chat["messages"]}}.dump() + '\n';
    }
    write_file(path / "held.jsonl", held);
  }

  Result run(const Words& arguments) const { return Desk::run(arguments + on); }
  double eval(const Words& model, const char* data = "chats.jsonl") const {
    return json_lines(run(Words{"eval", "--data", data, "--dtype", "fp32"} + model).out).back().at("loss");
  }

  const json expected = read_json(tiny_qwen2() / "expected.json");
  std::string chats, held;
  Words on;
};

Words finetune(const std::string& model = tiny_qwen2()) {
  return {"finetune", "--model", model, "--data", "chats.jsonl"};
}

double first_loss(const Result& result) { return json_lines(result.out).at(0).at("loss"); }

}  // namespace

DEVICE_TEST_CASE("finetune's step has PEFT's loss and gradient norm, however it is batched") {
  const ChatDesk desk(device);
  const json& step = desk.expected["chat_step"];
  const Words start =
      finetune() + Words{"--adapter", tiny_qwen2() / "adapter", "--quant", "nf4", "--steps", "1", "--dtype", "fp32"};
  for (const Words& way : {Words{"--batch", "2"}, Words{"--no-packing"}, Words{"--batch", "1", "--accumulate", "2"},
                           Words{"--batch", "5", "--accumulate", "3", "--recompute"}}) {
    CAPTURE(comma_separated(way));
    const Result result = desk.run(start + way);
    const json got = json_lines(result.out).at(0);
    CHECK(got.at("tokens") == step["trained_tokens"]);
    for (const char* key : {"loss", "grad_norm"})
      CHECK(std::abs(got.at(key).get<double>() - step[key].get<double>()) < 1e-4);
    CHECK(result.errors.find("pullback probe") != std::string::npos);  // the weights are random
  }
}

DEVICE_TEST_CASE("finetune lowers the loss that eval reports, and continues where it ended") {
  const ChatDesk desk(device);
  const Words base{"--model", tiny_qwen2()};
  for (const std::string quant : {"nf4", "none"}) {
    const Words asked = quant == "none" ? Words{"--quant", "none"} : Words{};
    const double before = desk.eval(base + Words{"--quant", quant});
    const Result tuned =
        desk.run(finetune() + asked + Words{"--out", quant, "--steps", "8", "--lr", "3e-3", "--dtype", "fp32"});
    CHECK(std::abs(first_loss(tuned) - before) < 1e-4);
    const double after = desk.eval(base + Words{"--adapter", quant});
    CHECK(after < before - 1);
    CHECK(std::abs(first_loss(desk.run(finetune() + Words{"--adapter", quant, "--steps", "1", "--dtype", "fp32"})) -
                   after) < 1e-4);
  }
}

DEVICE_TEST_CASE("finetune keeps an adapter's fp32 values in bf16") {
  const ChatDesk desk(device);
  desk.run(finetune() + Words{"--adapter", tiny_qwen2() / "adapter", "--out", "a", "--steps", "1", "--lr", "1e-4",
                              "--dtype", "bf16"});
  desk.run(finetune() + Words{"--adapter", "a", "--out", "b", "--steps", "1", "--lr", "0", "--dtype", "bf16"});
  const NamedTensors kept = read_tensors(desk.path / "b/adapter_model.safetensors");
  for (const auto& [name, matrix] : read_tensors(desk.path / "a/adapter_model.safetensors")) {
    CHECK(identical(matrix, kept.at(name)));
    CHECK_FALSE(identical(matrix, matrix.copy({DType::bf16}).copy({})));
  }
}

DEVICE_TEST_CASE("finetune resumes bit for bit") {
  const ChatDesk desk(device);
  write_file(desk.path / "chats.jsonl", desk.chats + R"({"text": "The tape."})" + '\n' + R"({"text": "A loss."})");
  const Words start =
      finetune() + Words{"--steps", "40",   "--batch",        "2",   "--val",          "0.25",
                         "--dtype", "bf16", "--lora-dropout", "0.1", "--lora-targets", "q_proj,down_proj"};
  const std::vector<json> whole = json_lines(desk.run(start + Words{"--out", "whole"}).out);

  // With nobody to read its output, a run saves and stops at once.
  std::array<int, 2> ends{};
  REQUIRE(pipe2(ends.data(), O_CLOEXEC) == 0);
  close(ends[0]);
  const Result stopped = Process(desk.path, start + desk.on + Words{"--out", "parts"}, ends[1]).finish();
  close(ends[1]);
  REQUIRE_MESSAGE(stopped.errors.find("pullback finetune --resume --out parts") != std::string::npos, stopped.errors);
  for (const std::string& name : Safetensors(desk.path / "parts/pullback-run.checkpoint").names()) {
    CHECK((name.starts_with("trainer.") || name.find(".lora_") != std::string::npos));
  }

  const Words resume{"--resume", "--out", "parts"};
  desk.fails(Words{"train"} + resume, "one of pullback finetune");
  desk.fails(Words{"finetune", "--lora-rank", "3"} + resume, "--lora-rank was 16");
  desk.fails(Words{"finetune", "--val", "0.5"} + resume, "--val was 0.25, and is now 0.5");
  desk.fails(Words{"finetune", "--model", tiny_qwen2() / "bnb-4bit"} + resume, "the weights differ");
  desk.fails(Words{"finetune", "--adapter", "whole"} + resume, "the weights differ");
  const FolderCopy moved, retuned, stretched;
  retuned.edit("model.safetensors", [](NamedTensors& tensors) {
    std::swap(tensors.at("model.layers.0.mlp.up_proj.weight"), tensors.at("model.layers.0.mlp.gate_proj.weight"));
  });
  stretched.patch("config.json", R"({"rope_theta": 100})");
  desk.fails(Words{"finetune", "--model", retuned.path} + resume, "the weights differ");
  desk.fails(Words{"finetune", "--model", stretched.path} + resume, "config.json");
  write_file(desk.path / "other.jsonl", desk.chats);
  desk.fails(Words{"finetune", "--data", "other.jsonl"} + resume, "the examples differ");
  const std::vector<json> rest = json_lines(
      desk.run(Words{"finetune", "--recompute", "--model", moved.path, "--lora-targets", "down_proj, q_proj"} + resume)
          .out);
  CHECK(rest.size() < whole.size());
  CHECK(rest.back().at("val_loss") == whole.back().at("val_loss"));
  CHECK(read_file(desk.path / "parts/adapter_model.safetensors") ==
        read_file(desk.path / "whole/adapter_model.safetensors"));
}

DEVICE_TEST_CASE("finetune validates after each epoch, which changes no step, and a resumed run keeps the results") {
  const ChatDesk desk(device);
  const Words start =
      finetune() + Words{"--batch", "1", "--val", "held.jsonl", "--lora-dropout", "0.5", "--lr", "3e-3"};
  const auto scores = [](const std::string& lines) {
    std::map<int, double> found;
    for (const json& line : json_lines(lines)) {
      if (line.contains("after_step")) found[line.at("after_step")] = line.at("val_loss");
    }
    return found;
  };
  const std::map<int, double> printed = scores(desk.run(start + Words{"--out", "often"}).out);
  REQUIRE(printed.size() == 2);
  CHECK(printed.at(4) < printed.at(2));
  CHECK(scores(desk.run(start + Words{"--out", "once", "--val-every", "0"}).out).empty());
  CHECK(read_file(desk.path / "often/adapter_model.safetensors") ==
        read_file(desk.path / "once/adapter_model.safetensors"));

  const std::string log = read_file(desk.path / "often/log.jsonl");
  CHECK(scores(log).size() == 3);
  write_file(desk.path / "often/log.jsonl", log + "{\"after_step\":");
  desk.run({"finetune", "--resume", "--out", "often"});
  CHECK(read_file(desk.path / "often/log.jsonl") == log);
}

TEST_CASE("finetune does not start again over a result whose checkpoint was deleted") {
  const ChatDesk desk;
  for (const auto& [out, way] : {std::pair{"adapter", Words{}}, {"whole", Words{"--full"}}}) {
    desk.run(finetune() + way + Words{"--out", out, "--steps", "2"});
    std::filesystem::remove(desk.path / out / "pullback-run.checkpoint");
    desk.fails({"finetune", "--resume", "--out", out}, "cannot be resumed without its pullback-run.checkpoint");
    CHECK(losses_in(read_file(desk.path / out / "log.jsonl")).size() == 2);
  }
}

TEST_CASE("a run warns of data that teaches no stop") {
  const ChatDesk desk;
  const auto warns = [&](const Words& arguments, const char* words) {
    return desk.run(arguments + Words{"--steps", "1"}).errors.find(words) != std::string::npos;
  };
  write_file(desk.path / "endless.jinja", "{% for m in messages %}{{ m.content }}\n{% endfor %}");
  CHECK(warns(finetune() + Words{"--chat-template", "endless.jinja"}, "learn to stop"));
  CHECK_FALSE(warns(finetune(), "learn to stop"));
  desk.run({"train", "--data", "text.txt", "--steps", "1", "--seq-len", "8", "--max-tokens", "0", "--out", "bytes"});
  CHECK_FALSE(warns(finetune("bytes"), "learn to stop"));
}

DEVICE_TEST_CASE("finetune --full writes a model of its base's kind") {
  const ChatDesk desk(device);
  desk.run({"train", "--out", "bytes", "--steps", "1", "--layers", "attention", "--batch", "1", "--seq-len", "32",
            "--val", "0", "--max-tokens", "0"});
  for (const std::string& base : {tiny_qwen2().string(), std::string("bytes")}) {
    const std::string out = base == "bytes" ? "a" : "b";
    const double before = desk.eval({"--model", base});
    const Result tuned = desk.run(finetune(base) + Words{"--full", "--out", out, "--steps", "5", "--lr", "2e-3",
                                                         "--dtype", "fp32", "--val", "held.jsonl"});
    const double after = desk.eval({"--model", out});
    CHECK(std::abs(first_loss(tuned) - before) < 1e-4);
    const double validated = json_lines(tuned.out).back().at("val_loss");
    CHECK(std::abs(validated - desk.eval({"--model", out}, "held.jsonl")) < 1e-4);
    CHECK(after < before - 0.5);
    const json said = json::parse(desk.run({"generate", "--model", out, "--prompt", "Hi", "--max-tokens", "2"}).out);
    CHECK(said.at("prompt").get<std::string>().ends_with("<|im_start|>assistant\n"));
  }
}

DEVICE_TEST_CASE("a hybrid that train wrote is tuned on packed chats, whole or with an adapter") {
  const ChatDesk desk(device);
  desk.run({"train", "--out", "hybrid", "--steps", "1", "--layers", "kda,mla", "--batch", "1", "--seq-len", "32",
            "--val", "0", "--max-tokens", "0"});
  const double before = desk.eval({"--model", "hybrid"});
  const Words tune = finetune("hybrid") + Words{"--batch", "2", "--lr", "2e-3", "--dtype", "fp32"};
  const json packed = json_lines(desk.run(tune + Words{"--full", "--out", "whole", "--steps", "5"}).out).at(0);
  const json apart = json_lines(desk.run(tune + Words{"--full", "--no-packing", "--steps", "1"}).out).at(0);
  CHECK(std::abs(packed.at("loss").get<double>() - before) < 1e-4);
  CHECK(packed.at("grad_norm").get<double>() == doctest::Approx(apart.at("grad_norm").get<double>()).epsilon(1e-4));
  CHECK(desk.eval({"--model", "whole"}) < before - 0.5);

  desk.run(tune + Words{"--out", "adapter", "--steps", "5"});
  CHECK(desk.eval({"--model", "hybrid", "--adapter", "adapter"}) < before - 0.1);
  CHECK_EQ(read_json(desk.path / "adapter/adapter_config.json").at("target_modules"),
           json{"down_proj", "gate_proj", "k_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj", "q_proj", "up_proj",
                "v_proj"});
}

DEVICE_TEST_CASE("a model with nsa or ttt layers is tuned on packed chats, at the loss that they have apart") {
  for (const auto& [layers, adapted] : {std::pair{"nsa,attention", "k_slc"}, {"ttt,attention", "qkv"}}) {
    const ChatDesk desk(device);
    desk.run({"train", "--out", "base", "--steps", "1", "--layers", layers, "--batch", "1", "--seq-len", "32", "--val",
              "0", "--max-tokens", "0"});
    const double before = desk.eval({"--model", "base"});
    const Words tune = finetune("base") + Words{"--batch", "2", "--lr", "2e-3", "--dtype", "fp32", "--steps", "5"};
    const Result whole = desk.run(tune + Words{"--full", "--packing"});
    CHECK(whole.errors.find("packed examples") != std::string::npos);
    CHECK(std::abs(first_loss(whole) - before) < 1e-4);

    const bool pads = device == Device::cuda && std::string_view(layers).starts_with("ttt");  // in fp32
    const Result tuned = desk.run(tune + Words{"--out", "adapter"});
    CHECK(tuned.errors.find(pads ? "padded examples" : "packed examples") != std::string::npos);
    CHECK(desk.eval({"--model", "base", "--adapter", "adapter"}) < before - 0.1);
    CHECK(read_file(desk.path / "adapter/adapter_config.json").find(adapted) != std::string::npos);
  }
}

TEST_CASE("finetune shows masks and counts, and refuses bad input with nothing written") {
  const ChatDesk desk;
  CHECK(desk.run(finetune() + Words{"--show-masks"}).out.find("[[The gradient of the loss.<|im_end|>]]") !=
        std::string::npos);
  const Result cut = desk.run(finetune() + Words{"--show-masks", "--seq-len", "63"});
  check_says(cut, "1 record with an answer left out, since it does not fit --seq-len 63: chats.jsonl: line 2");

  const Words start = finetune() + Words{"--out", "out"};
  write_file(desk.path / "bad.jsonl", desk.chats + "{\n");
  desk.fails({"finetune", "--model", "absent", "--data", "bad.jsonl", "--out", "out"}, "line 3");
  desk.fails({"finetune", "--data", "chats.jsonl", "--out", "out"}, "--model is required");
  desk.fails(start + Words{"--lora-targets", "q_proj,head"}, "no projection \"head\"");
  desk.fails(start + Words{"--adapter", tiny_qwen2() / "adapter", "--lora-rank", "8"}, "it has 4");
  desk.fails(start + Words{"--full", "--quant", "nf4"}, "--full cannot train quantised");
  desk.fails(start + Words{"--val", "0.9"}, "leaves none");
  CHECK_FALSE(std::filesystem::exists(desk.path / "out"));
  const FolderCopy model;
  desk.fails(finetune(model.path) + Words{"--full", "--out", model.path}, "choose another --out");
  write_file(desk.path / "tokenizer.json", "mine");
  desk.fails(finetune() + Words{"--full", "--out", "."}, "already holds a tokenizer.json");
  CHECK(read_file(desk.path / "tokenizer.json") == "mine");
  std::filesystem::rename(desk.path / "tokenizer.json", desk.path / "generation_config.json");
  std::filesystem::remove(model.path / "generation_config.json");
  desk.fails(finetune(model.path) + Words{"--full", "--out", "."}, "already holds a generation_config.json");
  for (const std::string name : {"--adapter", "--val", "--chat-template"}) {
    desk.fails(start + Words{name, ""}, name + " must be a path");
  }
}

TEST_CASE("a saved run shows its masks, and refuses another scale or template") {
  const ChatDesk desk;
  const FolderCopy model, adapter(tiny_qwen2() / "adapter");
  desk.run(finetune(model.path) + Words{"--adapter", adapter.path, "--steps", "1", "--out", "run"});
  const Words resume{"finetune", "--resume", "--out", "run"};
  CHECK(desk.run(resume + Words{"--show-masks"}).out == desk.run(finetune() + Words{"--show-masks"}).out);
  write_file(model.path / "chat_template.jinja", "{% for m in messages %}{{ m.content }}{% endfor %}");
  desk.fails(resume, "the chat template: the examples differ");
  adapter.patch("adapter_config.json", R"({"use_rslora": true})");
  desk.fails(resume, "--adapter");
}

TEST_CASE("a model's template for tools outlives an adapter, a merge and --full") {
  const ChatDesk desk;
  write_file(desk.path / "tools.json", R"({"messages": [{"role": "user", "content": "a"}], "tools": [{"name": "f"}]})");
  const FolderCopy listed, filed;
  const std::string usual = read_json(listed.path / "tokenizer_config.json").at("chat_template");
  const json both{{{"name", "default"}, {"template", usual}}, {{"name", "tool_use"}, {"template", "T"}}};
  listed.patch("tokenizer_config.json", json{{"chat_template", both}}.dump().c_str());
  write_file(filed.path / "chat_template.jinja", usual);
  std::filesystem::create_directory(filed.path / "additional_chat_templates");
  write_file(filed.path / "additional_chat_templates/tool_use.jinja", "T");
  for (const std::string base : {listed.path, filed.path}) {
    const TempDir work;
    const std::string adapter = work.path / "a", merged = work.path / "m", whole = work.path / "w";
    desk.run(finetune(base) + Words{"--steps", "1", "--out", adapter});
    desk.run(finetune(base) + Words{"--steps", "1", "--full", "--out", whole});
    desk.succeed({program(), "merge", "--model", base, "--adapter", adapter, "--out", merged});
    for (const Words& model : {Words{base, "--adapter", adapter}, Words{merged}, Words{whole}}) {
      const Words asking{"generate", "--max-tokens", "1", "--messages", "tools.json", "--model"};
      CHECK(json::parse(desk.run(asking + model).out).at("prompt") == "T");
    }
  }
}

TEST_CASE("a whole model's small files are checked before it trains, and written as UTF-8") {
  const ChatDesk desk;
  const FolderCopy model;
  const json config = read_json(model.path / "tokenizer_config.json");
  std::string utf16 = "\xFF\xFE";
  for (const char c : config.dump(-1, ' ', true)) utf16 += {c, '\0'};
  write_file(model.path / "tokenizer_config.json", utf16);
  const Words whole = finetune(model.path) + Words{"--full", "--steps", "1", "--out"};
  desk.run(whole + Words{"whole"});
  CHECK(read_json(desk.path / "whole/tokenizer_config.json") == config);
  desk.succeed({program(), "merge", "--model", model.path, "--adapter", tiny_qwen2() / "adapter", "--out", "merged"});
  CHECK(read_json(desk.path / "merged/tokenizer_config.json") == config);

  std::filesystem::create_symlink("absent", model.path / "vocab.json");
  desk.fails(whole + Words{"broken"}, "vocab.json: cannot read");
  CHECK_FALSE(std::filesystem::exists(desk.path / "broken"));
}

TEST_CASE("a small file gets enough steps from the defaults") {
  const ChatDesk desk;
  std::string lines;
  for (int i = 0; i < 48; ++i) lines += json{{"text", text("line ", i)}}.dump() + '\n';
  write_file(desk.path / "chats.jsonl", lines);
  const auto steps = [&](const Words& more) {
    return std::ranges::count_if(json_lines(desk.run(finetune() + more).out),
                                 [](const json& line) { return line.contains("grad_norm"); });
  };
  CHECK_EQ(steps({"--out", "own"}), 72);
  CHECK_EQ(steps({"--out", "given", "--epochs", "1"}), 6);
}

TEST_CASE("a whole model stops where the template that it was tuned with ends a turn") {
  const ChatDesk desk;
  std::filesystem::copy(tiny_qwen2(), desk.path / "base");
  const int end = read_json(tiny_qwen2() / "generation_config.json").at("eos_token_id"), other = end - 1;
  std::filesystem::remove(desk.path / "base" / "generation_config.json");
  write_file(desk.path / "base" / "generation_config.json", json{{"eos_token_id", other}, {"top_k", 7}}.dump());
  desk.run(finetune("base") + Words{"--out", "adapter", "--steps", "1"});
  desk.Desk::run({"merge", "--model", "base", "--adapter", "adapter", "--out", "merged"});
  CHECK_EQ(read_json(desk.path / "merged" / "generation_config.json"),
           json{{"eos_token_id", {other, end}}, {"top_k", 7}});
}
