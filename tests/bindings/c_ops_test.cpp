// Every op through the C API, held to the same call in C++.
#include <pullback/check/draw.h>
#include <pullback/check/execute.h>
#include <pullback/check/second_order.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/copy.h>

#include <nlohmann/json.hpp>

#include "autograd/toy_ops.h"
#include "c_caller.h"

using namespace pb;
using namespace pb::testing;

namespace pb::c_api {
void add_ops(Registry& registry) {
  add_builtin_ops(registry);
  registry.add<toy::Cube>();
  registry.add<toy::Increment>();
  registry.add<toy::Noisy>();
  registry.add<toy::Normalize>();
  registry.add<toy::ScaleInPlace>();
}
}  // namespace pb::c_api

namespace {

using Json = nlohmann::json;

Registry all_ops() {
  Registry registry;
  c_api::add_ops(registry);
  return registry;
}

Json description(const char* op) {
  const char* json = nullptr;
  ok(pb_op_describe(op, &json));
  return Json::parse(json);
}

void check_identical(const NamedTensors& got, const NamedTensors& expected) {
  REQUIRE(got.size() == expected.size());
  for (const auto& entry : expected) {
    INFO(entry.first);
    CHECK(identical(got.at(entry.first), entry.second));
  }
}

/// The names, shapes, dtypes and devices.
std::string outline(const NamedTensors& tensors) {
  std::string all;
  for (const auto& [name, tensor] : tensors) all += text(name, ": ", tensor, " on ", tensor.device(), '\n');
  return all;
}

/// One case in C++, and then in C by each route.
class Comparer {
 public:
  Comparer(const Case& subject, TensorOptions options, std::set<std::string> wanted)
      : case_(subject), options_(options), wanted_(std::move(wanted)), attrs_(subject.make_op(options.dtype).attrs()) {
    const AnyOp op = case_.make_op(options.dtype);
    for (const auto& [name, input] : inputs()) op.set(name, input.set_wants_grad(wanted_.contains(name)));
    const Scoped seeded(generator(), Generator{.seed = seed});
    Saved saved = forward(op);
    outputs = op.tensors(Role::output);
    for (const auto& [name, input] : op.tensors(Role::input)) {
      if (case_.field(name).has(Flag::mutated)) mutated_[name] = input;
    }
    NamedTensors differentiable = outputs;
    std::erase_if(differentiable,
                  [&](const auto& x) { return !case_.field(x.first).differentiable() || !is_float(x.second.dtype()); });
    cotangents_ = case_.expected.empty() ? draw_cotangents(differentiable, options.dtype, 1) : case_.cotangents;
    for (auto& [name, cotangent] : cotangents_) cotangent = cotangent.copy(outputs.at(name).options());
    gradients = vjp(std::move(saved), cotangents_);
  }

  void check() const {
    const CCall call(case_.op->name, attrs_);
    const NamedTensors given = inputs();
    prepare(call, given, 0);
    ok(pb_call_forward(call));
    check_identical(call.get_all(PB_OUTPUT), outputs);
    for (const auto& [name, written] : mutated_) CHECK(identical(given.at(name), written));

    const NamedTensors saved = call.get_all(PB_SAVED);
    check_inference(saved);
    for (int repeat = 0; repeat < 2; ++repeat) {  // a VJP that wrote to what it was given would differ now
      const CCall restored(case_.op->name, attrs_);
      prepare(restored, given, PB_SHAPE_ONLY);
      restored.set_all(PB_SAVED, saved);
      check_vjp(restored);
    }
    check_vjp(call);
  }

  /// Holds the VJP of the VJP to nested tapes. The gradients serve as their own cotangents.
  void check_second_order() const {
    const CCall first(case_.op->name, attrs_);
    prepare(first, inputs(), 0);
    ok(pb_call_forward(first));
    NamedTensors saved = first.get_all(PB_SAVED);
    const char* description = nullptr;
    ok(pb_op_describe(case_.op->name, &description));
    if (nlohmann::json::parse(description).at("composes_higher") &&
        std::ranges::any_of(saved, [given = inputs()](const auto& x) { return !given.contains(x.first); }))
      saved.merge(inputs());
    const auto pull_back = [&](const NamedTensors& cotangents) {
      const CCall restored(case_.op->name, attrs_);
      prepare(restored, inputs(), PB_SHAPE_ONLY);
      restored.set_all(PB_SAVED, saved);
      restored.set_all(PB_COTANGENT, cotangents);
      ok(pb_call_vjp(restored));
      return restored.get_all(PB_GRADIENT);
    };
    NamedTensors cotangents = cotangents_;
    for (const auto& [name, gradient] : gradients) cotangents["2:" + name] = gradient;
    const NamedTensors direct = pull_back(cotangents);
    NamedTensors of_outputs = direct;
    std::erase_if(of_outputs, [&](const auto& x) { return !outputs.contains(x.first); });
    const NamedTensors indirect = pull_back(of_outputs);
    for (const auto& [name, expected] : by_nested_tapes()) {
      INFO(name);
      Tensor got = zeros(expected.shape(), expected.options());
      for (const NamedTensors* part : {&direct, &indirect}) {
        if (part->contains(name)) got = got + part->at(name);
      }
      CHECK_LE(relative_error(got + 1, expected + 1),
               options_.dtype == DType::fp64 ? 1e-9 : 1e-4);  // some are 0 but for rounding
    }
  }

  NamedTensors outputs, gradients;

 private:
  static constexpr std::uint64_t seed = 7;

  NamedTensors inputs() const {
    NamedTensors made;
    for (const auto& [name, source] : case_.inputs)
      made[name] = source.copy({case_.input_dtype(name, options_.dtype), options_.device});
    return made;
  }

  /// By the names that the C API gives them.
  NamedTensors by_nested_tapes() const {
    const Scoped seeded(generator(), Generator{.seed = seed});
    const AnyOp op = case_.make_op(options_.dtype);
    NamedTensors variables;
    Tape outer;
    Tape inner;
    for (const auto& [name, input] : inputs()) {
      if (wanted_.contains(name)) variables[name] = input.set_wants_grad();
      op.set(name, clone(input));  // the op may work in place
    }
    call(op, Location());
    std::vector<Seed> seeds, second_seeds;
    for (const auto& [name, output] : op.tensors(Role::output)) {
      if (inner.tracks(output))
        seeds.push_back({output, variables["1:" + name] = cotangents_.at(name).copy().set_wants_grad()});
    }
    const Gradients first = inner.backward(std::move(seeds));
    for (const std::string& name : wanted_) {
      if (first.contains(variables.at(name))) second_seeds.push_back({first[variables.at(name)], gradients.at(name)});
    }
    const Gradients second = outer.backward(std::move(second_seeds));
    for (auto& [name, x] : variables) x = second.contains(x) ? second[x] : zeros(x.shape(), x.options());
    return variables;
  }

  void prepare(const CCall& call, const NamedTensors& given, std::uint32_t flags) const {
    ok(pb_call_set_seed(call, seed));
    for (const auto& [name, input] : given)
      call.set(PB_INPUT, name, input, flags | (wanted_.contains(name) ? PB_WANTS_GRAD : 0));
  }

  void check_inference(NamedTensors saved) const {
    const CCall call(case_.op->name, attrs_);
    prepare(call, inputs(), PB_SHAPE_ONLY);
    ok(pb_call_infer(call));
    CHECK_EQ(outline(call.get_all(PB_OUTPUT)), outline(outputs));
    for (const FieldDef& field : case_.op->fields) {
      if (field.role == Role::aux && field.has(Flag::optional)) saved.erase(field.name);
    }
    CHECK_EQ(outline(call.get_all(PB_SAVED)), outline(saved));
  }

  void check_vjp(const CCall& call) const {
    call.set_all(PB_COTANGENT, cotangents_);
    ok(pb_call_vjp(call));
    check_identical(call.get_all(PB_GRADIENT), gradients);
  }

  const Case& case_;
  TensorOptions options_;
  std::set<std::string> wanted_;
  std::string attrs_;
  NamedTensors mutated_, cotangents_;
};

}  // namespace

DEVICE_TEST_CASE("C API: every reference case passes, with the bits that C++ gives") {
  const Registry registry = all_ops();
  int cases = 0;
  for (const auto& entry : std::filesystem::directory_iterator("tests/cases")) {
    if (entry.is_directory()) continue;
    const Case subject = load_case(entry.path(), registry);
    ++cases;
    for (const DType dtype : {DType::fp64, DType::fp32, DType::bf16}) {
      if (device == Device::cuda && dtype == DType::fp64) continue;
      INFO(text(entry.path().string(), " in ", dtype));
      const Comparer comparer(subject, {dtype, device}, detail::differentiable_inputs(subject));
      comparer.check();
      if (dtype == DType::bf16) continue;  // the checker judges these bits, with each op's own bounds
      for (const auto& [name, expected] : subject.expected) {
        const NamedTensors& results = name.starts_with("out.") ? comparer.outputs : comparer.gradients;
        CHECK(relative_error(results.at(name.substr(name.find('.') + 1)), expected) <=
              (dtype == DType::fp64 ? 1e-9 : 1e-4));
      }
    }
  }
  CHECK(cases > 0);
}

DEVICE_TEST_CASE("C API: every op's samples give the bits that C++ gives") {
  const TensorOptions options{DType::bf16, device};
  for (const OpDef* op : all_ops().ops()) {
    if (op->is(op_def<toy::Increment>()) && device == Device::cuda) continue;
    for (const Sample& sample : samples_of(*op).all) {
      if (sample.kind != Sample::Kind::test) continue;
      INFO(text(op->name, ' ', sample.spec));
      const Case subject = draw_case(*op, sample, options, 0);
      const std::set<std::string> wanted = detail::differentiable_inputs(subject);
      Comparer(subject, options, wanted).check();
      if (wanted.size() > 1) Comparer(subject, options, {*wanted.rbegin()}).check();
    }
  }
}

DEVICE_TEST_CASE("C API: every op that has second derivatives in C++ has the same here") {
  const TensorOptions options{device == Device::cpu ? DType::fp64 : DType::fp32, device};
  int compared = 0;
  for (const OpDef* op : all_ops().ops()) {
    if (!detail::has_higher_derivatives(*op)) continue;
    const Samples samples = samples_of(*op);
    const Sample& sample = *std::ranges::find(samples.all, Sample::Kind::test, &Sample::kind);
    INFO(text(op->name, ' ', sample.spec));
    const Case subject = draw_case(*op, sample, options, 0);
    const std::set<std::string> wanted = detail::differentiable_inputs(subject);
    CHECK_NOTHROW(Comparer(subject, options, wanted).check_second_order());
    if (wanted.size() > 1) CHECK_NOTHROW(Comparer(subject, options, {*wanted.rbegin()}).check_second_order());
    ++compared;
  }
  CHECK(compared > 0);
}

TEST_CASE("C API: the ops are listed and described") {
  const std::vector<const OpDef*> ops = all_ops().ops();
  std::size_t count = 0;
  ok(pb_op_count(&count));
  REQUIRE(count == ops.size());
  const char* name = nullptr;
  for (std::size_t i = 0; i < count; ++i) {
    ok(pb_op_name(i, &name));
    CHECK(std::string(name) == ops[i]->name);
    const Json op = description(name);
    Json defaults = Json::object();
    for (const Json& attr : op["attrs"]) defaults[attr["name"].get<std::string>()] = attr["default"];
    CHECK(defaults == Json::parse(AnyOp(*ops[i]).attrs()));
  }
  CHECK_STATUS(pb_op_name(count, &name), PB_BAD_INPUT, "outside");
  CHECK(name == nullptr);

  const Json scale = description("scale_");
  CHECK(scale["differentiable"] == true);
  CHECK(scale["attrs"] == Json::parse(R"([{"name": "factor", "type": "float", "default": 2.0}])"));
  CHECK(scale["outputs"] == Json::parse(R"([{"name": "y", "pattern": "*S", "dtype": null, "list": false,
      "optional": false, "differentiable": true, "frozen": false, "mutated": false, "held": false, "wide": false,
      "saved": false, "saved_for": null, "view_of": null, "in_place_of": "x"}])"));
  CHECK(description("increment")["inputs"][0]["mutated"] == true);
  CHECK(description("increment")["differentiable"] == false);
  CHECK(description("normalize")["aux"][0]["held"] == true);
  CHECK(description("normalize")["aux"][1]["optional"] == true);
  CHECK(description("split")["outputs"][0]["list"] == true);
  CHECK(description("split")["outputs"][0]["view_of"] == "x");
  CHECK(description("nsa_select")["outputs"][0]["dtype"] == "int32");
  CHECK(description("uniform")["attrs"][1]["choices"][2] == "bf16");
}

TEST_CASE("C API: shapes are inferred for the GPU without one") {
  const CCall call("rms_norm");
  call.set(PB_INPUT, "x", Tensor::placeholder({Index{1} << 40, 8}, {DType::bf16, Device::cuda}), PB_SHAPE_ONLY);
  call.set(PB_INPUT, "weight", Tensor::placeholder({8}, {DType::bf16, Device::cuda}), PB_SHAPE_ONLY);
  ok(pb_call_infer(call));
  CHECK(outline(call.get_all(PB_OUTPUT)) == "y: bf16[1099511627776, 8] on cuda\n");
  CHECK(call.get_all(PB_SAVED).empty());
  CHECK_STATUS(pb_call_forward(call), PB_BAD_INPUT, "rms_norm: x is PB_SHAPE_ONLY");
}

TEST_CASE("C API: a held value is taken as given") {
  const CCall call("normalize");
  call.set(PB_INPUT, "x", tensor({1.0F, 2.0F}));
  call.set(PB_INPUT, "peak", ones({2}));
  CHECK_STATUS(pb_call_forward(call), PB_BAD_INPUT, "normalize: peak must have shape");
  call.set(PB_INPUT, "peak", full({}, 4));
  ok(pb_call_forward(call));
  CHECK(call.get(PB_OUTPUT, "y").to_vector() == std::vector{0.25, 0.5});
}

TEST_CASE("C API: the gradient through an integer output is zero") {
  const CCall call("cast", R"({"dtype": "int32"})");
  call.set(PB_INPUT, "x", ones({3}), PB_WANTS_GRAD);
  ok(pb_call_forward(call));
  ok(pb_call_vjp(call));
  CHECK(identical(call.get(PB_GRADIENT, "x"), zeros({3})));
}
