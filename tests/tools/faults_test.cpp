// Data and adapters as users have them, of kinds that trainers are known to get wrong. Each folder of
// tests/cases/faults has an expect.json: the `args` to run in it, what is `right`, the source of that, and perhaps a
// `model_edit` to make first.
#include "lm/tiny_qwen2.h"
#include "tools/desk.h"

using namespace pb;
using namespace pb::testing;
using nlohmann::json;
namespace fs = std::filesystem;

namespace {

/// Sets keys of a JSON file, or copies one row of a tensor over others.
void edit(const FolderCopy& model, const std::string& file, const json& change) {
  if (file.ends_with(".json")) return model.patch(file.c_str(), change.dump().c_str());
  model.edit(file.c_str(), [&](NamedTensors& all) {
    const Tensor table = all.at(change.at("tensor"));
    for (const Index row : change.at("to_rows"))
      assign(table.narrowed(0, row, 1), table.narrowed(0, change.at("copy_row"), 1));
  });
}

std::string shown_text(const Result& result) {
  std::string all;
  for (const json& line : json_lines(result.out)) all += line.value("text", "");
  return all;
}

Words spans_in(const std::string& shown) {
  Words spans;
  for (std::size_t open = shown.find("[["); open != std::string::npos; open = shown.find("[[", open + 2)) {
    spans.push_back(shown.substr(open + 2, shown.find("]]", open) - open - 2));
  }
  return spans;
}

struct Trial : Desk {
  Trial(const fs::path& folder, const json& expected) {
    fs::copy(folder, path, fs::copy_options::recursive);
    const json edits = expected.value("model_edit", json::object());
    for (const auto& [file, change] : edits.items()) edit(model, file, change);
    Words words = expected.at("args");
    std::ranges::replace(words, std::string("MODEL"), model.path.string());
    result = attempt(Words{program()} + words);
  }

  bool holds(const json& right) const {
    if (right.contains("any_of"))
      return std::ranges::any_of(right["any_of"], [&](const json& one) { return holds(one); });
    if (right.at("status") != result.status) return false;
    for (const auto& [key, value] : right.items()) {
      if (key != "status" && key != "tolerance" && !holds(key, value, right)) return false;
    }
    return true;
  }

  bool holds(const std::string& key, const json& value, const json& right) const {
    if (key == "naming") return result.errors.find(value.get<std::string>()) != std::string::npos;
    if (key == "spans") return spans_in(shown_text(result)) == value.get<Words>();
    if (key == "text_has") {
      return std::ranges::all_of(value.get<Words>(),
                                 [&](auto& part) { return shown_text(result).find(part) != std::string::npos; });
    }
    if (key == "loss") {
      return std::abs(json_lines(result.out).back().at("loss").get<double>() - value.get<double>()) <=
             right.at("tolerance");
    }
    REQUIRE(key == "end_token_loss_below");
    const Words eval{"eval",   "--model",    model.path, "--adapter", "out",
                     "--data", "data.jsonl", "--device", "cpu",       "--json"};
    return json_lines(run(eval).out).at(0).at("token_losses").back() < value;
  }

  FolderCopy model;
  Result result{};
};

}  // namespace

TEST_CASE("each known fault of data, templates and adapters gives its right value") {
  int count = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator("tests/cases/faults")) {
    const json expected = read_json(entry.path() / "expect.json");
    const Trial trial(entry.path(), expected);
    CHECK_MESSAGE(trial.holds(expected.at("right")), entry.path().string(), ": expected ", expected["right"].dump(),
                  ", got status ", trial.result.status, "\n", trial.result.out, trial.result.errors);
    ++count;
  }
  CHECK(count >= 21);
}
