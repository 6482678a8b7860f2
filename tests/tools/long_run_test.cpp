// What a run of a week meets: kills, disks that fill or refuse, and more data than memory.
#include <linux/capability.h>
#include <malloc.h>
#include <pullback/lm/run.h>
#include <sys/prctl.h>

#include <future>
#include <random>
#include <set>

#include "lm/small_model.h"
#include "lm/tiny_qwen2.h"
#include "lm/varied_examples.h"
#include "tools/desk.h"

using namespace pb;
using namespace pb::testing;
namespace fs = std::filesystem;

namespace {

const Words train{"train",     "--data",   "text.txt", "--seq-len",    "8", "--batch", "1", "--layers",
                  "attention", "--device", "cpu",      "--max-tokens", "0"};

/// These models are too small to gain from threads, which only wait for each other on a busy machine.
Process::Command alone(const Words& arguments) { return {Words{"env", "OMP_NUM_THREADS=1", program()} + arguments}; }

struct LoneDesk : Desk {
  LoneDesk() {
    write_file(path / "data.jsonl", "{\"text\": \"The tape.\"}\n{\"text\": \"A loss.\"}\n{\"text\": \"Two steps.\"}\n");
  }

  void run(const Words& arguments) const { succeed(alone(arguments).words); }
  /// `limit` is an option of the shell's ulimit.
  Result run_under(const std::string& limit, const Words& arguments) const {
    return attempt(Words{"sh", "-c", "ulimit " + limit + R"( && exec "$0" "$@")"} + alone(arguments).words);
  }
};

std::set<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename());
  return names;
}

/// All of a run's folder but the times and the memory that it logged.
void check_same_results(const fs::path& folder, const fs::path& expected) {
  REQUIRE(comma_separated(names_in(folder)) == comma_separated(names_in(expected)));
  for (const std::string& name : names_in(expected)) {
    INFO(name);
    if (name.find("checkpoint") != std::string::npos) {
      const NamedTensors found = read_tensors(folder / name);
      for (const auto& [key, value] : read_tensors(expected / name)) {
        if (key != "trainer.log") CHECK(identical(found.at(key), value));
      }
    } else if (name == "log.jsonl") {
      const auto untimed = [](const fs::path& log) {
        std::vector<nlohmann::json> lines = json_lines(read_file(log));
        for (nlohmann::json& line : lines) line["tokens_per_s"] = line["all_tokens_per_s"] = line["peak_mib"] = 0;
        return lines;
      };
      CHECK((untimed(folder / name) == untimed(expected / name)));
    } else {
      CHECK((read_file(folder / name) == read_file(expected / name)));
    }
  }
}

/// Of three kills, one comes at any time after a step, one in a save, and one as the run starts.
void survives_kills(const Words& command, int kills) {
  const LoneDesk desk;
  const Words start = command + Words{"--steps", "40", "--save-every", "1", "--val-every", "3", "--deterministic"};
  const Words resume{command[0], "--resume"}, into{"--out", "run", "--json"};
  const fs::path folder = desk.path / "run";
  desk.run(start + Words{"--out", "whole"});

  const auto is_saving = [&] {
    return std::ranges::any_of(names_in(folder), [](const std::string& name) { return name.ends_with(".tmp"); });
  };
  const auto next = [&] { return (fs::exists(folder / "pullback-run.json") ? resume : start) + into; };
  std::mt19937 random(0);
  std::chrono::nanoseconds start_up{};
  for (int tries = 0, killed = 0; killed < kills; ++tries) {
    Process process(desk.path, alone(next()));
    if (tries % 3 == 2) {
      std::this_thread::sleep_for(start_up * (50 + random() % 50) / 100);
    } else {
      const auto began = std::chrono::steady_clock::now();
      process.wait_for_output("\"step");
      start_up = std::chrono::steady_clock::now() - began;
    }
    if (tries % 3 == 1) {
      for (int looks = 0; looks < 500 && !is_saving(); ++looks) usleep(100);
    }
    usleep(random() % (tries % 3 == 0 ? 30'000 : 1'000));
    const Result result = process.finish(SIGKILL);
    REQUIRE_MESSAGE(result.status <= 0, result.errors);
    if (result.status < 0) ++killed;
    if (result.out.find("\"steps\"") == std::string::npos) continue;
    check_same_results(folder, desk.path / "whole");  // it got to the end
    fs::remove_all(folder);
  }
  desk.run(next());
  check_same_results(folder, desk.path / "whole");
}

/// Runs the program without root's right to write anywhere, which a thread can give up for its own children.
std::optional<Result> run_as_a_user(const Desk& desk, const Words& arguments) {
  const auto run = [&]() -> std::optional<Result> {
    if (geteuid() == 0) prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, 0, 0, 0);
    if (desk.attempt({"mkdir", "run/probe"}).status == 0) return std::nullopt;
    return Process(desk.path, arguments).finish();
  };
  return std::async(std::launch::async, run).get();
}

/// A run of a model small enough for 10,000 steps.
struct SmallRun : lm::Run {
  SmallRun(const lm::RunSettings& settings, const lm::RunOptions& options)
      : Run(settings, options, lm::RunKind::pretraining) {
    const auto data = std::make_shared<VariedExamples>(8, 12);
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): Run has settled both
    start({small_byte_model({*settings_.dtype, *settings_.device}), data, data, "small"}, options);
  }
};

}  // namespace

TEST_CASE("train resumes bit for bit after 50 kills") { survives_kills(train, 50); }

TEST_CASE("finetune resumes bit for bit after 20 kills, of an adapter or of all the weights") {
  const Words finetune{"finetune", "--model", tiny_qwen2(), "--batch", "2", "--device", "cpu"};
  const Words data{"--data", "data.jsonl", "--val", "0.3"};
  survives_kills(finetune + data + Words{"--lora-dropout", "0.1"}, 14);
  survives_kills(finetune + data + Words{"--full"}, 6);
}

TEST_CASE("a run that was killed at its very start or end is left whole") {
  const LoneDesk desk;
  const Words start = train + Words{"--steps", "2", "--val", "0", "--deterministic", "--out"};
  desk.run(start + Words{"whole"});
  fs::create_directory(desk.path / "run");
  write_file(desk.path / "run/.pullback-1-0.tmp", "{");
  desk.fails({"train", "--resume", "--out", "run"}, "again without --resume");
  desk.run(start + Words{"run"});
  check_same_results(desk.path / "run", desk.path / "whole");
  fs::remove(desk.path / "run/loss.svg");
  desk.run({"train", "--resume", "--out", "run", "--max-tokens", "0"});
  check_same_results(desk.path / "run", desk.path / "whole");
}

TEST_CASE("a disk that is full or unwritable ends a run with a message, and keeps its checkpoint") {
  const LoneDesk desk;
  const fs::path folder = desk.path / "run";
  const Words start = train + Words{"--steps", "1000000", "--save-every", "2", "--out", "run", "--json"};
  const Words resume{"train", "--resume", "--out", "run"};
  check_fails(desk.run_under("-f 2", start), 1, "run: cannot write the data's tokens");
  CHECK(!fs::exists(folder));

  Process first(desk.path, alone(start));
  first.wait_for_output("\"step\":1,");
  REQUIRE(first.finish(SIGTERM).status == 128 + SIGTERM);
  const std::string saved = read_file(folder / "checkpoint.safetensors");
  const std::set<std::string> names = names_in(folder);
  check_fails(desk.run_under("-f 1000", resume), 1, "checkpoint.safetensors: cannot write it", "still holds step");

  fs::permissions(folder, fs::perms::owner_read | fs::perms::owner_exec);
  const std::optional<Result> refused = run_as_a_user(desk, resume);
  fs::permissions(folder, fs::perms::owner_all);
  if (refused) {
    check_fails(*refused, 2, "run: cannot write in the folder: Permission denied");
  } else {
    MESSAGE("this user can write anywhere, so an unwritable folder was not tried");
    fs::remove(folder / "probe");
  }
  CHECK(names_in(folder) == names);
  CHECK((read_file(folder / "checkpoint.safetensors") == saved));
}

TEST_CASE("a run follows its folder, and leaves alone another run that takes its name") {
  const LoneDesk desk;
  const fs::path folder = desk.path / "run";
  const Words endless = train + Words{"--steps", "1000000", "--save-every", "0", "--out", "run", "--json"};
  for (const bool is_moved : {true, false}) {
    Process first(desk.path, alone(endless));
    first.wait_for_output("\"step\":2,");
    fs::rename(folder, desk.path / (is_moved ? "moved" : "deleted"));
    fs::remove_all(desk.path / "deleted");
    desk.run(train + Words{"--steps", "2", "--out", "run"});
    const std::string saved = read_file(folder / "checkpoint.safetensors");

    const Result result = first.finish(SIGTERM);
    if (is_moved) {
      check_fails(result, 128 + SIGTERM, "--resume --out " + fs::canonical(desk.path / "moved").string());
      desk.run({"eval", "--model", "moved", "--data", "text.txt", "--device", "cpu"});
    } else {
      check_fails(result, 1, "run: the run's folder was deleted");
    }
    CHECK((read_file(folder / "checkpoint.safetensors") == saved));
    CHECK(losses_in(read_file(folder / "log.jsonl")).size() == 2);
    fs::remove_all(folder);
  }
}

TEST_CASE("a file is written again if the run's folder moves meanwhile") {
  const TempDir desk;
  const lm::RunFolder folder(desk.path / "run", false);
  folder.update([&] {
    FileWriter file(folder.checkpoint());
    file.write("weights");
    if (fs::exists(desk.path / "run")) fs::rename(desk.path / "run", desk.path / "moved");
    file.commit();
  });
  CHECK(comma_separated(names_in(desk.path / "moved")) == "checkpoint.safetensors");
  CHECK(read_file(desk.path / "moved/checkpoint.safetensors") == "weights");
}

TEST_CASE("a run whose checkpoint was taken away does not start again over its log") {
  const LoneDesk desk;
  Process process(desk.path, alone(train + Words{"--steps", "1000000", "--save-every", "0", "--out", "run", "--json"}));
  process.wait_for_output("\"step\":2,");
  REQUIRE(process.finish(SIGTERM).status == 128 + SIGTERM);
  fs::remove(desk.path / "run/checkpoint.safetensors");
  const std::string log = read_file(desk.path / "run/log.jsonl");
  check_fails(desk.run_under("-t 20", {"train", "--resume", "--out", "run"}), 2,
              "cannot be resumed without its checkpoint.safetensors");
  CHECK((read_file(desk.path / "run/log.jsonl") == log));
}

TEST_CASE("a corpus larger than the free memory trains" * doctest::skip(sanitized)) {
  const LoneDesk desk;
  const auto run_in = [&](int mib) {
    const Words model{"--layers", "attention", "--batch", "1", "--seq-len", "256", "--device", "cpu"};
    const Words steps{"--steps", "2", "--val", "0.00001", "--max-tokens", "0"};
    return desk.run_under(text("-d ", mib << 10), Words{"train", "--data", "text.txt"} + model + steps);
  };
  int mib = 16;  // the least that a small corpus needs, which depends on the libraries that the program loads
  while (run_in(mib).status != 0) REQUIRE((mib += 16) < 2048);

  const std::string prose = read_file("LICENSE");
  std::ofstream file(desk.path / "text.txt");
  for (std::size_t bytes = 0; bytes < 48 << 20; bytes += prose.size()) file << prose;
  file.close();
  const Result result = run_in(mib + 16);
  CHECK_MESSAGE(result.status == 0, result.errors);
}

DEVICE_TEST_CASE("a run's memory is flat over 10,000 steps, but for its log") {
  const TempDir folder;
  lm::RunSettings settings;
  settings.steps = 11'001;
  settings.batch = 2;
  settings.lr = 1e-3;
  settings.weight_decay = 0.1;
  settings.save_every = settings.val_every = 500;
  settings.device = device;
  SmallRun run(settings, {.out = folder.path});
  const auto heap_after = [&](Index steps) {
    run.train([&] { return run.trainer().steps_taken() == steps; });
    const struct mallinfo2 heap = mallinfo2();
    return static_cast<Index>(heap.uordblks + heap.hblkhd - run.trainer().log().capacity() * sizeof(lm::StepRecord));
  };
  const Index heap = heap_after(1000), tensors = memory_stats(device).live;
  const Index growth = heap_after(11'000) - heap;
  if (!sanitized) CHECK(growth < 160'000);  // half of what the smallest block would come to, if each step leaked one
  CHECK(memory_stats(device).live == tensors);
}
