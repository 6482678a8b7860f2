// ops, check, replay and bench, as a user runs them.
#include <pullback/check/case.h>
#include <pullback/core/settings.h>

#include "tools/process.h"

using namespace pb;
using namespace pb::testing;
using nlohmann::json;
namespace fs = std::filesystem;

namespace {

struct Shell : TempDir {
  /// Looks for `words` on standard error if the status is 2, and otherwise on both streams. Returns the output.
  std::string expect(const Words& arguments, int status, const Words& words = {}) const {
    const Result ran = Process(path, arguments).finish();
    INFO(comma_separated(arguments) << "\n" << ran.out << ran.errors);
    CHECK(ran.status == status);
    const std::string printed = status == 2 ? ran.errors : ran.out + ran.errors;
    for (const std::string& word : words) CHECK_MESSAGE(printed.find(word) != std::string::npos, word);
    CHECK(ran.errors.find("called at") == std::string::npos);
    return ran.out;
  }

  std::vector<json> rows(const Words& arguments) const {
    std::vector<json> parsed = json_lines(expect(arguments + Words{"--json"}, 0));
    REQUIRE(!parsed.empty());
    return parsed;
  }

  /// Saves the reference case of rms_norm, as `change` leaves it.
  std::string variant(const std::function<void(NamedTensors&, Metadata&)>& change) const {
    const Safetensors file("tests/cases/qlora_rms_norm.safetensors");
    NamedTensors tensors;
    for (const std::string& name : file.names()) tensors[name] = file.load(name);
    Metadata metadata = file.metadata();
    change(tensors, metadata);
    save_safetensors(path / "my case.safetensors", tensors, metadata);
    return "my case.safetensors";
  }
};

}  // namespace

TEST_CASE("the program explains bad usage, with status 2") {
  const Shell shell;
  shell.expect({"--version"}, 0, {"pullback " PB_VERSION});
  shell.expect({"check", "--help"}, 0, {"--require-gpu"});
  shell.expect({}, 2, {"replay"});
  shell.expect({"chekc"}, 2, {"no command \"chekc\"", "check"});
  shell.expect({"check", "--frobnicate"}, 2, {"--frobnicate", "pullback check --help"});
  shell.expect({"check", "--seed", "x"}, 2, {"--seed must be a whole number"});
  shell.expect({"check", "--dtype", "int32"}, 2, {"fp64, fp32, bf16"});
  shell.expect({"check", "--device", "cuda", "--dtype", "fp64"}, 2, {"only on the CPU"});
  shell.expect({"check", "rmsnorm"}, 2, {"rmsnorm", "rms_norm"});
  shell.expect({"check", "rms_norm", "--device", "cpu", "--sample", "N=5"}, 2, {"the size D"});
  shell.expect({"check", "--sample", "N=5"}, 2, {"name of an op"});
  shell.expect({"bench", "nothing", "--device", "cpu"}, 2, {"no case \"nothing\"", "small_ops"});
  shell.expect({"bench", "tanh", "--device", "cpu"}, 2, {"tanh declares no benchmark", "--sample"});
  shell.expect({"replay"}, 2, {"CASE"});
}

DEVICE_TEST_CASE("a call that the op refuses is bad usage, and is not saved") {
  const Shell shell;
  const std::string on = "--device=" + text(device);
  for (const char* command : {"check", "bench"}) {
    shell.expect({command, "add", "--sample", "a=3 b=4", on}, 2, {"add: ", "[3]", "[4]"});
    shell.expect({command, "rms_norm", "--sample", "x=2x3 weight=4", on}, 2, {"weight must have shape"});
  }
  CHECK(fs::is_empty(shell.path));

  const NamedTensors inputs{{"x", ones({3})}, {"index", tensor({0, 3})}};
  save_case(shell.path / "stray", {.op = &builtin_ops().at("gather"), .inputs = inputs});
  shell.expect({"replay", "stray", on}, 2, {"stray", "index holds 3"});
}

TEST_CASE("a bad PULLBACK_KERNELS is bad usage") {
  const Shell shell;
  const std::string before = text(kernel_limit());
  setenv("PULLBACK_KERNELS", "foo", 1);
  for (const Words& words : {Words{"check", "tanh"}, Words{"bench", "small_ops"}, Words{"train", "--steps", "1"}}) {
    shell.expect(words, 2, {"PULLBACK_KERNELS", "foo"});
  }
  setenv("PULLBACK_KERNELS", before.c_str(), 1);
  CHECK(fs::is_empty(shell.path));
}

DEVICE_TEST_CASE("a sample too large for the memory says so, with status 1") {
  for (const char* command : {"check", "bench"}) {
    Shell().expect({command, "rms_norm", "--sample", "N=100000000 D=1000000", "--device", text(device)}, 1,
                   {"out of memory", "asked for", "GiB"});
  }
}

TEST_CASE("the program says when there is no GPU" * doctest::skip(has_cuda())) {
  const Shell shell;
  shell.expect({"check", "exp"}, 0, {"SKIP cuda: " + why_no_cuda()});
  shell.expect({"check", "exp", "--require-gpu"}, 1, {why_no_cuda()});
  shell.expect({"bench", "--device", "cuda"}, 2, {why_no_cuda()});
  for (const json& row : shell.rows({"check", "exp"})) CHECK((row["status"] == "SKIP" || row["device"] == "cpu"));
}

TEST_CASE("ops lists the registry") {
  const Shell shell;
  shell.expect({"ops"}, 0,
               {"rms_norm(x[*N, D], weight[D], residual?[*N, D], scale?[1]; eps, zero_centered) -> y[*N, D]\n"});
  shell.expect({"ops", "rms_norm"}, 0, {"defaults:", "sample: N="});
  CHECK(shell.rows({"ops"}).size() == builtin_ops().ops().size());
}

TEST_CASE("check gives each op one line, unless it is named") {
  const std::string table =
      Shell().expect({"check", "--device", "cpu", "--dtype", "bf16"}, 0, {"gradcheck", " 0 failed"});
  for (const OpDef* op : builtin_ops().ops()) CHECK(table.find(text('\n', op->name, ' ')) != std::string::npos);
  CHECK(table.find("grad.x") == std::string::npos);
}

DEVICE_TEST_CASE("check prints each tensor's error and tolerance") {
  const Shell shell;
  int gradients = 0;
  for (const json& row : shell.rows({"check", "rms_norm", "--sample", "N=5 D=130", "--device", text(device)})) {
    CHECK(row["status"] == "PASS");
    CHECK(row["error"] <= row["tolerance"]);
    CHECK(row.contains("path") == (device == Device::cuda));
    gradients += static_cast<int>(row["check"] == "parity" && row["tensor"] == "grad.weight");
  }
  CHECK(gradients >= 2);
  CHECK(fs::is_empty(shell.path));
}

TEST_CASE("check saves a failure, and replay fails on it again") {
  const Shell shell;
  // With no epsilon, one element has no deviation to divide by.
  shell.expect({"check", "layer_norm", "--sample", "N=2 D=1 eps=0", "--device", "cpu"}, 1,
               {"FAIL layer_norm", "seed 0", "runs/failures/"});
  shell.expect({"replay", fs::directory_iterator(shell.path / "runs/failures")->path()}, 1, {"FAIL layer_norm"});
}

DEVICE_TEST_CASE("replay judges a case, and writes what it computed") {
  const Shell shell;
  const std::string on = "--device=" + text(device);
  const std::string sound = shell.variant([](NamedTensors&, Metadata&) {});
  shell.expect({"replay", sound, on, "--dtype", "fp32", "--out", "got"}, 0, {"grad.x", "PASS"});
  const Safetensors got(shell.path / "got"), expected(shell.path / sound);
  CHECK(got.names() == Words{"grad.weight", "grad.x", "out.y"});
  CHECK(relative_error(got.load("grad.x"), expected.load("grad.x")) < 1e-5);

  const std::string wrong =
      shell.variant([](NamedTensors& t, Metadata&) { fill(t["grad.weight"].narrowed(0, 3, 1), 99); });
  shell.expect({"replay", wrong, on}, 1, {"grad.weight", "worst element [3]", "expected 99"});
}

TEST_CASE("replay takes cases with less in them, or in other dtypes") {
  const Shell shell;
  const auto replayed = [&](const char* dtype, const std::function<void(NamedTensors&)>& change) {
    const std::string file = shell.variant([&](NamedTensors& t, Metadata&) { change(t); });
    std::string all;
    for (const json& row : shell.rows({"replay", file, "--device", "cpu", "--dtype", dtype, "--out", "got"})) {
      all += text(row["tensor"].get<std::string>(), ' ', row["status"].get<std::string>(), ' ');
    }
    return text(all, Safetensors(shell.path / "got").dtype("out.y"));
  };
  const auto stored_as = [](DType dtype) {
    return [dtype](NamedTensors& t) {
      for (const char* name : {"in.x", "in.weight", "cot.y"}) t[name] = t[name].copy({dtype});
    };
  };
  const auto without = [](const char* name) {
    return [name](NamedTensors& t) {
      for (const char* dropped : {"grad.x", "grad.weight", name}) t.erase(dropped);
    };
  };
  CHECK(replayed("bf16", stored_as(DType::fp64)) == "grad.weight PASS grad.x PASS out.y PASS bf16");
  CHECK(replayed("bf16", stored_as(DType::fp32)) == "grad.weight PASS grad.x PASS out.y PASS fp32");
  CHECK(replayed("fp64", without("out.y")) == "grad.weight SKIP grad.x SKIP out.y SKIP fp64");
  CHECK(replayed("fp32", without("cot.y")) == "out.y PASS fp32");
}

TEST_CASE("replay names what is wrong with a file") {
  const Shell shell;
  const auto refuses = [&](const std::string& words, const std::function<void(NamedTensors&, Metadata&)>& change) {
    shell.expect({"replay", shell.variant(change), "--device", "cpu"}, 2, {"my case.safetensors", words});
  };
  refuses("names no op", [](NamedTensors&, Metadata& m) { m.clear(); });
  refuses("rms_norm", [](NamedTensors&, Metadata& m) { m["op"] = "rmsnorm"; });
  refuses("eps", [](NamedTensors&, Metadata& m) { m["attrs"] = R"({"epsilon": 1})"; });
  refuses("eps", [](NamedTensors&, Metadata& m) { m["attrs"] = R"({"eps": "small"})"; });
  refuses("format_version is 2", [](NamedTensors&, Metadata& m) { m["format_version"] = "2"; });
  refuses("\\x1b[2J", [](NamedTensors&, Metadata& m) { m["dtype"] = "\x1b[2J"; });
  refuses("it has x, weight", [](NamedTensors& t, Metadata&) { t["in.bias"] = ones({1}); });
  refuses("must start with in.", [](NamedTensors& t, Metadata&) { t["x"] = ones({1}); });
  refuses("weight is missing", [](NamedTensors& t, Metadata&) { t.erase("in.weight"); });
  refuses("weight must have shape", [](NamedTensors& t, Metadata&) { t["in.weight"] = ones({3}, {DType::bf16}); });
  refuses("cot.y must have shape", [](NamedTensors& t, Metadata&) { t["cot.y"] = ones({3}); });
  refuses("no cotangent", [](NamedTensors& t, Metadata&) { t.erase("cot.y"); });
  shell.expect({"replay", "absent"}, 2, {"absent", "No such file"});
  shell.expect({"replay", "my case.safetensors", "--out", "./my case.safetensors"}, 2, {"overwrite"});
}

DEVICE_TEST_CASE("bench prints a row for each phase") {
  const Shell shell;
  shell.expect({"bench", "--list"}, 0, {"small_ops\n", "op_overhead\n", "rms_norm\n"});
  const std::vector<json> rows =
      shell.rows({"bench", "rms_norm", "--sample", "N=256 D=1024", "--device", text(device)});
  REQUIRE(rows.size() == 2);
  CHECK(rows[0]["phase"] == "fwd");
  CHECK(rows[1]["phase"] == "fwd+bwd");
  for (const json& row : rows) {
    CHECK(row["case"] == "rms_norm");
    CHECK(row["ms"] > 0);
    CHECK(row["roofline"] > 0);
    CHECK(row["deterministic"] == false);
    CHECK(row["gpu"].is_string() == (device == Device::cuda));
  }
  CHECK(rows[1]["peak_mib"] > rows[0]["peak_mib"]);
  shell.expect({"bench", "small_ops", "op_overhead", "--device", text(device)}, 0,
               {"us/op", "small_ops", "op_overhead"});
}

DEVICE_TEST_CASE("bench --sweep prints a row for each size that the op takes") {
  const Shell shell;
  const auto samples = [&](const Words& arguments) {
    Words found;
    for (const json& row : shell.rows(Words{"bench", "--device", text(device), "--sweep"} + arguments)) {
      CHECK(row["case"] == arguments[0]);
      CHECK(row["roofline"] > 0);
      CHECK(row.contains("path") == (device == Device::cuda));
      CHECK(row["value"].is_number() == (row["vary"] == "d,dh"));
      found.push_back(row["sample"]);
    }
    return found;
  };
  CHECK(samples({"swiglu", "--sample", "S=3x8"}) ==
        Words{"S=3x2", "S=3x4", "S=3x6", "S=3x7", "S=3x8", "S=3x12", "S=3x16"});
  CHECK(samples({"ttt", "--sample", "B=1 L=4 d=9", "--vary", "d,dh=0:5:4,7"}) ==
        Words{"d=4 dh=4 B=1 L=4", "d=7 dh=7 B=1 L=4"});
}

TEST_CASE("bench --sweep explains bad usage") {
  const Shell shell;
  const Words sweep{"bench", "--device", "cpu", "--sweep"};
  shell.expect(sweep, 2, {"--sweep needs the name of an op"});
  shell.expect({"bench", "ttt", "--vary", "d=4", "--device", "cpu"}, 2, {"--vary needs --sweep"});
  shell.expect(sweep + Words{"ttt", "--vary", "d"}, 2, {"names and values"});
  shell.expect(sweep + Words{"ttt", "--vary", "d=8:4:1"}, 2, {"FIRST:LAST:STEP"});
  shell.expect(sweep + Words{"ttt", "--vary", "d=1:99999:1"}, 2, {"more than 1000 values"});
  shell.expect(sweep + Words{"ttt_long", "--vary", "D=4"}, 2,
               {"no size, input or attribute \"D\"", "every value of D"});
}

DEVICE_TEST_CASE("bench --profile prints a row for each op and pass, and one for the rest") {
  const Shell shell;
  const Words command{"bench", "--profile", "small_ops", "--device", text(device)};
  shell.expect(command, 0, {"small_ops fwd+bwd", "tanh", "vjp", "500", "(outside ops)", "%"});
  double shares = 0, previous = 1;
  int outside = 0, tanh_calls = 0;
  for (const json& row : shell.rows(command)) {
    CHECK(row["case"] == "small_ops");
    CHECK(row["share"] <= previous);
    previous = row["share"];
    shares += previous;
    outside += static_cast<int>(row["op"].is_null());
    if (row["op"] == "tanh") tanh_calls += row["calls"].get<int>();
  }
  CHECK(shares == doctest::Approx(1));
  CHECK(outside == 1);
  CHECK(tanh_calls == 1000);
  shell.expect({"bench", "--profile"}, 2, {"--profile needs the name of a case"});
}
