// How finetune settles its template and the length of its examples, and keeps them when it resumes.
#include <pullback/lm/text/tables.h>

#include "lm/tiny_qwen2.h"
#include "tools/desk.h"

using namespace pb;
using namespace pb::testing;
using nlohmann::json;

namespace {

std::string chat(const std::string& answer) {
  return json{{"messages", {{{"role", "user"}, {"content", "Hi."}}, {{"role", "assistant"}, {"content", answer}}}}}
             .dump() +
         '\n';
}

struct InputsDesk : Desk {
  InputsDesk() { write_file(path / "data.jsonl", chat("Yo.")); }

  Words finetune(const Words& more) const {
    return Words{"finetune", "--model", model.path, "--data", "data.jsonl",
                 "--steps",  "1",       "--device", "cpu",    "--json"} +
           more;
  }
  json settings(const std::string& out) const { return read_json(path / out / "pullback-run.json"); }

  FolderCopy model;
};

}  // namespace

TEST_CASE("--seq-len is by default the longest example, up to the model's context") {
  const InputsDesk desk;
  desk.model.patch("config.json", R"({"max_position_embeddings": 3000})");
  write_file(desk.path / "data.jsonl", chat(std::string(2100, '7')));  // a token for each digit
  CHECK(desk.run(desk.finetune({"--show-masks"})).out.find("7<|im_end|>]]") != std::string::npos);

  desk.model.patch("config.json", R"({"max_position_embeddings": 80})");
  write_file(desk.path / "data.jsonl", chat("Yo.") + chat(std::string(80, '7')));
  check_says(desk.run(desk.finetune({"--out", "run"})), "does not fit --seq-len 80: data.jsonl: line 2");
  const Result scored =
      desk.run({"eval", "--model", desk.model.path, "--data", "data.jsonl", "--device", "cpu", "--json"});
  CHECK(desk.settings("run").at("seq-len") == json_lines(scored.out).at(0).at("ids").size() - 1);
  desk.run({"finetune", "--resume", "--out", "run"});
}

TEST_CASE("a base model takes a template by name, and its result stops at that template's marker") {
  const InputsDesk desk;
  desk.model.patch("tokenizer_config.json", R"({"chat_template": null, "eos_token": "<|endoftext|>"})");
  desk.model.patch("generation_config.json", R"({"eos_token_id": 310})");
  desk.fails(desk.finetune({}), "--chat-template");
  const Result tuned = desk.run(desk.finetune({"--chat-template", "chatml", "--out", "run"}));
  CHECK(tuned.errors.find("learn to stop") == std::string::npos);
  CHECK(read_json(desk.path / "run/generation_config.json").at("eos_token_id").dump() == "[310,312]");
  desk.run({"finetune", "--resume", "--out", "run"});

  const auto prompt = [&](const Words& more) {
    const Words ask{"generate",     "--model", desk.model.path, "--prompt", "Hi",
                    "--max-tokens", "0",       "--device",      "cpu",      "--json"};
    return json::parse(desk.run(ask + more).out).at("prompt").get<std::string>();
  };
  const std::string chatml = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n";
  CHECK(prompt({"--adapter", "run"}) == chatml);
  for (const std::string name : {tiny_qwen2(), tiny_qwen2() / "tokenizer_config.json"}) {
    CHECK(prompt({"--chat-template", name}) == "<|im_start|>system\nBe brief.<|im_end|>\n" + chatml);
  }
}

TEST_CASE("a template whose end of turn is no token is refused in training, and warned of elsewhere") {
  const InputsDesk desk;
  write_file(desk.path / "other.jinja", "{% for m in messages %}{{ m.content }}<|eot_id|>{% endfor %}");
  const Words other{"--chat-template", "other.jinja"};
  desk.fails(desk.finetune(other), "<|eot_id|>");
  check_says(desk.run(desk.finetune(other + Words{"--show-masks"})), "<|eot_id|>");
  check_says(
      desk.run(Words{"generate", "--model", desk.model.path, "--prompt", "Hi", "--max-tokens", "0", "--device", "cpu"} +
               other),
      "<|eot_id|>");
}

TEST_CASE("a resumed run's template sees the date on which the run began") {
  const InputsDesk desk;
  write_file(desk.path / "dated.jinja",
             "{{ strftime_now('%Y-%m-%d') }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}");
  desk.run(desk.finetune({"--chat-template", "dated.jinja", "--out", "run"}));
  const Words masks{"finetune", "--resume", "--out", "run", "--show-masks"};
  json settings = desk.settings("run");
  CHECK(desk.run(masks).out.find(settings.at("date").get<std::string>()) != std::string::npos);
  settings["date"] = "1999-12-31";
  settings["seq-len"] = 100;
  write_file(desk.path / "run/pullback-run.json", settings.dump());
  CHECK(desk.run(masks).out.find("1999-12-31") != std::string::npos);
}

TEST_CASE("finetune reads several files by their columns, and --show-masks names each example's" *
          doctest::test_suite("tables") * doctest::skip(!lm::can_read_tables())) {
  const InputsDesk desk;
  write_file(desk.path / "a.csv", "body,reply,id\nHi.,Yo.,1\nUp?,Down.,2\n");
  write_file(desk.path / "b.jsonl", R"({"body": "Bye.", "reply": "Ta."})");
  const Result result = desk.run({"finetune", "--model", desk.model.path, "--data", "a.csv", "b.jsonl", "--columns",
                                  "user=body,assistant=reply", "--show-masks", "--json"});
  Words files;
  for (const json& line : json_lines(result.out)) files.push_back(line.at("file"));
  CHECK(files == Words{"a.csv", "a.csv", "b.jsonl"});
  CHECK(result.out.find("[[Ta.<|im_end|>]]") != std::string::npos);
  check_says(result, "\"id\"");
}
