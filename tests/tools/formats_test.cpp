// What one release writes must open in every later one. tests/cases/format-1 holds two runs that were stopped after two
// steps of four: train's, with a layer of each mixer, and finetune's, on that model. Never write those files again: a
// new format gets a new folder.
#include "tools/desk.h"

using namespace pb;
using namespace pb::testing;
using nlohmann::json;
namespace fs = std::filesystem;

namespace {

struct OldRuns : Desk {
  OldRuns() {
    fs::copy("tests/cases/format-1", path, fs::copy_options::recursive | fs::copy_options::overwrite_existing);
  }

  std::vector<json> lines(const Words& arguments) const {
    return json_lines(run(arguments + Words{"--device", "cpu", "--json"}).out);
  }
};

void check_near(const json& line, const char* key, double expected) {
  CHECK_MESSAGE(std::abs(line.at(key).get<double>() - expected) < 1e-4, key, " in ", line.dump());
}

}  // namespace

TEST_CASE("a checkpoint and an adapter of format 1 give the losses that they gave") {
  const OldRuns desk;
  check_near(desk.lines({"eval", "--model", "run", "--data", "text.txt"}).back(), "loss", 5.711403);
  check_near(desk.lines({"eval", "--model", "run", "--adapter", "adapter", "--data", "chats.jsonl"}).back(), "loss",
             5.900386);
}

TEST_CASE("train resumes a run of format 1, though its preset has other sizes") {
  const OldRuns desk;
  const std::vector<json> lines = desk.lines({"train", "--resume", "--out", "run", "--max-tokens", "0"});
  REQUIRE(lines.size() == 3);
  check_near(lines[0], "loss", 5.753799);
  check_near(lines[1], "loss", 5.867258);
  check_near(lines[2], "val_loss", 5.923706);
  const std::vector<json> log = json_lines(read_file(desk.path / "run/log.jsonl"));
  REQUIRE(log.size() == 6);
  check_near(log[0], "loss", 5.621702);
  check_near(log[2], "val_loss", 5.970131);
}

TEST_CASE("finetune resumes a run of format 1") {
  const OldRuns desk;
  const std::vector<json> lines = desk.lines({"finetune", "--resume", "--out", "adapter"});
  REQUIRE(lines.size() == 3);
  check_near(lines[0], "loss", 5.873930);
  check_near(lines[1], "loss", 5.949159);
  check_near(lines[1], "grad_norm", 0.733144);
}

TEST_CASE("settings of a later format, or damaged ones, are refused by name") {
  const OldRuns desk;
  const fs::path file = desk.path / "run/pullback-run.json";
  const json sound = json::parse(read_file(file));
  const auto refuses = [&](const char* changes, const char* words) {
    json changed = sound;
    changed.merge_patch(json::parse(changes));
    write_file(file, changed.dump());
    check_fails(desk.attempt({program(), "train", "--resume", "--out", "run"}), 2, "run/pullback-run.json", words);
  };
  refuses(R"({"format": 2})", "format is 2, and this version of pullback reads format 1");
  refuses(R"({"format": null})", "format is missing");
  refuses(R"({"batch": 0})", "--batch must be at least 1");
  refuses(R"({"batch": "two"})", "batch has the wrong type: \"two\"");
  refuses(R"({"batch": 2.5})", "batch has the wrong type: 2.5");
}
