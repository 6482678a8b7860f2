#include <pullback/autograd/dispatch.h>
#include <pullback/check/draw.h>
#include <pullback/check/exact_call.h>
#include <pullback/check/reruns.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/nf4.h>

#include <cmath>
#include <future>
#include <random>

namespace pb::detail {
namespace {

template <class F>
auto on_fresh_thread(F f) {
  return std::async(std::launch::async, std::move(f)).get();
}

/// Decoding one of the inputs in `names` gives what `call.unquantized` has for it.
KernelOverride undo_quantisation(const ExactCall& call, const std::map<const void*, std::string>& names) {
  return replace_kernel<ops::Nf4Dequantize>(Device::cpu, Pass::forward, [&](ops::Nf4Dequantize& op) {
    const auto name = names.find(op.packed.address());
    const Tensor weight = call.unquantized && name != names.end() ? call.unquantized(name->second) : Tensor();
    if (!weight.defined()) return op.cpu();
    require<InputError>(weight.shape() == op.shape, "the unquantised weight must have shape ", op.shape, ", got ",
                        weight);
    assign(op.weight, weight.detached().copy(op.weight.options()));
  });
}

NamedTensors run(const ExactCall& call) {
  const Case& subject = call.subject;
  generator() = call.random;
  const AnyOp op = subject.make_op(DType::fp64);
  if (std::ranges::any_of(op.def().attrs, [](const AttrDef& attr) { return attr.name == "device"; })) {
    op.set_attr("device", "cpu");
  }
  NamedTensors results;
  std::map<const void*, std::string> names;
  const KernelOverride decoder = undo_quantisation(call, names);
  for (const auto& [name, input] : subject.inputs) {
    const Tensor wide = input.copy({subject.input_dtype(name, DType::fp64), Device::cpu});
    names[wide.address()] = name;
    op.set(name, call.wanted.contains(name) ? wide.set_wants_grad() : wide);
    if (subject.field(name).has(Flag::mutated)) results["out." + name] = wide;
  }
  Saved saved = forward(op);
  if (call.wanted.empty()) {
    for (const auto& [name, output] : op.tensors(Role::output)) results["out." + name] = output.detached();
    return results;
  }
  for (const FieldRef& field : saved.op.fields()) {
    const auto real = call.saved_outputs.find(field.name());
    if (real == call.saved_outputs.end() || !field->defined() || field->is_placeholder()) continue;
    field->set(real->second.copy(field->options()));
    field->state.version = field->storage().version();
  }
  results.clear();
  for (const auto& [name, gradient] : vjp(std::move(saved), subject.cotangents)) results["grad." + name] = gradient;
  return results;
}

/// Changes each element of a tensor by a relative `step`, up or down.
class Shaker : public Observer {
 public:
  static constexpr double step = 0x1p-7;

  Tensor shaken(const Tensor& x) {
    std::vector<double> values = x.to_vector();
    for (double& value : values) value *= (random_() & 1U) != 0 ? 1 + step : 1 - step;
    return tensor(values, x.shape());
  }

  /// A composition runs again in its VJP, and so reads no saved outputs but those of its parts.
  void after(const OpEvent& event) override {
    if (event.pass != Pass::forward || event.depth != 1) return;
    for (const FieldRef& field : event.op.fields()) {
      if (field.def->role != Role::output || !field.def->has(Flag::saved) || !field->defined()) continue;
      if (field->dtype() != DType::fp64 || !field->is_dense()) continue;
      std::ranges::copy(shaken(field->detached()).to_vector(), Buffer(*field).data<double>());
    }
  }

 private:
  std::mt19937_64 random_;  // NOLINT(bugprone-random-generator-seed): a verdict must repeat
};

/// How far each element of a gradient moves for a relative change in each element of the saved outputs.
Tensor sensitivity(const ExactCall& call, const std::string& name) {
  constexpr int draws = 4;
  constexpr double step = Shaker::step;
  const OpDef& def = *call.subject.op;
  const bool is_composed = def.vjp.cpu == nullptr && def.vjp.portable == nullptr;
  Shaker shaker;
  const Tensor& exact = call.subject.expected.at(name);
  const std::vector<double> centre = exact.to_vector();
  std::vector<double> sums(centre.size());
  for (int draw = 0; draw < draws; ++draw) {
    ExactCall shaken = call;
    for (auto& [output_name, output] : shaken.saved_outputs) output = shaker.shaken(output);
    std::optional<ObserverScope> shaking;
    if (is_composed) shaking.emplace(shaker);
    const std::vector<double> moved = run(shaken).at(name).to_vector();
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += std::pow((moved[i] - centre[i]) / step, 2);
  }
  for (double& sum : sums) sum = std::isfinite(sum) ? std::sqrt(sum / draws) : 0;
  return tensor(sums, exact.shape());
}

/// The relative noise of the op's arithmetic on these inputs: twice what its forward showed, or that of a long sum.
double noise_of(const ExactCall& call, DType dtype) {
  ExactCall forward_only = call;
  forward_only.wanted.clear();
  const NamedTensors exact = run(forward_only);
  double noise = dtype == DType::fp64 ? 0x1p-48 : 0x1p-19;  // 32 roundings: two sums of 256 terms
  for (const auto& [name, output] : call.saved_outputs) {
    noise = std::max(noise, 2 * pb::judge(output, exact.at("out." + name), {.tolerance = HUGE_VAL}).error);
  }
  return noise;
}

/// The default, unless all the op's samples allow another.
double tolerance_of(const Samples& samples, DType dtype) {
  std::optional<double> least;
  for (const Sample& sample : samples.all) {
    if (sample.kind != Sample::Kind::test) continue;
    const double own = sample.tolerances.contains(dtype) ? sample.tolerances.at(dtype) : default_tolerance(dtype);
    least = std::min(own, least.value_or(own));
  }
  return least.value_or(default_tolerance(dtype));
}

Reruns reruns_of(const ExactCall& call) {
  const auto with_cotangents = [&call](const NamedTensors& cotangents) {
    ExactCall other = call;
    other.subject.cotangents = cotangents;
    return run(other);
  };
  const auto with_nan_inputs = [&call] {
    ExactCall other = call;
    other.subject.inputs = poisoned(call.subject.inputs);
    return run(other);
  };
  return {call.subject.cotangents, with_cotangents, with_nan_inputs};
}

/// A gradient may cancel against a saved output, as those of attention's queries and keys do, and leave only the
/// rounding of the terms. It is allowed that much, never the whole tolerance of them, and `sample` takes note.
Finding judge_numbers(const ExactCall& call, const std::string& name, const Tensor& got, DType dtype, Criteria criteria,
                      Sample& sample) {
  const Tensor& expected = call.subject.expected.at(name);
  Finding found = pb::judge(got, expected, criteria);
  if (found.status == Status::pass || call.saved_outputs.empty()) return found;
  const Tensor terms = sensitivity(call, name) * std::min(noise_of(call, dtype) / criteria.tolerance, 1.0);
  criteria.terms = [&] { return Tensor(terms); };
  found = pb::judge(got, expected, criteria);
  if (found.status == Status::pass) sample.cancels(name, root_mean_square(terms.to_vector()));
  return found;
}

ExactCall::Verdict judge_all(const ExactCall& call, const NamedTensors& got, DType dtype) {
  const Samples samples = samples_of(*call.subject.op);
  Reruns reruns = reruns_of(call);
  ExactCall::Verdict verdict;
  for (const auto& [name, expected] : call.subject.expected) {
    Finding found;
    const auto result = got.find(name);
    if (result == got.end()) {
      found = failure("the op did not compute it");
    } else if (!samples.comparison || result->second.shape() != expected.shape()) {
      const DType narrowest = is_float(result->second.dtype()) ? coarser(dtype, result->second.dtype()) : dtype;
      Criteria criteria{.tolerance = tolerance_of(samples, narrowest)};
      verdict.sample.tolerance(narrowest, criteria.tolerance);
      reruns.attach(criteria, name);
      found = judge_numbers(call, name, result->second, narrowest, criteria, verdict.sample);
    } else if (const auto problem = samples.comparison(name, result->second, expected, call.subject.inputs)) {
      found = failure(*problem);
    }
    found.tensor = name;
    verdict.findings.push_back(std::move(found));
  }
  return verdict;
}

}  // namespace

NamedTensors ExactCall::results() const {
  return on_fresh_thread([this] { return run(*this); });
}

ExactCall::Verdict ExactCall::judge(const NamedTensors& got, DType dtype) const {
  return on_fresh_thread([&] { return judge_all(*this, got, dtype); });
}

}  // namespace pb::detail
