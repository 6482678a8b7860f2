// Commands that must not pass in silence, as a user gives them.
#include <pullback/lm/checkpoint.h>
#include <pullback/lm/run/run_folder.h>
#include <pullback/nn/launcher.h>

#include <future>

#include "lm/tiny_qwen2.h"
#include "tools/desk.h"

using namespace pb;
using namespace pb::testing;
using nlohmann::json;
namespace fs = std::filesystem;

namespace {

const Words on_cpu{"--device", "cpu", "--json"};
const Words train{"train", "--seq-len", "8", "--batch", "1", "--layers", "attention", "--max-tokens", "0"};

Words finetune() { return {"finetune", "--model", tiny_qwen2()}; }

/// Completions of the licence's text, 20 bytes after 10.
std::string records(std::size_t first, std::size_t end) {
  const std::string prose = read_file("LICENSE").substr(500);
  std::string lines;
  for (std::size_t i = first; i < end; ++i) {
    lines += json{{"prompt", prose.substr(30 * i, 10)}, {"completion", prose.substr(30 * i + 10, 20)}}.dump() + '\n';
  }
  return lines;
}

struct RecordDesk : Desk {
  RecordDesk() {
    write_file(path / "data.jsonl", records(0, 6));
    write_file(path / "held.jsonl", records(6, 9));
  }
  Result attempt_run(const Words& arguments) const { return attempt(Words{program()} + arguments); }
  json settings() const { return read_json(path / "run/pullback-run.json"); }
};

std::map<Index, double> validations_in(const std::string& lines) {
  std::map<Index, double> found;
  for (const json& line : json_lines(lines)) {
    if (line.contains("after_step") && line.at("val_loss").is_number())
      found[line.at("after_step")] = line.at("val_loss");
  }
  return found;
}

}  // namespace

DEVICE_TEST_CASE("a fine-tune that diverges keeps a good model, and resumes with a lower rate") {
  const Words on{"--device", text(device), "--dtype", "fp32", "--json"};
  for (const Words& way :
       {Words{"--full", "--save-every", "2", "--warmup", "1000"},
        Words{"--quant", "none", "--weight-decay", "100", "--save-every", "1", "--warmup", "20000"}}) {
    CAPTURE(comma_separated(way));
    const RecordDesk desk;
    const Words wild{"--data", "data.jsonl", "--val", "held.jsonl", "--val-every", "1", "--lr", "100"};
    const Result result =
        desk.attempt_run(finetune() + wild + way + on + Words{"--steps", "40", "--batch", "2", "--out", "run"});
    check_fails(result, 1, "training diverged", "--resume --out run --lr 10");
    const Index kept = lm::Checkpoint(desk.path / "run/pullback-run.checkpoint").trainer_tensor("log").size(0);
    check_says(result, text("kept step ", kept, ','));

    const std::map<Index, double> scores = validations_in(result.out);
    const Words model =
        way[0] == "--full" ? Words{"--model", "run"} : Words{"--model", tiny_qwen2(), "--adapter", "run"};
    const auto loss_on = [&](const char* data) -> double {
      return json_lines(desk.run(Words{"eval", "--data", data} + model + on).out).back().at("loss");
    };
    CHECK(loss_on("held.jsonl") == doctest::Approx(scores.at(kept)).epsilon(1e-4));
    CHECK(loss_on("data.jsonl") < losses_in(result.out).at(0));

    const Words resume{"finetune", "--resume", "--out", "run", "--json", "--val-every", "0", "--lr"};
    desk.fails(resume + Words{"101"}, "--lr was 100, and is now 101");
    const json next = json_lines(desk.run(resume + Words{"0.02"}).out).at(0);
    CHECK(next.at("step") == kept + 1);
    CHECK(next.at("lr").get<double>() == doctest::Approx(0.02 / std::stod(way.back()) * static_cast<double>(kept + 1)));
    CHECK(losses_in(read_file(desk.path / "run/log.jsonl")).size() == 40);
  }
}

TEST_CASE("a run that is bad from its first step leaves no model, and starts again with a lower rate") {
  const RecordDesk desk;
  const Words start = train + on_cpu + Words{"--data", "text.txt", "--steps", "2", "--lr", "10", "--out", "run"};
  check_fails(desk.attempt_run(start), 1, "training diverged", "kept step 0");
  CHECK_FALSE(fs::exists(desk.path / "run/checkpoint.safetensors"));
  CHECK(losses_in(desk.run({"train", "--resume", "--out", "run", "--lr", "1e-3", "--max-tokens", "0", "--json"}).out)
            .size() == 2);
}

TEST_CASE("memorising with batches of one is no divergence, however the validation loss rises") {
  const RecordDesk desk;
  write_file(desk.path / "data.jsonl", records(0, 2));
  const Words data{"--data", "data.jsonl", "--val", "held.jsonl", "--val-every", "10", "--save-every", "10"};
  const Result result =
      desk.run(finetune() + data + on_cpu + Words{"--full", "--batch", "1", "--steps", "60", "--lr", "1e-2"});
  const std::map<Index, double> scores = validations_in(result.out);
  REQUIRE(scores.at(50) > scores.at(10) + 1);
  REQUIRE(losses_in(result.out).back() < 0.1);
  CHECK(result.errors.find("recovers") == std::string::npos);
}

TEST_CASE("train refuses to validate on its data, by any name or in part") {
  const RecordDesk desk;
  const std::string prose = read_file("LICENSE"), data = read_file(desk.path / "text.txt");
  fs::create_directory(desk.path / "corpus");
  write_file(desk.path / "corpus/a.txt", prose.substr(5000, 3000));
  write_file(desk.path / "corpus/b.txt", data);
  fs::create_symlink("text.txt", desk.path / "link.txt");
  write_file(desk.path / "tail.txt", data.substr(903));
  write_file(desk.path / "more.txt", prose.substr(0, 4000));
  write_file(desk.path / "some.txt", prose.substr(1100, 1500));
  const Words start = train + on_cpu + Words{"--steps", "1", "--out", "run"};
  for (const auto& [trained, held] : {std::pair{"text.txt", "./text.txt"},
                                      {"text.txt", "link.txt"},
                                      {"corpus", "text.txt"},
                                      {"text.txt", "tail.txt"},
                                      {"text.txt", "more.txt"}}) {
    desk.fails(start + Words{"--data", trained, "--val", held}, "is also in the training data");
  }
  CHECK_FALSE(fs::exists(desk.path / "run"));
  check_says(desk.run(start + Words{"--data", "text.txt", "--val", "some.txt"}), "warning: --val: 12% of");
}

TEST_CASE("finetune refuses to validate on its records, in any order") {
  const RecordDesk desk;
  write_file(desk.path / "copy.jsonl", records(3, 6) + records(0, 3));
  write_file(desk.path / "all.jsonl", records(0, 20));
  write_file(desk.path / "some.jsonl", records(5, 9));
  const Words start = finetune() + on_cpu + Words{"--steps", "1", "--data", "data.jsonl", "--val"};
  for (const char* held : {"data.jsonl", "copy.jsonl", "all.jsonl"}) {
    desk.fails(start + Words{held}, "is also in the training data");
  }
  check_says(desk.run(start + Words{"some.jsonl"}), "warning: --val: 25% of");
}

TEST_CASE("a step's line counts all the tokens read beside those trained, and the bar shows their rate") {
  const RecordDesk desk;
  Index read = 0, trained = 0;
  for (const json& line :
       json_lines(desk.run(Words{"eval", "--model", tiny_qwen2(), "--data", "data.jsonl"} + on_cpu).out)) {
    if (line.contains("ids")) read += std::ssize(line.at("ids")) - 1, trained += std::ssize(line.at("token_losses"));
  }
  REQUIRE(read > trained);
  const Words start =
      finetune() + on_cpu + Words{"--data", "data.jsonl", "--steps", "1", "--no-packing", "--out", "run"};
  const Result result = desk.run(start);
  const json step = json_lines(result.out).at(0);
  CHECK(step.at("tokens") == trained);
  CHECK(step.at("all_tokens") == read);
  const auto shown = std::stod(result.errors.substr(result.errors.rfind(' ', result.errors.find(" tokens/s") - 1)));
  CHECK(std::abs(shown - step.at("all_tokens_per_s").get<double>()) <= 1);
  desk.run({"finetune", "--resume", "--out", "run"});
  CHECK(json_lines(read_file(desk.path / "run/log.jsonl")).at(0) == step);
}

TEST_CASE("switches can be undone on resuming, and a finished run records no absolute path") {
  const RecordDesk desk;
  const Words switches{"--recompute", "--no-graph", "--deterministic", "--no-packing", "--save-every", "7"};
  desk.run(finetune() + on_cpu + switches + Words{"--data", "data.jsonl", "--steps", "1", "--out", "run"});
  const Words resume{"finetune", "--resume", "--out", "run"};
  const auto state = [&] {
    const json s = desk.settings();
    return json{s.at("recompute"), s.at("graph"), s.at("deterministic"), s.at("pack"), s.contains("save-every")}.dump();
  };
  desk.run(resume);
  CHECK(state() == "[true,false,true,false,true]");
  desk.run(resume + Words{"--no-recompute", "--graph", "--no-deterministic", "--packing", "--save-every", "auto"});
  CHECK(state() == "[false,true,false,true,false]");
  desk.fails(resume + Words{"--graph", "--no-graph"}, "its opposite");
  desk.fails(resume + Words{"--lr", "1e-9"}, "--lr: the run has taken all its 1 steps");
  CHECK(desk.settings().at("lr") == 2e-4);
  CHECK(desk.settings().at("data") == "./../data.jsonl");
  CHECK(desk.settings().at("model").get<std::string>().starts_with("./"));
}

TEST_CASE("a run waits for the folder of one that is ending") {
  const TempDir desk;
  std::optional<lm::RunFolder> first(std::in_place, desk.path, false);
  CHECK_ERROR(lm::RunFolder(desk.path, false), "another run");
  first->announce_end();
  auto second = std::async(std::launch::async, [&] { const lm::RunFolder folder(desk.path, false); });
  CHECK(second.wait_for(std::chrono::milliseconds(20)) == std::future_status::timeout);
  first.reset();
  CHECK_NOTHROW(second.get());
}

TEST_CASE("a GPU is expected where one is present or allocated, unless all are hidden") {
  const TempDir devices;
  static std::map<std::string, std::string> current;
  const auto sign = [&](std::map<std::string, std::string> variables) {
    current = std::move(variables);
    const auto variable = [](const char* name) { return current.contains(name) ? current[name].data() : nullptr; };
    return pb::detail::find_sign_of_gpu(variable, devices.path);
  };
  for (const char* name : {"nvidiactl", "nvidia-uvm", "nvidia-nvswitch0"}) write_file(devices.path / name, "");
  CHECK(sign({{"SLURM_GPUS_ON_NODE", "0"}, {"SLURM_JOB_GPUS", ""}}) == "");
  CHECK(sign({{"SLURM_JOB_GPUS", "0"}}) == "SLURM_JOB_GPUS is 0");
  CHECK(sign({{"SLURM_GPUS_ON_NODE", "4"}}) == "SLURM_GPUS_ON_NODE is 4");
  write_file(devices.path / "nvidia3", "");
  CHECK(sign({}).ends_with("nvidia3 exists"));
  for (const char* hidden : {"", "-1", "NoDevFiles"})
    CHECK(sign({{"CUDA_VISIBLE_DEVICES", hidden}, {"SLURM_JOB_GPUS", "0"}}) == "");
}

TEST_CASE("no command takes the CPU in place of a GPU that it cannot use") {
  const RecordDesk desk;
  const auto with = [&](const char* visible, const Words& arguments) {  // no machine has a GPU 99
    return desk.attempt(Words{"env", text("CUDA_VISIBLE_DEVICES=", visible), program()} + arguments);
  };
  const Words model{"--model", tiny_qwen2()},
      generate = Words{"generate", "--prompt", "a", "--max-tokens", "1"} + model;
  const Words pretrain = train + Words{"--data", "text.txt", "--steps", "1"};
  for (const Words& command :
       {pretrain, finetune() + Words{"--data", "data.jsonl"}, generate, Words{"probe"} + model,
        Words{"eval", "--data", "text.txt"} + model, Words{"check", "exp"}, Words{"bench", "attention"}}) {
    CAPTURE(command[0]);
    check_fails(with("99", command), 2, "CUDA_VISIBLE_DEVICES is 99, but there is no usable GPU: ", "--device cpu");
  }
  for (const Words& command : {pretrain, generate}) {
    CHECK(with("99", command + Words{"--device", "cpu"}).status == 0);
    CHECK(with("", command).status == 0);
  }
}
