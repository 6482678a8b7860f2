// train --fp8 and finetune --fp8, as a user runs them.
#include <pullback/ops/fp8_support.h>

#include <cmath>

#include "lm/tiny_qwen2.h"
#include "tools/desk.h"

using namespace pb;
using namespace pb::testing;
using nlohmann::json;

namespace {

Words short_training() {
  return {"train", "--data", "text.txt", "--seq-len", "32", "--batch", "4", "--max-tokens", "4", "--json"};
}

}  // namespace

TEST_CASE("--fp8 is refused on the CPU before any data is read") {
  const Desk desk;
  const Words rest{"--fp8", "--device", "cpu", "--data", "missing.txt", "--out", "run"};
  desk.fails(Words{"train"} + rest, "--fp8: fp8 needs a GPU of sm_89 or later");
  desk.fails(Words{"finetune", "--model", tiny_qwen2()} + rest, "--fp8: fp8 needs a GPU of sm_89 or later");
  CHECK(!std::filesystem::exists(desk.path / "run"));
}

TEST_CASE("a resumed run keeps --fp8 unless it is undone, and a run that never recorded it has none") {
  const Desk desk;
  desk.run(short_training() + Words{"--device", "cpu", "--steps", "1", "--out", "run"});
  const std::filesystem::path file = desk.path / "run/pullback-run.json";
  const Words resume{"train", "--resume", "--out", "run", "--max-tokens", "0"};
  json settings = json::parse(read_file(file));
  CHECK(settings.erase("fp8") == 1);
  write_file(file, settings.dump());
  desk.run(resume);

  settings["fp8"] = true;
  write_file(file, settings.dump());
  desk.fails(resume, "add --no-fp8");
  desk.run(resume + Words{"--no-fp8"});
  CHECK(json::parse(read_file(file)).at("fp8") == false);
}

GPU_TEST_CASE("--fp8 changes the losses only a little, and not what validation computes") {
  const Desk desk;
  desk.fails(short_training() + Words{"--fp8", "--dtype", "fp32"}, "--fp8: on the GPU, fp8 needs a model in bf16");
  if (!detail::why_no_fp8(backend(Device::cuda).info()).empty()) {
    return desk.fails(short_training() + Words{"--fp8"}, "--fp8: fp8 needs a GPU of sm_89 or later");
  }
  std::string records;
  for (int i = 0; i < 40; ++i) records += json{{"text", text("The square of ", i, " is ", i * i, '.')}}.dump() + '\n';
  write_file(desk.path / "squares.jsonl", records);
  const Words tuning{"finetune", "--model",       tiny_qwen2(), "--quant", "nf4",
                     "--data",   "squares.jsonl", "--val",      "0.2",     "--json"};
  for (const Words& command : {short_training(), tuning}) {
    const Words run = command + Words{"--steps", "12", "--deterministic"};
    const Result rounded = desk.run(run + Words{"--fp8"});
    check_says(rounded, "fp8: 14 of 14 projections");
    const std::vector<double> got = losses_in(rounded.out), plain = losses_in(desk.run(run).out);
    CHECK(got != plain);
    CHECK_LT(std::abs(got.back() / plain.back() - 1), 0.03);
  }
  const Words still = short_training() + Words{"--steps", "1", "--lr", "0", "--deterministic"};
  CHECK_EQ(json_lines(desk.run(still + Words{"--fp8"}).out).back().at("val_loss"),
           json_lines(desk.run(still).out).back().at("val_loss"));
}
