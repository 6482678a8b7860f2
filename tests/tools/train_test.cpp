// train, eval and generate, as a user runs them.
#include <pullback/io/printable.h>
#include <pullback/io/safetensors.h>
#include <pullback/lm/checkpoint.h>

#include <set>

#include "lm/tiny_qwen2.h"
#include "tools/desk.h"

using namespace pb;
using namespace pb::testing;
using nlohmann::json;
namespace fs = std::filesystem;

namespace {

const Words quick{"train", "--data",   "text.txt",  "--seq-len",    "16", "--batch",
                  "2",     "--layers", "attention", "--max-tokens", "8"};

const Words endless = quick + Words{"--steps", "1000000", "--save-every", "0", "--out", "run", "--json"};

/// Sets what the programs that start in this scope do on SIGHUP.
struct Hangups : Pinned {
  explicit Hangups(sighandler_t action) : previous(std::signal(SIGHUP, action)) {}
  ~Hangups() { std::signal(SIGHUP, previous); }
  sighandler_t previous;
};

/// 200 kB of English from the licences that Debian and Ubuntu install; empty on other systems.
std::string system_prose() {
  constexpr std::size_t size = 200'000;
  std::set<fs::path> files;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator("/usr/share/common-licenses", absent)) {
    if (entry.is_regular_file() && !entry.is_symlink()) files.insert(entry.path());
  }
  std::string prose;
  for (const fs::path& file : files) prose += read_file(file);
  return prose.size() < size ? "" : prose.substr(0, size);
}

void learns_english(Device device) {
  const Desk desk;
  write_file(desk.path / "text.txt", system_prose());
  for (const char* layers : {"attention,attention", "mla,mla", "kda,kda", "nsa,nsa", "ttt,attention"}) {
    INFO(layers);
    const Result result = desk.run(
        {"train", "--data", "text.txt", "--layers", layers, "--steps", "200", "--device", text(device), "--json"});
    const std::vector<double> losses = losses_in(result.out);
    REQUIRE(losses.size() == 200);
    CHECK(losses[0] > 5);
    CHECK(*std::max_element(losses.end() - 10, losses.end()) < 2.6);
  }
}

/// Trains two steps of `model`, and runs eval, generate and probe on it. Returns the sizes that it was saved with, and
/// the probe's table.
std::pair<lm::Description, std::string> try_every_command(const Words& model, const char* probed, Device device) {
  const Desk desk;
  const Words on{"--device", text(device)}, data{"--data", "text.txt"};
  write_file(desk.path / "other.txt", read_file("LICENSE").substr(2000, 1000));
  desk.run(
      Words{"train", "--steps", "2", "--data", "other.txt", "--val", "text.txt", "--max-tokens", "0", "--out", "run"} +
      model + on);
  const json total = json_lines(desk.run(Words{"eval", "--model", "run", "--json"} + data + on).out).back();
  const double validated = json_lines(read_file(desk.path / "run/log.jsonl")).back().at("val_loss");
  CHECK(total.at("loss").get<double>() == doctest::Approx(validated).epsilon(2e-3));
  const Words generate{"generate", "--model", "run", "--prompt", "the", "--max-tokens", "30"};
  CHECK(desk.run(generate + on).out.starts_with("the"));
  return {lm::Checkpoint(desk.path / "run").config(),
          desk.run(Words{"probe", "--model", "run", "--tokens", probed} + on).out};
}

}  // namespace

TEST_CASE("tiny learns 200 kB of English in 200 steps [cpu]" * doctest::skip(system_prose().empty())) {
  learns_english(Device::cpu);
}
TEST_CASE("tiny learns 200 kB of English in 200 steps [cuda]" * doctest::test_suite("gpu") *
          doctest::skip(!has_cuda() || system_prose().empty())) {
  learns_english(Device::cuda);
}

DEVICE_TEST_CASE("eval and generate read what train wrote") {
  const Desk desk;
  const Words on{"--device", text(device)};
  write_file(desk.path / "held.txt", read_file("LICENSE").substr(2000, 1000));
  const Result trained = desk.run(quick + on + Words{"--epochs", "1", "--val", "held.txt", "--out", "my run é"});
  CHECK(trained.out.find("validation loss") != std::string::npos);
  CHECK(trained.out == printable(trained.out));
  CHECK(trained.errors.find("step 32/32") != std::string::npos);
  CHECK(trained.errors.find('\r') == std::string::npos);
  CHECK(read_file(desk.path / "my run é/loss.svg").starts_with("<svg"));
  const std::string log = read_file(desk.path / "my run é/log.jsonl");
  CHECK(losses_in(log).size() == 32);

  std::vector<json> lines =
      json_lines(desk.run(Words{"eval", "--model", "my run é", "--data", "held.txt", "--json"} + on).out);
  REQUIRE(lines.size() == 64);
  const json total = lines.back();
  lines.pop_back();
  double sum = 0;
  for (const json& line : lines) {
    const auto trained_marks = line.at("trained").get<std::vector<int>>();
    CHECK(trained_marks.size() == line.at("ids").size());
    CHECK(std::ranges::count(trained_marks, 1) == line.at("token_losses").size());
    for (const double loss : line.at("token_losses")) sum += loss;
  }
  CHECK(total.at("tokens") == 1001);
  CHECK(total.at("loss").get<double>() == doctest::Approx(sum / 1001));
  CHECK(json_lines(log).back().at("val_loss").get<double>() == doctest::Approx(sum / 1001).epsilon(2e-3));

  const Words generate = Words{"generate", "--model", "my run é", "--prompt", "the", "--max-tokens", "30"} + on;
  const std::string shown = desk.run(generate).out;
  CHECK(shown == "the" + json::parse(desk.run(generate + Words{"--json"}).out).at("text").get<std::string>() + '\n');
  CHECK(shown != desk.run(generate + Words{"--seed", "1"}).out);
}

DEVICE_TEST_CASE("mla and kda layers and their options reach eval, generate and probe") {
  const Words model{"--layers", "mla,attention,kda", "--seq-len", "16"};
  const Words options{"--query-rank", "24", "--yarn", "4", "--value-heads", "4", "--lower-bound", "-5"};
  const auto [saved, rows] = try_every_command(model + options, "5", device);
  const auto mla = std::get<lm::MlaConfig>(saved.layers[0].mixer);
  CHECK((mla.query_rank == 24 && mla.yarn == lm::Yarn{.factor = 4, .original_context = 4}));
  const auto kda = std::get<lm::KdaConfig>(saved.layers[2].mixer);
  CHECK((kda.heads == 2 && kda.value_heads == 4 && kda.lower_bound == -5));
  for (const char* op : {"mla_q_rope_", device == Device::cuda ? "kda_qkv" : "causal_conv1d"}) {
    CHECK(rows.find(op) != std::string::npos);
  }
  const bool has_parts = rows.find("kda_gate") != std::string::npos && rows.find(" kda ") != std::string::npos;
  CHECK((has_parts || (device == Device::cuda && rows.find("gated_kda") != std::string::npos)));
}

DEVICE_TEST_CASE("nsa layers and their options reach eval, generate and probe") {
  const Words model{"--layers", "nsa,attention", "--seq-len", "32", "--recompute", "--kv-heads", "1", "--window", "7"};
  const Words blocks{"--block-size", "4", "--top-k", "5", "--init-blocks", "2", "--local-blocks", "1"};
  const auto [saved, rows] = try_every_command(model + blocks, "30", device);
  const auto attention = std::get<lm::AttentionConfig>(saved.layers[1].mixer);
  CHECK((attention.kv_heads == 1 && attention.window == 32));  // --window is nsa's alone
  CHECK((std::get<lm::NsaConfig>(saved.layers[0].mixer) == lm::NsaConfig{.block_size = 4,
                                                                         .top_k = 5,
                                                                         .init_blocks = 2,
                                                                         .local_blocks = 1,
                                                                         .window = 7,
                                                                         .heads = 2,
                                                                         .kv_heads = 1,
                                                                         .head_size = 64}));
  for (const char* op : {"nsa_select", " nsa "}) CHECK(rows.find(op) != std::string::npos);
}

DEVICE_TEST_CASE("ttt layers and their options reach eval, generate and probe") {
  const Words model{"--layers", "ttt,attention", "--seq-len", "32", "--recompute"};
  const Words options{"--chunk-size", "12", "--muon-steps", "1", "--inter-multi", "2"};
  const auto [saved, rows] = try_every_command(model + options, "40", device);
  CHECK((std::get<lm::TttConfig>(saved.layers[0].mixer) ==
         lm::TttConfig{.chunk_size = 12, .muon_steps = 1, .inter_multi = 2, .heads = 2, .head_size = 64}));
  CHECK(rows.find(" ttt ") != std::string::npos);
}

LARGE_TEST_CASE("a model of nsa layers trains on rows of 32,768 tokens") {
  release_cached_memory(Device::cuda);  // which earlier tests have filled, and the program needs
  const Desk desk;
  const Words model{"--preset", "llama-124m", "--layers", "nsa,nsa,nsa,nsa", "--kv-heads", "3"};
  const Words steps{"--seq-len", "32768", "--batch", "1", "--steps", "12", "--max-tokens", "4"};
  const std::vector<double> losses = losses_in(desk.run(Words{"train", "--json"} + model + steps).out);
  REQUIRE(losses.size() == 12);
  CHECK(losses[0] > 10);
  CHECK(*std::max_element(losses.end() - 3, losses.end()) < losses[0] - 2);
}

TEST_CASE("train needs no arguments, and never overwrites a run or a model") {
  const Desk desk;
  for (int run = 0; run < 2; ++run) desk.run({"train", "--steps", "1", "--val", "0", "--max-tokens", "0"});
  CHECK(fs::exists(desk.path / "runs/002/checkpoint.safetensors"));
  const std::string first = read_file(desk.path / "runs/001/checkpoint.safetensors");
  desk.fails(quick + Words{"--out", "runs/001"}, "--resume");
  CHECK(read_file(desk.path / "runs/001/checkpoint.safetensors") == first);

  const FolderCopy model;  // which a checkpoint beside it would hide
  desk.fails(quick + Words{"--out", model.path}, "already holds a model's or an adapter's config.json");
  CHECK_FALSE(fs::exists(model.path / "pullback-run.json"));
}

DEVICE_TEST_CASE("a run that is stopped or killed resumes bit for bit") {
  const Desk desk;
  // Long enough that the run is still going when the signal comes.
  const std::string steps = device == Device::cuda ? "2000" : "300";
  const Words train =
      quick + Words{"--steps", steps, "--seed", "5", "--deterministic", "--json", "--device", text(device)};
  const std::vector<double> expected = losses_in(desk.run(train + Words{"--out", "whole"}).out);
  const Safetensors whole(desk.path / "whole/checkpoint.safetensors");

  const Hangups usual(SIG_DFL);
  for (const int signal : {SIGINT, SIGTERM, SIGUSR2, SIGHUP, SIGKILL}) {
    const std::string out = text("signal", signal);
    Process process(desk.path, train + Words{"--out", out, "--save-every", signal == SIGKILL ? "100" : "0"});
    process.wait_for_output(signal == SIGKILL ? "\"step\":105," : "\"step\":3,");
    const Result stopped = process.finish(signal);
    CHECK(stopped.status == (signal == SIGKILL ? -1 : 128 + signal));
    const Index saved = Safetensors(desk.path / out / "checkpoint.safetensors").shape("trainer.log")[0];
    if (signal != SIGKILL) CHECK(saved == losses_in(stopped.out).size());

    CHECK(json_lines(desk.run({"train", "--resume", "--out", out, "--json"}).out).at(0).at("step") == saved + 1);
    CHECK(losses_in(read_file(desk.path / out / "log.jsonl")) == expected);
    const Safetensors resumed(desk.path / out / "checkpoint.safetensors");
    for (const std::string& name : whole.names()) {
      if (name != "trainer.log") CHECK(testing::identical(resumed.load(name), whole.load(name)));
    }
  }
}

TEST_CASE("a run under nohup outlives its terminal") {
  const Desk desk;
  const Hangups ignored(SIG_IGN);
  Process process(desk.path, endless);
  process.wait_for_output("\"step\":1,");
  process.send(SIGHUP);
  CHECK(process.finish(SIGTERM).status == 128 + SIGTERM);  // the first signal that counts gives the status
}

DEVICE_TEST_CASE("a run whose output is closed or full saves before it ends") {
  std::array<int, 2> ends{};
  REQUIRE(pipe2(ends.data(), O_CLOEXEC) == 0);
  close(ends[0]);
  const int full = open("/dev/full", O_WRONLY | O_CLOEXEC);
  REQUIRE(full >= 0);
  for (const int out : {ends[1], full}) {
    const Desk desk;
    const Result stopped = Process(desk.path, endless + Words{"--device", text(device)}, out).finish();
    close(out);
    CHECK(stopped.status == (out == full ? 1 : 128 + SIGPIPE));
    const Index saved = Safetensors(desk.path / "run/checkpoint.safetensors").shape("trainer.log")[0];
    CHECK(saved == losses_in(read_file(desk.path / "run/log.jsonl")).size());
    CHECK(stopped.errors.find(text("stopped after step ", saved, ';')) != std::string::npos);
  }
}

TEST_CASE("a run that is out of memory says what to try, and leaves nothing behind" * doctest::skip(sanitized)) {
  const Desk desk;
  write_file(desk.path / "text.txt", std::string(8'000'000, 'x'));
  // The first activation takes 1 KiB for each token.
  Process process(desk.path,
                  {"train", "--data", "text.txt", "--seq-len", "1000", "--batch", "7000", "--dtype", "fp64"});
  process.limit_address_space(rlim_t{6} << 30);
  check_fails(process.finish(), 1, "out of memory on cpu: asked for 6.68 GiB", "a smaller --batch");
  CHECK(fs::is_empty(desk.path / "runs"));
}

TEST_CASE("a folder takes one run at a time, which resumes only as it began") {
  const Desk desk;
  const Words resume{"train", "--resume", "--out", "run"};
  Process running(desk.path, endless);
  running.wait_for_output("\"step\":1,");
  desk.fails(resume, "another run");
  running.finish(SIGKILL);

  desk.fails(resume + Words{"--lr", "0.5"}, "--lr was 0.0015, and is now 0.5");
  desk.fails(resume + Words{"--val", "0.5"}, "--val");
  fs::rename(desk.path / "text.txt", desk.path / "moved.txt");
  write_file(desk.path / "text.txt", std::string(1000, 'x'));
  desk.fails(resume, "text.txt differs");
  Process again(desk.path, resume + Words{"--data", "moved.txt", "--json"});
  again.wait_for_output("\"step\":1,");
  check_fails(again.finish(SIGINT), 130, "another Ctrl-C quits at once");
}

TEST_CASE("a run resumes whatever its data's path, or is refused at its start") {
  const Desk desk;
  const Words start{"train", "--steps", "2", "--batch", "1", "--seq-len", "16", "--max-tokens", "0", "--device", "cpu"};
  const std::string latin1 = "caf\xE9";
  fs::create_directories(desk.path / latin1 / "more");
  fs::copy(desk.path / "text.txt", desk.path / latin1 / "more");
  for (const std::string& out : {latin1, latin1 + "/more"}) {
    desk.fails(start + Words{"--data", latin1, "--out", out}, "part of the text");
  }
  desk.run(start + Words{"--data", latin1, "--out", latin1 + "/run", "--layers", "attention,mla"});
  desk.run({"train", "--resume", "--out", latin1 + "/run", "--max-tokens", "0", "--layers", "attention, mla"});
}

TEST_CASE("held-out text within the data is not trained on, and a broken link there is reported") {
  const Desk desk;
  fs::create_directories(desk.path / "all/held");
  fs::copy(desk.path / "text.txt", desk.path / "all");
  write_file(desk.path / "all/held/val.txt", std::string(100, 'v'));
  fs::create_symlink("absent", desk.path / "all/link");
  const Words start{"train", "--steps", "1", "--batch", "1", "--seq-len", "16", "--max-tokens", "0", "--device", "cpu"};
  for (const auto& [data, val] : {std::pair{"all", "all/held"}, {"all", "all/held/val.txt"}, {"all/text.txt", "all"}}) {
    const Result result = desk.run(start + Words{"--data", data, "--val", val, "--json"});
    check_says(result, "\n1001 tokens of");
    check_says(result, "skipping all/link: cannot read it");
    CHECK(json_lines(result.out).back().at("val_tokens") == 101);
  }
}

TEST_CASE("a run with no standard streams prints nothing into its log") {
  const Desk desk;
  desk.succeed({"sh",       "-c",      R"(exec "$0" "$@" <&- >&- 2>&-)",
                program(),  "train",   "--data",
                "text.txt", "--steps", "2",
                "--batch",  "1",       "--seq-len",
                "16",       "--val",   "0",
                "--device", "cpu",     "--json",
                "--out",    "run"});
  CHECK(json_lines(read_file(desk.path / "run/log.jsonl")).size() == 2);
}

TEST_CASE("bad usage and bad files are named, and leave nothing behind") {
  const Desk desk;
  write_file(desk.path / "empty.txt", "");
  write_file(desk.path / "short.txt", "abc");
  const std::vector<std::pair<Words, std::string>> cases{
      {{"--data", "absent.txt"}, "absent.txt"},
      {{"--data", "empty.txt"}, "is empty"},
      {{"--data", "short.txt"}, "too short"},
      {{"--preset", "huge"}, "tiny, llama-124m"},
      {{"--query-rank", "8"}, "--query-rank applies only to mla layers"},
      {{"--layers", "mla", "--yarn", "0.5"}, "--yarn must be at least 1"},
      {{"--lower-bound", "-5"}, "--lower-bound applies only to kda layers"},
      {{"--layers", "kda", "--lower-bound", "5"}, "--lower-bound must be below 0"},
      {{"--layers", "kda", "--value-heads", "3"}, "value_heads (3) must be a multiple"},
      {{"--kv-heads", "3"}, "multiple of kv_heads (3)"},
      {{"--layers", "kda", "--kv-heads", "1"}, "--kv-heads applies only to attention, mla, nsa layers"},
      {{"--chunk-size", "8"}, "--chunk-size applies only to ttt layers"},
      {{"--layers", "ttt", "--muon-steps", "6"}, "--muon-steps must be at most 5"},
      {{"--layers", "ttt,kda", "--kv-heads", "1"}, "--kv-heads applies only to attention, mla, nsa layers"},
      {{"--window", "8"}, "--window applies only to nsa layers"},
      {{"--layers", "nsa", "--block-size", "0"}, "--block-size must be at least 1"},
      {{"--layers", "nsa", "--top-k", "2"}, "top_k (2) must be at least init_blocks + local_blocks"},
      {{"--layers", "attention,lstm"}, "\"lstm\"; the layers are attention"},
      {{"--steps", "0"}, "--steps"},
      {{"--steps", "2", "--epochs", "1"}, "not both"},
      {{"--lr", "nan"}, "--lr"},
      {{"--val", "1.5"}, "--val"},
      {{"--device", "cuda", "--dtype", "fp64"}, "fp64"},
      {{"--out", "text.txt"}, "text.txt"},
      {{"--resume"}, "--out"},
      {{"--resume", "--out", "absent"}, "no run to resume"},
  };
  for (const auto& [arguments, words] : cases) desk.fails(Words{"train"} + arguments, words);
  if (!has_cuda()) desk.fails({"train", "--device", "cuda"}, "no usable GPU");
  desk.fails({"eval", "--model", ".", "--data", "text.txt"}, "no checkpoint.safetensors");
  desk.fails({"generate", "--model", "text.txt"}, "text.txt");
  CHECK(fs::is_empty(desk.path / "runs"));
}

TEST_CASE("a run that diverges says so, and keeps its last good checkpoint") {
  const Desk desk;
  // As the rate grows, decay flips the weights and then blows them up, until the model only guesses and at last
  // overflows.
  const Words wild{"--lr", "30", "--weight-decay", "1000", "--warmup", "100000", "--steps", "60", "--save-every", "1"};
  desk.fails(quick + wild + Words{"--out", "run"}, "diverged", 1);
  const Safetensors kept(desk.path / "run/checkpoint.safetensors");
  for (const double weight : kept.load("model.embed_tokens.weight").to_vector()) REQUIRE(std::abs(weight) < 1);
}

TEST_CASE("a run carries the tokenizer that it was given") {
  const Desk desk;
  const fs::path folder = desk.path / "words";
  fs::create_directory(folder);
  for (const char* name : {"tokenizer.json", "tokenizer_config.json"}) {
    fs::copy(fs::path("tests/cases/tiny-qwen2") / name, folder);
  }
  desk.fails(quick + Words{"--tokenizer", "nowhere"}, "nowhere: there is no such folder");
  const Words start = quick + Words{"--tokenizer", "words", "--steps", "2", "--out", "run", "--json"};
  const std::vector<double> losses = losses_in(desk.run(start).out);
  CHECK(Safetensors(desk.path / "run/checkpoint.safetensors").load("model.embed_tokens.weight").shape()[0] == 320);

  fs::remove(desk.path / "run/checkpoint.safetensors");  // as if the run had been killed before it saved
  json settings = read_json(desk.path / "run/pullback-run.json");
  settings.at("has-saved") = false;
  write_file(desk.path / "run/pullback-run.json", settings.dump());
  const Words resume{"train", "--resume", "--out", "run", "--max-tokens", "0", "--json"};
  CHECK(losses_in(desk.run(resume).out).at(0) == doctest::Approx(losses.at(0)));

  fs::rename(folder, desk.path / "moved");
  desk.run(resume);
  desk.run({"generate", "--model", "run", "--prompt", "café", "--max-tokens", "2"});
  write_file(desk.path / "word.txt", "café");
  const Result scored = desk.run({"eval", "--model", "run", "--data", "word.txt", "--json"});
  CHECK(json_lines(scored.out).at(0).at("ids") == json{312, 299, 260, 312});

  desk.run(resume + Words{"--tokenizer", "moved"});
  fs::rename(desk.path / "moved", folder);
  write_file(folder / "tokenizer_config.json", R"({"eos_token": "<|endoftext|>"})");
  desk.fails(resume + Words{"--tokenizer", "words"}, "differs from the tokenizer");
}
