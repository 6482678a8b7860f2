#include "tools/desk.h"

using namespace pb;
using namespace pb::testing;
using nlohmann::json;
namespace fs = std::filesystem;

namespace {

std::string model() { return fs::absolute("tests/cases/tiny-qwen2"); }

const Words train{"train", "--steps", "1", "--batch", "1", "--seq-len", "4", "--max-tokens", "0", "--device", "cpu"};

/// Runs that version 0.1 began, on data that is now read differently, and that were killed before they saved.
struct ReleasedRuns : Desk {
  ReleasedRuns() {
    fs::copy("tests/cases/format-1-data", path, fs::copy_options::recursive);
    fs::create_directory(path / "other");
    write_file(path / "other/linked.txt", "linked");
    fs::create_directory_symlink("../other", path / "corpus/link");
    fs::create_directory_symlink(model(), path / "model");
  }
};

}  // namespace

TEST_CASE("train, finetune and eval read several files and standard input, with the same columns") {
  const Desk desk;
  write_file(desk.path / "a.jsonl", R"({"body": "one", "id": 1})");
  write_file(desk.path / "b.txt", "three");
  const auto piped = [&](const Words& arguments) {
    return desk.succeed(Words{"sh", "-c", R"(echo '[{"body": "two"}]' | "$0" "$@")", program()} + arguments +
                        Words{"--data", "a.jsonl", "-", "--data", "b.txt", "--columns", "text=body"});
  };
  const Result trained = piped(train + Words{"--val", "0", "--out", "run"});
  check_says(trained, "\n14 tokens of");
  const Result masks = piped({"finetune", "--model", "run", "--show-masks"});
  for (const char* shown : {"o[[ne<", "t[[wo<", "t[[hree<"}) CHECK(masks.out.find(shown) != std::string::npos);
  const Result scored = piped({"eval", "--model", "run", "--json"});
  CHECK(json_lines(scored.out).back().at("tokens") == 3 + 3 + 6);
  for (const Result& result : {trained, masks, scored}) {
    check_says(result, "2 records read as plain text (\"body\")");
    check_says(result, "keys left out: \"id\"");
  }
  desk.succeed({"sh", "-c", R"(echo '{"body": "two"}' | "$0" train --resume --out run --max-tokens 0)", program()});
}

TEST_CASE("without its module, a table is refused with the remedy") {
  const Desk desk;
  write_file(desk.path / "a.csv", "text\none\n");
  check_fails(
      desk.attempt(Words{"env", "PULLBACK_TABLES_MODULE=./absent.so", program()} + train + Words{"--data", "a.csv"}), 2,
      "a.csv: it is a CSV table", "./run build", "JSON Lines");
}

TEST_CASE("--tokenizer takes a hub name, of which the cache need hold no weights") {
  const Desk desk;
  const fs::path entry = desk.path / "hub/models--some--tokenizer";
  for (const char* folder : {"refs", "snapshots/abc"}) fs::create_directories(entry / folder);
  write_file(entry / "refs/main", "abc");
  for (const char* name : {"tokenizer.json", "tokenizer_config.json"}) {
    fs::copy(fs::path(model()) / name, entry / "snapshots/abc");
  }
  const Words start = Words{"env", "HF_HUB_CACHE=hub", program()} + train;
  desk.succeed(start + Words{"--data", "text.txt", "--tokenizer", "some/tokenizer", "--out", "run"});
  CHECK(json::parse(read_file(desk.path / "run/pullback-run.json")).at("tokenizer") == "some/tokenizer");
  check_fails(desk.attempt(start + Words{"--tokenizer", "some/other"}), 2, "hf download some/other");
}

TEST_CASE("a run of format 1 goes on with its data as that was read, unless it has changed") {
  const ReleasedRuns desk;
  const Words pretrain{"train", "--resume", "--out", "run", "--max-tokens", "0", "--json"};
  const Words tune{"finetune", "--resume", "--out", "adapter", "--json"};
  CHECK(losses_in(desk.run(pretrain).out).at(0) == doctest::Approx(5.663918).epsilon(1e-5));
  CHECK(losses_in(desk.run(tune).out).at(0) == doctest::Approx(8.749793).epsilon(1e-5));
  check_says(desk.run(tune), "read as by pullback 0.1");  // and again, from the settings that this version saved

  write_file(desk.path / "corpus/f.txt", "More.");
  desk.fails(pretrain, "differs from the text");
  write_file(desk.path / "records.jsonl", R"({"text": "Other."})");
  desk.fails(tune, "the examples differ");
}
