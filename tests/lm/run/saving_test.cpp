// What a run saves and when, by a clock that the tests move.
#include <pullback/lm/run.h>
#include <pullback/lm/run/host_memory.h>
#include <pullback/lm/run/save_policy.h>
#include <pullback/ops/arithmetic.h>

#include <future>

#include <cmath>

#include "lm/small_model.h"
#include "lm/varied_examples.h"
#include "testing.h"

using namespace pb;
using namespace pb::lm;
using namespace pb::testing;
namespace fs = std::filesystem;

namespace {

/// What the tests do to a run, and see of it.
struct Script : TempDir {
  Script(Device device, Index steps) {
    settings.steps = steps;
    settings.batch = 1;
    settings.lr = 1e-4;
    settings.weight_decay = 0;
    settings.device = device;
    settings.data_hash = 0;
  }

  RunSettings settings;
  double now = 0, step_time = 1;
  Index free_memory = Index{1} << 30, most_final_state = Index{1} << 30;
  std::map<Index, double> scales;  ///< Of the logits, after some steps.
  std::function<void(Index step)> on_result = [](Index) {};
  std::vector<Index> results;
  std::vector<std::string> warnings;
};

class ScriptedRun : public Run {
 public:
  explicit ScriptedRun(Script& script, bool resume = false) : ScriptedRun(script, options_of(script, resume)) {}

  void train(Index stop_after = -1) {
    Run::train([&] {
      const Index step = trainer().steps_taken();
      if (std::exchange(seen_, step) != step) {
        script_.now += script_.step_time;
        const Tensor gain = model().decoder.parameters().at("model.norm.weight");
        if (script_.scales.contains(step)) assign(gain, gain.detached() * script_.scales.at(step));
      }
      return step == stop_after;
    });
  }
  void save_unchecked() { trainer_->save(folder().checkpoint()); }
  Index step_on_disk() const { return Checkpoint(folder().checkpoint()).trainer_tensor("log").size(0); }

 private:
  static RunOptions options_of(Script& script, bool resume) {
    return {.out = script.path,
            .resume = resume,
            .on_warning =
                [&](const std::string& warning) {
                  if (warning.find("general kernel") == std::string::npos) script.warnings.push_back(warning);
                },
            .saving = {[&] { return script.now; }, [&] { return script.free_memory; }, script.most_final_state}};
  }
  ScriptedRun(Script& script, const RunOptions& options)
      : Run(script.settings, options, RunKind::pretraining), script_(script) {
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): Run has settled both
    start({small_byte_model({*settings_.dtype, *settings_.device}), std::make_shared<VariedExamples>(8, 12)}, options);
  }
  void write_result(const NamedTensors& checkpoint) const final {
    script_.results.push_back(checkpoint.at("trainer.log").size(0));
    script_.on_result(script_.results.back());
  }

  Script& script_;
  Index seen_ = 0;
};

struct Costs {
  double most_at_risk = 0, share_paused = 0;
};

/// Follows the policy through `length` seconds of steps, where a save pauses training and then writes.
Costs simulate(Index bytes, double length, double step, double pause, double write) {
  lm::detail::SavePolicy policy(bytes, 0);
  Costs costs;
  double work = 0, paused = 0, safe = 0, began = 0;
  for (bool is_writing = false; work < length;) {
    policy.stepped(step);
    work += step;
    costs.most_at_risk = std::max(costs.most_at_risk, work - safe);
    if (is_writing && (work >= began + write || policy.must_wait())) {
      paused += std::max(0.0, began + write - work);
      policy.write_ended();
      is_writing = false;
      safe = began;
    }
    if (is_writing || !policy.is_due()) continue;
    if (policy.should_write()) {
      policy.write_began();
      is_writing = true;
      began = work;
    }
    policy.paused(pause, true);
    paused += pause;
  }
  costs.share_paused = paused / work;
  return costs;
}

}  // namespace

TEST_CASE("saving by time risks ten minutes at most, and takes a twentieth of the time if that allows") {
  constexpr Index gb = 1'000'000'000;
  for (const double step : {0.5, 7.0, 45.0}) {
    CAPTURE(step);
    for (const auto& [bytes, pause, write] :
         {std::tuple{gb / 10, 0.1, 1.0}, {21 * gb, 10.0, 60.0}, {8 * gb, 20.0, 0.0}}) {
      for (const double length : {1000.0, 20'000.0}) {
        const Costs costs = simulate(bytes, length, step, pause, write);
        CHECK(costs.most_at_risk <= 600);
        CHECK(costs.share_paused <= 0.06);
      }
    }
    CHECK(simulate(21 * gb, 20'000, step, 200, 0).most_at_risk <= 600);
    CHECK(simulate(21 * gb, 20'000, step, 10, 900).most_at_risk <= 600);
  }
  CHECK(simulate(21 * gb, 60, 0.1, 10, 60).share_paused == 0);
}

DEVICE_TEST_CASE("by default a short run writes once, and a long one at least every ten minutes") {
  Script brief(device, 30);
  brief.step_time = 0.1;
  ScriptedRun(brief).train();
  CHECK(comma_separated(brief.results) == "30");

  for (const Index free_memory : {Index{1} << 30, Index{0}}) {
    Script slow(device, 40);
    slow.step_time = 100;
    slow.free_memory = free_memory;
    ScriptedRun(slow).train();
    Index last = 0;
    for (const Index step : slow.results) CHECK(step - std::exchange(last, step) <= 6);
    CHECK(last == 40);
  }
}

DEVICE_TEST_CASE("a save is written while training goes on if memory allows, and holds the step at which it began") {
  Script straight(device, 12);
  ScriptedRun expected(straight);
  expected.train();

  for (const bool has_room : {true, false}) {
    Script script(device, 12);
    script.step_time = 20;
    if (!has_room) script.free_memory = 1000;
    const std::thread::id trains = std::this_thread::get_id();
    std::promise<void> at_step_8;
    const TempDir early;
    script.on_result = [&](Index) {
      if (script.results.size() > 1) return;
      CHECK((std::this_thread::get_id() != trains) == has_room);
      if (has_room) at_step_8.get_future().wait();
      fs::copy(script.path / checkpoint_name, early.path);
    };
    {
      ScriptedRun run(script);
      run.Run::train([&] {
        script.now += script.step_time / 2;
        if (run.trainer().steps_taken() == 8) at_step_8.set_value();
        return run.trainer().steps_taken() == 8;
      });
    }
    REQUIRE(script.results.front() < 8);
    fs::copy(early.path / checkpoint_name, script.path, fs::copy_options::overwrite_existing);
    script.settings.save_every = 0;
    ScriptedRun resumed(script, true);
    CHECK(resumed.trainer().steps_taken() == script.results.front());
    resumed.train();
    CHECK(resumed.trainer().log().back().loss == expected.trainer().log().back().loss);
  }
}

TEST_CASE("a write that fails in the background ends the run with its message") {
  Script script(Device::cpu, 1000);
  script.step_time = 100;
  script.on_result = [](Index) { fail("result: the disk is full"); };
  ScriptedRun run(script);
  CHECK_ERROR(run.train(), "the disk is full", "still holds step");
  CHECK(run.trainer().steps_taken() < 10);
  CHECK(run.step_on_disk() == run.saved_step());
}

DEVICE_TEST_CASE("a spike is never saved, and is no error if it passes") {
  Script script(device, 12);
  script.settings.save_every = 2;
  script.scales = {{3, 16}, {7, 1.0 / 16}};
  ScriptedRun run(script);
  run.train(6);
  CHECK(run.saved_step() == 2);
  CHECK(run.step_on_disk() == 2);
  run.train();
  CHECK(comma_separated(script.results) == "2, 8, 10, 12");
  REQUIRE(script.warnings.size() == 1);
  CHECK(script.warnings[0].starts_with("after step 4 "));
}

DEVICE_TEST_CASE("a run that was saved after it diverged says so, and goes on saving what is no worse") {
  Script script(device, 32);
  script.settings.save_every = 10;
  script.scales = {{12, 16}};
  {
    ScriptedRun unguarded(script);
    unguarded.train(26);
    unguarded.save_unchecked();
  }
  script.scales = {{31, 16}};
  ScriptedRun run(script, true);
  CHECK_ERROR(run.train(), "training diverged", "kept step 30, which is no better");
  CHECK(run.step_on_disk() == 30);
  CHECK(script.warnings.back().ends_with("had diverged when it was saved"));
}

DEVICE_TEST_CASE("a short run that diverges keeps a late good step, though it had written nothing") {
  for (const double scale : {16.0, double{NAN}}) {
    Script script(device, 30);
    script.step_time = 0.01;
    script.scales = {{21, scale}};
    ScriptedRun run(script);
    CHECK_THROWS_WITH_AS(run.train(), doctest::Contains("kept step 19,"), Diverged);
    CHECK(comma_separated(script.results) == "19");
    CHECK(run.step_on_disk() == 19);
  }
}

DEVICE_TEST_CASE("a last update that ruins the weights is caught, though no step shows it") {
  Script script(device, 3);
  script.settings.save_every = 1;
  script.settings.warmup = 0;
  ScriptedRun run(script);
  run.train(2);
  const Tensor gain = run.model().decoder.parameters().at("model.norm.weight");
  assign(gain, gain.detached() * 16);
  CHECK_ERROR(run.train(), "training diverged: after step 3", "kept step 2,");
  CHECK(run.step_on_disk() == 2);
}

DEVICE_TEST_CASE("only the last checkpoint goes without a large optimiser's state, and it still resumes") {
  Script script(device, 4);
  script.most_final_state = 100;
  const auto has_moments = [&] {
    return Safetensors(script.path / checkpoint_name).contains("trainer.m.model.norm.weight");
  };
  ScriptedRun(script).train(2);
  CHECK(has_moments());
  ScriptedRun(script, true).train();
  CHECK_FALSE(has_moments());
  const std::string saved = read_file(script.path / checkpoint_name);
  ScriptedRun finished(script, true);
  finished.train();
  CHECK(finished.saved_step() == 4);
  CHECK((read_file(script.path / checkpoint_name) == saved));
}

TEST_CASE("free memory is the least that the machine and any enclosing control group leave") {
  const TempDir root;
  const auto put = [&](const fs::path& file, const char* contents) {
    fs::create_directories((root.path / file).parent_path());
    write_file(root.path / file, contents);
  };
  CHECK(lm::detail::free_host_memory(root.path) == 0);
  put("proc/meminfo", "MemTotal:  9000 kB\nMemAvailable:  8000 kB\n");
  CHECK(lm::detail::free_host_memory(root.path) == 8000 << 10);
  put("proc/self/cgroup", "0::/job/task\n");
  put("sys/fs/cgroup/job/task/memory.max", "max\n");
  put("sys/fs/cgroup/job/memory.max", "5000\n");
  put("sys/fs/cgroup/job/memory.stat", "anon 1000\nfile 3900\n");
  CHECK(lm::detail::free_host_memory(root.path) == 4000);
  put("proc/self/cgroup", "5:cpu:/other\n4:memory:/job\n");
  put("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "3000\n");
  put("sys/fs/cgroup/memory/job/memory.stat", "rss 1\ntotal_rss 500\n");
  CHECK(lm::detail::free_host_memory(root.path) == 2500);
}
