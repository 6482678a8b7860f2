#include <pullback/autograd/observer.h>
#include <pullback/check/bench.h>
#include <pullback/check/draw.h>

#include "testing.h"

using namespace pb;

namespace {

struct Varied {
  In<"*N D", constant> x;
  In<"D", constant, optional, wide> bias;
  In<"*N", DType::int32> ids;
  InList<"...", constant, optional> parts;
  double eps = 1;
  bool flag = false;
  PB_OP("varied", x, bias, ids, parts, eps, flag);

  void forward() {}
  static void samples(Samples& s) {
    s.fill([](Draw& d) { d.integers("ids", 10, 10 + d.size("N")); });
  }
};

Case draw(const std::string& spec, const Filler& filler = {}, std::uint64_t seed = 0) {
  return draw_case(op_def<Varied>(), {.spec = spec, .filler = filler}, {DType::bf16}, seed);
}

std::string inputs_of(const std::string& spec) {
  std::vector<std::string> all;
  for (const auto& [name, input] : draw(spec).inputs) all.push_back(text(name, ' ', input));
  return comma_separated(all);
}

}  // namespace

TEST_CASE("a spec gives sizes, shapes, optional inputs and attributes") {
  CHECK(inputs_of("N=2x3 D=4") == "ids int32[2, 3], x bf16[2, 3, 4]");
  CHECK(inputs_of("N= D=4 +bias") == "bias fp32[4], ids int32[], x bf16[4]");
  CHECK(inputs_of("x=5x6 +bias parts=2x3,1") ==
        "bias fp32[6], ids int32[5], parts.0 bf16[2, 3], parts.1 bf16[1], x bf16[5, 6]");
  CHECK(draw("N=1 D=1 eps=0.5").attrs == R"({"eps":0.5})");
}

TEST_CASE("a spec that does not fit its op says why") {
  CHECK_THROWS_AS(draw("N=1"), InputError);
  CHECK_ERROR(draw("N=1"), "varied: sample \"N=1\"", "the size D");
  CHECK_ERROR(draw("N=1 D=2 E=3"), "\"E\"", "D, N, bias, eps");
  CHECK_ERROR(draw("N=1 D=-2"), "D must hold sizes");
  CHECK_ERROR(draw("N=1 D=2x2"), "D must be one size");
  CHECK_ERROR(draw("N=1 D"), "NAME=VALUE");
  CHECK_ERROR(draw("N=1 D=2 flag=maybe"), "flag");
  CHECK_ERROR(draw("N=1 D=2", [](Draw& d) { d.normal("typo", 0, 1); }), "\"typo\"");
  CHECK_ERROR(draw("N=1 D=2", [](Draw& d) { d.values("x", {1}); }), "fewer values");
}

TEST_CASE("fillers run in order, and a seed repeats them") {
  const Filler filler = [](Draw& d) {
    d.map("ids", [](Index /*i*/, double id) { return -id; });
    d.uniform("x", 2, 3);
    d.normal("bias", 0, 1);
    d.values("parts", {1, 2});
  };
  const std::string spec = "N=4x50 D=2 parts=2,1";
  const Case drawn = draw(spec, filler);
  const std::vector<double> ids = drawn.inputs.at("ids").to_vector(), x = drawn.inputs.at("x").to_vector();
  CHECK(std::ranges::max(ids) <= -10);
  CHECK(std::ranges::min(ids) > -210);
  CHECK(std::ranges::min(ids) < -190);
  CHECK(std::ranges::min(x) >= 2);
  CHECK(std::ranges::max(x) <= 3);
  CHECK(drawn.inputs.at("parts.1").item() == 1);
  CHECK(draw(spec, filler).inputs.at("x").to_vector() == x);
  CHECK(draw(spec, filler, 1).inputs.at("x").to_vector() != x);
}

TEST_CASE("each size of a spec is emptied in turn") {
  CHECK(comma_separated(detail::emptied_specs(op_def<Varied>(), "D=3 N=2x3 +bias parts=3,2 eps=2")) ==
        "D=0 N=2x3 +bias parts=3,2 eps=2, D=3 N=0x3 +bias parts=3,0 eps=2, D=3 N=2x0 +bias parts=0,2 eps=2");
}

DEVICE_TEST_CASE("a benchmark runs the op's forward and VJP, and counts their memory") {
  struct Counter : Observer {
    void after(const OpEvent& event) override { calls[text(event.op.def().name, ' ', event.pass)]++; }
    std::map<std::string, int> calls;
  };
  const auto holds = [&](const char* name, const char* spec, Index tensors) {
    const std::vector<Benchmark> phases = benchmarks_of(builtin_ops().at(name), Sample{.spec = spec}.with_forward());
    REQUIRE(phases.size() == 2);
    CHECK(phases[0].phase == "fwd");
    const Index idle = memory_stats(device).live, each = Index{64} * 256 * 4;
    const Workload workload = phases[1].make({DType::fp32, device});
    Counter counter;
    const ObserverScope observed(counter);
    const Timing timing = measure(workload, device, 2);
    CHECK(counter.calls[text(name, " forward")] == 5);
    CHECK(counter.calls[text(name, " vjp")] == 5);
    CHECK((timing.peak_bytes - idle) / each == tensors);
  };
  holds("swiglu", "S=64x256", 6);
  holds("rope_", "B=1 T=64 H=4 D=64 P=64 Pairs=1", 2);
}
