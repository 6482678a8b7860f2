// eval, generate and merge on a Hugging Face folder, as a user runs them.
#include <pullback/lm/adapter.h>
#include <pullback/lm/merge.h>
#include <pullback/lm/prompt.h>

#include "lm/small_model.h"
#include "lm/tiny_qwen2.h"
#include "tools/desk.h"

using namespace pb;
using namespace pb::testing;
using nlohmann::json;

namespace {

struct ChatDesk : Desk {
  std::string output(const Words& arguments) const { return run(arguments).out; }
  json generate(const Words& arguments) const {
    return json::parse(output(Words{"generate", "--max-tokens", "6", "--device", "cpu", "--json"} + arguments));
  }
  std::string prompt_of(const Words& arguments) const { return generate(arguments).at("prompt"); }
};

std::string turn(const char* role, const char* content) {
  return text("<|im_start|>", role, '\n', content, "<|im_end|>\n");
}

constexpr const char* answer = "<|im_start|>assistant\n";

}  // namespace

DEVICE_TEST_CASE("eval gives transformers' masks and loss on chats, and so does the merged model") {
  const ChatDesk desk;
  const json expected = read_json(tiny_qwen2() / "expected.json");
  std::string lines;
  std::vector<json> examples;
  for (const json& chat : expected["chats"]) {
    lines += json{{"messages", chat["messages"]}}.dump() + '\n';
    examples.insert(examples.end(), chat["examples"].begin(), chat["examples"].end());
  }
  write_file(desk.path / "chats.jsonl", lines);
  const Words tuned{"--model", tiny_qwen2(), "--adapter", tiny_qwen2() / "adapter", "--quant", "nf4"};
  const Words eval{"eval", "--data", "chats.jsonl", "--json", "--dtype", "fp32", "--device", to_string(device)};
  const double loss = expected["chat_step"]["loss"];
  for (const char* batch : {"1", "16"}) {
    const std::vector<json> got = json_lines(desk.output(eval + tuned + Words{"--batch", batch}));
    REQUIRE(got.size() == examples.size() + 1);
    for (std::size_t i = 0; i < examples.size(); ++i) {
      for (const char* key : {"ids", "trained"}) CHECK(got[i].at(key).dump() == examples[i].at(key).dump());
    }
    CHECK(got.back().at("tokens") == expected["chat_step"]["trained_tokens"]);
    CHECK(std::abs(got.back().at("loss").get<double>() - loss) < 1e-4);
  }
  desk.run(Words{"merge", "--out", "merged"} + tuned);
  CHECK(std::abs(json_lines(desk.output(eval + Words{"--model", "merged"})).back().at("loss").get<double>() - loss) <
        0.05);

  write_file(desk.path / "chats.jsonl", lines + "{\"messages\": 3}\n");
  desk.fails(eval + tuned, "line 3");
  desk.fails({"merge", "--model", "merged", "--out", "other"}, "--adapter");
  desk.fails(eval + Words{"--model", "merged", "--quant", "int8"}, "none, nf4");
}

TEST_CASE("eval tells records from text by their start, and opens a text with one token") {
  const ChatDesk desk;
  const FolderCopy model;
  model.patch("tokenizer_config.json", R"({"bos_token": "<|endoftext|>"})");
  model.patch("tokenizer.json",
              R"({"post_processor": {"type": "TemplateProcessing", "special_tokens": {"s": {"ids": [310]}},
                                   "single": [{"SpecialToken": {"id": "s"}}, {"Sequence": {"id": "A"}}]}})");
  for (const auto& [name, contents] : {std::pair{"text", "a"},
                                       {"spaced", "\n{ \"text\": \"a\" }"},
                                       {"array", "[\n  {\n    \"text\": \"a\"\n  }\n]"}}) {
    write_file(desk.path / name, contents);
    const std::string out = desk.output({"eval", "--model", model.path, "--data", name, "--device", "cpu", "--json"});
    CHECK(json_lines(out).at(0).at("ids").dump() == "[310,64,312]");
  }
}

TEST_CASE("a published model is sampled over all its rows, and its config.json may be UTF-16") {
  const FolderCopy model;
  std::string wide = "\xFF\xFE";
  for (const char c : read_file(model.path / "config.json")) wide += {c, '\0'};
  write_file(model.path / "config.json", wide);
  const json reply =
      json::parse(ChatDesk().output({"generate", "--model", model.path, "--prompt", "Hi", "--temperature", "100",
                                     "--top-p", "1", "--device", "cpu", "--json"}));
  CHECK(std::ranges::max(reply.at("ids").get<std::vector<int>>()) > 312);
}

TEST_CASE("generate applies the chat template, and prints only the answer") {
  const ChatDesk desk;
  const Words model{"--model", tiny_qwen2()}, ask = model + Words{"--prompt", "Hi"};
  const json reply = desk.generate(ask);
  CHECK(reply.at("prompt") == turn("system", "Be brief.") + turn("user", "Hi") + answer);
  CHECK(desk.output(Words{"generate", "--max-tokens", "6", "--device", "cpu"} + ask) ==
        reply.at("text").get<std::string>() + '\n');
  CHECK(desk.generate(model + Words{"--raw", "--prompt", reply.at("prompt")}).dump() == reply.dump());

  write_file(desk.path / "chat.json", R"([{"role": "user", "content": "1"}, {"role": "assistant", "content": "2"}])");
  CHECK(desk.prompt_of(ask + Words{"--system", "S", "--messages", "chat.json"}) ==
        turn("system", "S") + turn("user", "1") + turn("assistant", "2") + turn("user", "Hi") + answer);
  write_file(desk.path / "chat.json",
             R"({"messages": [{"role": "system", "content": "1"}], "tools": [{"name": "f"}]})");
  write_file(desk.path / "own.jinja", "{{ tools[0].name }}{{ mood }}{{ messages[1].content }}{{ eos_token }}");
  CHECK(desk.prompt_of(ask + Words{"--messages", "chat.json", "--chat-template", "own.jinja", "--template-vars",
                                   R"({"mood": 7})"}) == "f7Hi<|im_end|>");
  write_file(desk.path / "record.json", R"({"system": "S", "chat_template_kwargs": {"mood": 1, "pace": 2},
                                           "messages": [{"role": "user", "content": "3"}]})");
  write_file(desk.path / "own.jinja", "{{ messages[0].content }}{{ mood }}{{ pace }}");
  CHECK(desk.prompt_of(model + Words{"--messages", "record.json", "--chat-template", "own.jinja", "--template-vars",
                                     R"({"mood": 7})"}) == "S72");
  write_file(desk.path / "record.json", R"({"System": [{"type": "text", "text": "S"}], "Messages": []})");
  CHECK(desk.prompt_of(ask + Words{"--messages", "record.json"}) == turn("system", "S") + turn("user", "Hi") + answer);
  write_file(desk.path / "record.json", R"({"system": 5, "messages": []})");
  desk.fails(Words{"generate", "--messages", "record.json"} + ask, "record.json: \"system\": ");

  desk.fails(Words{"generate", "--messages", "chat.json", "--system", "S"} + ask, "chat.json: it has a system");
  desk.fails(Words{"generate", "--raw", "--system", "S"} + ask, "--raw");
  desk.fails(Words{"generate"} + model, "nothing to answer");
  const FolderCopy base;
  base.patch("tokenizer_config.json", R"({"chat_template": null})");
  CHECK(desk.prompt_of({"--model", base.path, "--prompt", "Hi"}) == "Hi");
  desk.fails({"generate", "--model", base.path, "--system", "S", "--prompt", "Hi"}, "--chat-template");
}

TEST_CASE("an adapter's template is used, and outlives a merge") {
  const ChatDesk desk;
  const lm::Model bytes = small_byte_model({});
  lm::save_checkpoint(desk.path / lm::checkpoint_name, bytes);
  CHECK(desk.prompt_of({"--model", ".", "--prompt", "Hi"}) == "Hi");
  CHECK(desk.prompt_of({"--model", ".", "--prompt", "Hi", "--system", "S"}) ==
        turn("system", "S") + turn("user", "Hi") + answer);

  for (const auto& [folder, expected] :
       {std::pair{desk.path, "Q: Hi<|endoftext|>"}, {tiny_qwen2(), "Q: Hi<|im_end|>"}}) {
    const TempDir work;
    const lm::Model model = lm::load_model({folder}, {});
    add_lora(model.decoder, {});
    lm::save_adapter(work.path / "a", model.decoder.parameters(), {},
                     {.chat_template = "Q: {{ messages[0].content + eos_token }}"});
    const Words tuned{"--model", folder, "--adapter", work.path / "a"};
    CHECK(desk.prompt_of(tuned + Words{"--prompt", "Hi"}) == expected);
    desk.run(Words{"merge", "--out", work.path / "m"} + tuned);
    CHECK(desk.prompt_of({"--model", work.path / "m", "--prompt", "Hi"}) == expected);
  }
}

TEST_CASE("the template that a trainer saved beside a PEFT adapter is used, and outlives a merge") {
  const ChatDesk desk;
  const FolderCopy adapter(tiny_qwen2() / "adapter");
  const Words tuned{"--model", tiny_qwen2(), "--adapter", adapter.path};
  write_file(adapter.path / "tokenizer_config.json", R"({"chat_template": "C: {{ messages[0].content }}"})");
  CHECK(desk.prompt_of(tuned + Words{"--prompt", "Hi"}) == "C: Hi");
  write_file(adapter.path / "chat_template.jinja", "J: {{ messages[0].content + eos_token }}");
  CHECK(desk.prompt_of(tuned + Words{"--prompt", "Hi"}) == "J: Hi<|im_end|>");
  std::filesystem::create_directory(adapter.path / "additional_chat_templates");
  write_file(adapter.path / "additional_chat_templates/tool_use.jinja", "T");
  desk.run(Words{"merge", "--out", "merged"} + tuned);
  CHECK(read_file(desk.path / "merged/additional_chat_templates/tool_use.jinja") == "T");
  CHECK(desk.prompt_of({"--model", "merged", "--prompt", "Hi"}) == "J: Hi<|im_end|>");

  const std::string unknown = "{% include 'x' %}";  // which matters only where it is rendered
  write_file(adapter.path / "chat_template.jinja", unknown);
  desk.fails(Words{"generate", "--prompt", "Hi"} + tuned, "include");
  CHECK(desk.prompt_of(tuned + Words{"--prompt", "Hi", "--raw"}) == "Hi");
  desk.run(Words{"merge", "--out", "copied"} + tuned);
  CHECK(read_file(desk.path / "copied/chat_template.jinja") == unknown);

  write_file(adapter.path / "chat_template.jinja", "");
  desk.fails(Words{"generate", "--prompt", "Hi"} + tuned, "the template is empty");
  write_file(desk.path / "mine.jinja", "M");
  CHECK(desk.prompt_of(tuned + Words{"--prompt", "Hi", "--chat-template", "mine.jinja"}) == "M");
  CHECK(desk.prompt_of(tuned + Words{"--prompt", "Hi", "--raw"}) == "Hi");
}

TEST_CASE("a merge that is stopped leaves nothing, and what a killed one left is named") {
  const ChatDesk desk;
  int tensors = 0;
  const auto stop = [&] { return ++tensors == 3; };
  CHECK_ERROR(lm::merge({tiny_qwen2(), tiny_qwen2() / "adapter"}, desk.path / "out", DType::bf16, stop), "stopped");
  REQUIRE(std::filesystem::create_directory(desk.path / "out"));
  write_file(desk.path / "out/.pullback-1-0.tmp", "");
  desk.fails({"merge", "--model", tiny_qwen2(), "--adapter", tiny_qwen2() / "adapter", "--out", "out"},
             "holds .pullback-1-0.tmp");
}

TEST_CASE("a template's end-of-turn marker is found, and plain text is not taken for one") {
  const lm::ByteTokenizer bytes;
  CHECK(end_of_turn(lm::ChatTemplate::for_bytes(), bytes) == lm::ByteTokenizer::turn_end);
  CHECK_FALSE(end_of_turn(lm::ChatTemplate("{% for m in messages %}{{ m.content }}.{% endfor %}"), bytes));
}
