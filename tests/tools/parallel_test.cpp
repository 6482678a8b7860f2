// train and finetune under a launcher.
#include <pullback/lm/checkpoint.h>

#include "lm/tiny_qwen2.h"
#include "tools/desk.h"
#include "tools/mpirun.h"

using namespace pb;
using namespace pb::testing;
using nlohmann::json;
namespace fs = std::filesystem;

namespace {

const Words train{"train", "--data", "text.txt", "--seq-len", "16", "--layers", "attention", "--max-tokens", "4"};
const Words on_cpu{"--device", "cpu", "--json"};
const Words endless = train + on_cpu + Words{"--batch", "2", "--steps", "1000000", "--val", "0", "--out", "run"};

Words finetune() { return {"finetune", "--model", tiny_qwen2(), "--data", "records.jsonl", "--lr", "3e-3"}; }

/// Its text makes 18 rows to train on, the last of them short. Its 11 records all differ in length.
struct JobDesk : Desk {
  JobDesk() {
    const std::string prose = read_file("LICENSE").substr(500);
    write_file(path / "text.txt", prose.substr(0, 295));
    std::string records;
    for (std::size_t i = 0; i < 11; ++i) records += json{{"text", prose.substr(100 * i, 10 + 9 * i)}}.dump() + '\n';
    write_file(path / "records.jsonl", records);
    write_file(path / "held.jsonl",
               "{\"text\": \"The tape.\"}\n{\"text\": \"A loss.\"}\n{\"text\": \"Two more steps.\"}\n");
  }

  /// With no ranks, there is no launcher.
  Result run(int count, const Words& arguments) const {
    const Words command = Words{program()} + arguments;
    return succeed(count > 0 ? mpirun() + ranks(count, command) : command);
  }

  /// Each rank first writes its process's number to rankN, and the launcher's to launcher.
  Process start(const Words& arguments) const {
    const Words noting{"sh", "-c", R"(echo $$ >rank$OMPI_COMM_WORLD_RANK; echo $PPID >launcher; exec "$0" "$@")"};
    return {path, Process::Command{mpirun() + ranks(2, noting + Words{program()} + arguments)}};
  }
  pid_t id_of(const char* name) const { return std::stoi(read_file(path / name)); }
  /// Waits for rank 0, which may outlive the launcher, to let go of the folder.
  Index saved_steps() const {
    succeed({"flock", "--timeout", "100", "run", "true"});
    return lm::Checkpoint(path / "run").trainer_tensor("log").size(0);
  }
};

void check_same_steps(const Result& got, const Result& expected, double tolerance = 1e-4) {
  const std::vector<json> lines = json_lines(got.out), wanted = json_lines(expected.out);
  REQUIRE(wanted.size() > 4);
  REQUIRE(lines.size() == wanted.size());
  for (std::size_t i = 0; i < lines.size(); ++i) {
    for (const char* key : {"step", "loss", "grad_norm", "tokens", "all_tokens", "val_loss", "val_tokens"}) {
      if (!wanted[i].contains(key)) continue;
      INFO(key, " in ", lines[i].dump(), " and ", wanted[i].dump());
      CHECK(std::abs(lines[i].at(key).get<double>() - wanted[i][key].get<double>()) <= tolerance);
    }
  }
}

}  // namespace

MPI_TEST_CASE("ranks train as one process does on all their rows") {
  const JobDesk desk;
  const Words common = train + on_cpu + Words{"--steps", "7", "--val-every", "3"};
  const Result alone = desk.run(0, common + Words{"--batch", "8"});
  REQUIRE(json_lines(alone.out).at(2).at("tokens") <= 2 * 16);  // so all but rank 0 have no rows in step 3
  const Result two = desk.run(2, common + Words{"--batch", "4", "--out", "two"});
  check_same_steps(two, alone);
  check_says(two, "data parallel: 2 ranks over MPI");
  CHECK(two.errors.find("writing to") == two.errors.rfind("writing to"));
  CHECK(json_lines(read_file(desk.path / "two/log.jsonl")).size() == 7 + 3);
  check_same_steps(desk.run(2, common + Words{"--batch", "2", "--accumulate", "2", "--recompute"}), alone);
  check_same_steps(desk.run(4, common + Words{"--batch", "2"}), alone);
  CHECK(std::distance(fs::directory_iterator(desk.path / "runs"), {}) == 3);
}

MPI_TEST_CASE("ranks fine-tune as one process does, on unequal records and with tied weights") {
  const JobDesk desk;
  REQUIRE(read_json(tiny_qwen2() / "config.json").at("tie_word_embeddings") == true);
  for (const Words& way : {Words{}, Words{"--full"}}) {
    const Words common = finetune() + on_cpu + way + Words{"--epochs", "3", "--val", "held.jsonl"};
    const Result alone = desk.run(0, common + Words{"--batch", "8"});
    check_same_steps(desk.run(2, common + Words{"--batch", "4"}), alone);
    check_same_steps(desk.run(2, common + Words{"--batch", "1", "--accumulate", "4"}), alone);
  }
}

MPI_TEST_CASE("ranks draw their own dropout, and a stopped job resumes exactly") {
  const JobDesk desk;
  const std::string record = json{{"text", "The same words on every rank."}}.dump() + '\n';
  write_file(desk.path / "records.jsonl", record + record);
  const Words common = finetune() + on_cpu + Words{"--batch", "1", "--steps", "150", "--lora-dropout", "0.5"};
  const std::vector<json> whole = json_lines(desk.run(2, common).out);
  // With rank 0's masks on both, two ranks would have the gradient of one.
  const double alone = json_lines(desk.run(0, common).out).at(0).at("grad_norm");
  CHECK(std::abs(whole.at(0).at("grad_norm").get<double>() - alone) > 1e-3 * alone);

  Process job = desk.start(common + Words{"--out", "run"});
  job.wait_for_output("grad_norm");
  kill(desk.id_of("rank1"), SIGTERM);
  check_fails(job.finish(), 128 + SIGTERM, "to continue, on 2 ranks");
  const Words resume{"finetune", "--resume", "--out", "run"};
  check_fails(desk.attempt(Words{program()} + resume), 2, "number of ranks that it began with");
  desk.run(2, resume);
  std::vector<json> resumed = json_lines(read_file(desk.path / "run/log.jsonl"));
  REQUIRE(resumed.size() == 150);
  for (std::size_t i = 0; i < resumed.size(); ++i) CHECK(resumed[i].at("loss") == whole.at(i).at("loss"));
}

MPI_TEST_CASE("a signal to the launcher stops all ranks at one step, and saves it") {
  for (const int signal : {SIGINT, SIGTERM, SIGUSR1}) {
    CAPTURE(signal);
    const JobDesk desk;
    Process job = desk.start(endless + Words{"--save-every", "0"});
    job.wait_for_output("grad_norm");
    kill(desk.id_of("launcher"), signal);
    CHECK(job.finish().status > 0);
    CHECK(desk.saved_steps() == std::ssize(json_lines(read_file(desk.path / "run/log.jsonl"))));
  }
}

MPI_TEST_CASE("Ctrl-C saves a job whose step outlasts the launcher") {
  const JobDesk desk;
  Process job = desk.start(endless + Words{"--save-every", "0"});
  job.wait_for_output("grad_norm");
  // The step never ends while rank 1 is held. The launcher's first act is to wake it.
  const pid_t held = desk.id_of("rank1");
  kill(desk.id_of("launcher"), SIGINT);
  while (!fs::exists(desk.path / "run/checkpoint.safetensors") && kill(held, SIGSTOP) == 0) usleep(1000);
  CHECK(job.finish().status > 0);
  CHECK(desk.saved_steps() == std::ssize(json_lines(read_file(desk.path / "run/log.jsonl"))));
}

MPI_TEST_CASE("rank 0 saves after its launcher was killed") {
  const JobDesk desk;
  Process job = desk.start(endless + Words{"--save-every", "0"});
  job.wait_for_output("grad_norm");
  kill(desk.id_of("launcher"), SIGKILL);
  kill(desk.id_of("rank1"), SIGKILL);
  job.finish();
  CHECK(desk.saved_steps() == std::ssize(json_lines(read_file(desk.path / "run/log.jsonl"))));
}

MPI_TEST_CASE("a job that diverges keeps the step that one process keeps, and says so once") {
  const JobDesk desk;
  const Words wild{"finetune", "--model", tiny_qwen2(), "--data", "records.jsonl", "--full", "--lr",     "30",
                   "--warmup", "100",     "--steps",    "20",     "--save-every",  "1",      "--device", "cpu"};
  const Result result =
      desk.attempt(mpirun() + ranks(2, Words{program()} + wild + Words{"--batch", "2", "--out", "two"}));
  const Result alone = desk.attempt(Words{program()} + wild + Words{"--batch", "4", "--out", "one"});
  check_fails(alone, 1, "kept step ");
  const std::size_t start = alone.errors.find("kept step ");
  check_fails(result, 1, alone.errors.substr(start, alone.errors.find(',', start) + 1 - start), "on 2 ranks");
  CHECK(result.errors.find("training diverged") == result.errors.rfind("training diverged"));
}

TEST_CASE("neither a stalled reader nor a first SIGTERM cuts short a run that was warned to stop") {
  const JobDesk desk;
  std::array<int, 2> ends{};
  REQUIRE(pipe2(ends.data(), O_CLOEXEC) == 0);
  const std::string filling(fcntl(ends[1], F_SETPIPE_SZ, 4096), ' ');
  REQUIRE(write(ends[1], filling.data(), filling.size()) == std::ssize(filling));
  Process process(desk.path, endless + Words{"--save-every", "0"}, ends[1]);
  const auto appears = [&](const char* file) {
    for (int tries = 0; tries < 3000 && !fs::exists(desk.path / file); ++tries) usleep(10'000);
    return fs::exists(desk.path / file);
  };
  REQUIRE(appears("run/log.jsonl"));
  process.send(SIGUSR1);
  CHECK(appears("run/checkpoint.safetensors"));
  usleep(1'010'000);  // the line that it still has to print holds it, as a long save would
  process.send(SIGTERM);
  std::string taken = filling;
  CHECK(read(ends[0], taken.data(), taken.size()) > 0);
  CHECK(process.finish().status == 128 + SIGUSR1);
  for (const int end : ends) close(end);
}

MPI_TEST_CASE("a rank that dies ends the job, and rank 0 saves the last whole step") {
  for (const char* rank : {"0", "1"}) {
    const JobDesk desk;
    Process job = desk.start(endless + Words{"--save-every", "0"});
    job.wait_for_output("\"step\":3,");
    kill(desk.id_of(text("rank", rank).c_str()), SIGKILL);
    check_fails(job.finish(), 128 + SIGKILL, text("rank ", rank, " with PID"));
    CHECK(desk.saved_steps() >= 3);
    desk.run(0, {"eval", "--model", "run", "--data", "text.txt", "--device", "cpu"});
  }
}

MPI_TEST_CASE("a rank that throws ends the job with its name") {
  const JobDesk desk;
  fs::create_directory(desk.path / "elsewhere");
  const Words command = Words{program()} + train + on_cpu + Words{"--steps", "2"};
  const auto with_second = [&](const Words& second) {
    return desk.attempt(mpirun() + ranks(1, command) + Words{":"} + ranks(1, second));
  };
  const Words elsewhere = Words{"--wdir", desk.path / "elsewhere"} + command;
  check_fails(with_second(elsewhere), 2, "rank 1 of 2: text.txt");
  write_file(desk.path / "elsewhere/text.txt", read_file("LICENSE"));
  check_fails(with_second(elsewhere), 2, "rank 1 of 2: the fingerprint of --data");
  check_fails(with_second(command + Words{"--out", "other"}), 2, "rank 1 of 2: --out is other, but on rank 0");
  check_fails(with_second(command + Words{"--seed", "5"}), 2, "rank 1 of 2: --seed is 5, but on rank 0 it is 0");
}

TEST_CASE("a rank that runs out of memory in a step ends the job with its name" * doctest::test_suite("mpi") *
          doctest::skip(!has_mpirun() || sanitized)) {
  const JobDesk desk;
  write_file(desk.path / "text.txt", read_file("LICENSE") + std::string(1 << 20, 'a'));
  const Words command{program(), "train", "--data", "text.txt", "--batch", "1024", "--steps", "1", "--device", "cpu"};
  const Words small{"--seq-len", "128", "--layers", "attention"};
  const Words limited{"sh", "-c", R"(ulimit -d 300000; exec "$0" "$@")"};
  const Result result = desk.attempt(Words{"env", "OMP_NUM_THREADS=1"} + mpirun() + ranks(1, command + small) +
                                     Words{":"} + ranks(1, limited + command + small));
  check_fails(result, 1, "rank 1 of 2: ");
  check_says(result, "a smaller --batch");
}

TEST_CASE("a launcher that the program cannot join is an error, not a run on its own") {
  const JobDesk desk;
  const auto under = [&](const Words& variables) {
    return desk.attempt(Words{"env"} + variables + Words{program()} + train + on_cpu + Words{"--steps", "1"});
  };
  const Words missing{"SLURM_STEP_NUM_TASKS=2", "SLURM_LOCALID=1", "PULLBACK_MPI_LIBRARY=./absent.so"};
  check_fails(under(missing), 2, PB_TESTS_WITH_MPI ? "./absent.so" : "built without MPI");
  if (has_mpirun()) {
    check_fails(under({"MPI_LOCALRANKID=0", "PMI_SIZE=2"}), 2,
                "launcher of MPICH, but pullback was built for Open MPI");
    check_fails(under({"SLURM_STEP_NUM_TASKS=2", "PULLBACK_MPI_LIBRARY=libm.so.6"}), 2, "is not Open MPI");
  }
  CHECK(!fs::exists(desk.path / "runs"));
}

MPI_TEST_CASE("ranks that MPI sees fewer of than were started do not train") {
  const JobDesk desk;
  const Words command = Words{"env", "OMPI_COMM_WORLD_SIZE=2", program()} + train + on_cpu;
  const Result result = desk.attempt(mpirun() + ranks(1, command));
  CHECK(result.status > 0);
  check_says(result, "the launcher started 2 ranks, but MPI sees 1");
}

TEST_CASE("one rank over NCCL trains as a plain run does" * doctest::test_suite("gpu") *
          doctest::skip(!has_cuda() || !has_mpirun())) {
  const JobDesk desk;
  for (const Words& way : {train + Words{"--batch", "4"}, train + Words{"--batch", "2", "--accumulate", "3"},
                           finetune() + Words{"--batch", "2", "--accumulate", "2", "--lora-dropout", "0.1"}}) {
    CAPTURE(comma_separated(way));
    const Words arguments =
        way + Words{"--steps", "12", "--device", "cuda", "--dtype", "fp32", "--deterministic", "--json"};
    const Result ranked = desk.run(1, arguments);
    check_says(ranked, "data parallel: 1 rank over NCCL");
    check_same_steps(ranked, desk.run(0, arguments));
  }
}

TEST_CASE("too few GPUs, or no NCCL, is an error" * doctest::test_suite("gpu") *
          doctest::skip(!has_cuda() || !has_mpirun())) {
  const JobDesk desk;
  const Words command = Words{program()} + train + Words{"--steps", "1"};
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  const std::string list = visible != nullptr ? visible : "0";
  const std::string gpu = "CUDA_VISIBLE_DEVICES=" + list.substr(0, list.find(','));
  check_fails(desk.attempt(Words{"env", gpu} + mpirun() + ranks(2, command)), 2, "ranks 0 and 1 would share one");
  // Had CUDA started before the rank chose, both would be on the first.
  check_fails(desk.attempt(Words{"env", gpu + ",99"} + mpirun() + ranks(2, command)), 2, "rank 1 has none");
  check_fails(desk.attempt(Words{"env", "PULLBACK_NCCL_LIBRARY=./absent.so"} + mpirun() + ranks(1, command)), 2,
              "needs NCCL");
}
