// probe, as a user runs it.
#include <pullback/ops/fp8_support.h>

#include <set>

#include "lm/tiny_qwen2.h"
#include "tools/desk.h"

using namespace pb;
using namespace pb::testing;

DEVICE_TEST_CASE("the probe command checks both passes, of a frozen base too") {
  const Desk desk;
  write_file(desk.path / "chats.jsonl",
             R"({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]})");
  write_file(desk.path / "odd.jsonl", R"({"a": "x", "b": "One, two, three, four, five."})");
  const Words model{"--model", tiny_qwen2()};
  const std::vector<std::pair<Words, int>> runs{
      {{"--preset", "tiny", "--layers", "1"}, 33},
      {model + Words{"--quant", "nf4", "--ids", "5,17,2"}, 3},
      {model + Words{"--adapter", tiny_qwen2() / "adapter", "--data", "chats.jsonl", "--tokens", "9"}, 9},
      {model + Words{"--data", "odd.jsonl", "--columns", "text=b", "--tokens", "4"}, 4}};
  for (const auto& [arguments, tokens] : runs) {
    const auto lines = json_lines(desk.run(Words{"probe", "--json", "--device", text(device)} + arguments).out);
    CHECK(lines.back().at("tokens") == tokens);
    CHECK(lines.front().at("pass") == "forward");
    CHECK(lines[lines.size() - 2].at("pass") == "vjp");
  }
}

DEVICE_TEST_CASE("the probe command gives a preset the mixers that it is asked for") {
  const Desk desk;
  for (const auto& [layers, tokens, op] :
       {std::tuple{"mla,kda", "5", "mla_q_rope_"}, {"nsa", "30", "nsa_select"}, {"ttt", "40", " ttt "}}) {
    const Words probe{"probe", "--preset", "tiny", "--layers", layers, "--tokens", tokens, "--device", text(device)};
    CHECK_MESSAGE(desk.run(probe).out.find(op) != std::string::npos, layers);
  }
}

DEVICE_TEST_CASE("the probe command can turn fusions off, and compare with the unquantised weights") {
  const Desk desk;
  const Words command{"probe", "--device", text(device), "--unquantized", "--model"};
  const Words quantised = command + Words{tiny_qwen2(), "--quant", "nf4", "--layers", "1", "--no-fusions"};
  const auto decoding = json_lines(desk.run(quantised + Words{"--json"}).out).at(1);
  CHECK(decoding.at("op") == "nf4_dequantize");
  CHECK(decoding.at("unquantized") > 0.05);
  CHECK(decoding.at("unquantized") < 0.15);
  CHECK(desk.run(quantised).out.find("accumulated unquantized status") != std::string::npos);

  for (const auto& folder : {tiny_qwen2(), tiny_qwen2() / "bnb-4bit"}) {
    desk.fails(command + Words{folder}, "--unquantized needs");
  }
}

TEST_CASE("the probe command exits with 1 on a finding, and with 2 on bad usage") {
  const FolderCopy broken;
  broken.edit("model.safetensors", [](NamedTensors& all) { fill(all.at("model.layers.1.mlp.up_proj.weight"), NAN); });
  const auto run = [&](const Words& more) {
    return Process(broken.path, Words{"probe", "--model", ".", "--device", "cpu"} + more).finish();
  };
  const Result found = run({"--prompt", "Hello"});
  CHECK(found.status == 1);
  CHECK(found.out.find("FAIL linear (forward) in model.layers.1.mlp.up_proj") != std::string::npos);
  CHECK(found.out.find("in.weight already held NaN") != std::string::npos);
  CHECK(!std::filesystem::is_empty(broken.path / "runs/failures"));

  for (const Words& bad : {Words{"--layers", "2"}, Words{"--ids", "320"}, Words{"--preset", "tiny"}}) {
    check_fails(run(bad), 2, bad[0]);
  }
}

// tools/dump_activations.py wrote the file, for the prompt "Hello, world".
DEVICE_TEST_CASE("probe --against agrees with transformers, and names the first module that is wired otherwise") {
  const FolderCopy model;
  const auto run = [&] {
    return Process(model.path, {"probe", "--model", ".", "--json", "--device", text(device), "--against",
                                tiny_qwen2() / "dump/activations.safetensors"})
        .finish();
  };
  const Result sound = run();
  REQUIRE_MESSAGE(sound.status == 0, sound.errors, sound.out);
  CHECK(json_lines(sound.out).back().at("results") == 27);

  model.patch("config.json", R"({"rope_theta": 100})");
  const Result other = run();
  CHECK(other.status == 1);
  CHECK(json_lines(other.out).back().at("first_module") == "model.layers.0.self_attn.o_proj");
}

DEVICE_TEST_CASE("the probe command holds fp8 products to the usual tolerance") {
  if (!detail::why_no_fp8(TensorOptions{DType::bf16, device}).empty()) return;
  const Desk desk;
  const Words probe{"probe", "--fp8",    "--json", "--device", text(device), "--dtype",
                    "bf16",  "--layers", "1",      "--tokens", "5"};
  const Words adapted{"--model", tiny_qwen2(), "--quant", "nf4", "--adapter", tiny_qwen2() / "adapter"};
  const char* const fused = device == Device::cuda ? "stacked_linear" : "fake_quantize";  // the CPU runs the parts
  for (const auto& [more, op] :
       {std::pair{adapted, fused}, {Words{"--model", tiny_qwen2(), "--no-fusions"}, "fake_quantize"}}) {
    std::set<std::string> passes;
    for (const auto& line : json_lines(desk.run(probe + more).out)) {
      if (line.value("op", "") == op) passes.insert(line.value("pass", ""));
    }
    CHECK(passes == std::set<std::string>{"forward", "vjp"});
  }
}
