#include <pullback/pullback.h>

#include "testing.h"

using namespace pb;

namespace {

struct Impostor {
  Out<""> y{};
  PB_OP("rms_norm", y);
  static void samples(Samples& /*s*/) {}
};

}  // namespace

TEST_CASE("a call by name equals the typed call") {
  const Tensor x = normal({3, 8}), w = normal({8});
  const NamedTensors outputs = call(builtin_ops().at("rms_norm"), {{"x", x}, {"weight", w}}, R"({"eps": 0.5})");
  CHECK(outputs.size() == 1);
  CHECK(testing::identical(outputs.at("y"), rms_norm(x, w, 0.5)));

  const NamedTensors joined = call(builtin_ops().at("concat"), {{"parts.0", x}, {"parts.1", x}}, R"({"axis": 1})");
  CHECK(joined.at("y").shape() == Shape{3, 16});
}

TEST_CASE("wrong names and types are errors that list the choices") {
  Registry registry = builtin_ops();
  const Tensor x = ones({2});
  CHECK_ERROR(registry.at("rmsnorm"), "no op \"rmsnorm\"", "rms_norm", "tanh");
  CHECK_ERROR(registry.add<Impostor>(), "two ops", "rms_norm");
  CHECK_ERROR(call(registry.at("pad"), {{"input", x}}), "pad", "no input \"input\"", "are x");
  CHECK_ERROR(call(registry.at("pad"), {}), "pad: x is missing");
  CHECK_ERROR(call(registry.at("pad"), {{"x", x}}, R"({"befor": 1})"), "befor", "axis, before, after, value");
  CHECK_ERROR(call(registry.at("pad"), {{"x", x}}, R"({"before": 1.5})"), "before must be an integer, got 1.5");
  CHECK_ERROR(call(registry.at("cast"), {{"x", x}}, R"({"dtype": "half"})"), "one of fp64, fp32, bf16");
  CHECK_ERROR(call(registry.at("pad"), {{"x", x}}, "[1]"), "JSON object");
  CHECK_ERROR(call(registry.at("pad"), {{"x", x}}, "{\"axis\":" + std::string(100000, '[')), "JSON object");
}

TEST_CASE("every op's attributes survive a round trip through JSON") {
  for (const OpDef* def : builtin_ops().ops()) {
    const AnyOp op(*def);
    const std::string attrs = op.attrs();
    op.set_attrs(attrs);
    CHECK(op.attrs() == attrs);
  }
  const AnyOp pad(op_def<ops::Pad>());
  pad.set_attr("value", "-inf");
  CHECK(pad.attrs() == R"({"axis":0,"before":0,"after":0,"value":"-inf"})");
}

TEST_CASE("a shape error names the op, the argument, the source of the size and the caller") {
  const Tensor x = zeros({8, 4, 16}, {DType::bf16});
  CHECK_ERROR(rms_norm(x, zeros({5}, {DType::bf16})),
              "rms_norm: weight must have shape [D] with D = 16 (from x: bf16[8, 4, 16]), got bf16[5]\n  called at "
              "registry_test.cpp:");
  CHECK_ERROR(rms_norm(x, zeros({16})), "rms_norm: weight must be bf16 (as is x), got fp32[16]");
  CHECK_ERROR(x + zeros({3}), "add: the shapes [8, 4, 16] and [3] do not broadcast", "registry_test.cpp:");
  CHECK_ERROR(exp(zeros({1}, {DType::int32})), "exp: x must be a float tensor");
}

GPU_TEST_CASE("tensors on different devices are an error, never a silent copy") {
  CHECK_ERROR(ones({2}) + ones({2}, {.device = Device::cuda}), "add: b is on cuda, but a is on cpu");
  CHECK_ERROR(to(ones({2}, {DType::fp64}), Device::cuda), "fp64", "only on the CPU");
}
