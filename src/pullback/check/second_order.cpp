#include <pullback/autograd/recording.h>
#include <pullback/check/differences.h>
#include <pullback/check/draw.h>
#include <pullback/check/execute.h>
#include <pullback/check/second_order.h>
#include <pullback/ops/copy.h>

namespace pb::detail {
namespace {

/// A case's gradients as a function of its inputs and cotangents, in fp64.
class VjpFunction {
 public:
  VjpFunction(const Case& subject, std::uint64_t seed) : case_(subject), seed_(seed) {
    const std::set<std::string> differentiable = differentiable_inputs(subject);
    for (const auto& [name, input] : subject.inputs) {
      const Tensor& copy = inputs_[name] = input.copy({subject.input_dtype(name, DType::fp64), Device::cpu});
      if (differentiable.contains(name)) variables["in." + name] = copy.set_wants_grad();
    }
  }

  NamedTensors operator()() {
    const Scoped<Generator> rewound(generator(), {});
    const AnyOp op = case_.make_op(DType::fp64);
    Tape tape;
    for (const auto& [name, input] : inputs_) {
      op.set(name, is_overwritten(*case_.op, case_.field(name)) ? clone(input, in_checker) : input);
    }
    call(op, in_checker);
    NamedTensors outputs = op.tensors(Role::output), gradients;
    std::erase_if(outputs, [&](const auto& output) { return !tape.tracks(output.second); });
    if (outputs.empty()) return gradients;
    if (cotangents_.empty()) draw_cotangents_for(outputs);
    std::vector<Seed> seeds;
    for (const auto& [name, output] : outputs) seeds.push_back({output, cotangents_.at(name)});
    const Gradients found = tape.backward(std::move(seeds));
    for (const auto& [name, input] : inputs_) {
      if (found.contains(input)) gradients["grad." + name] = found[input];
    }
    return gradients;
  }

  /// The gradients of the sum of <weight, gradient> over the results, by variable. It draws the weights.
  NamedTensors differentiate(NamedTensors& weights) {
    const Untaped hide_outer_tapes;
    Tape outer;
    const NamedTensors gradients = (*this)();
    NamedTensors second;
    if (gradients.empty()) return second;
    weights = draw_cotangents(gradients, DType::fp32, seed_ + 1);
    std::vector<Seed> seeds;
    for (const auto& [name, gradient] : gradients) seeds.push_back({gradient, weights.at(name)});
    const Gradients found = outer.backward(std::move(seeds));
    for (const auto& [name, variable] : variables) {
      second[name] = found.contains(variable) ? found[variable] : zeros(variable.shape(), variable.options());
    }
    return second;
  }

  NamedTensors variables;

 private:
  void draw_cotangents_for(const NamedTensors& outputs) {
    const Untaped untaped;
    for (const auto& [name, drawn] : draw_cotangents(outputs, DType::fp32, seed_)) {
      variables["cot." + name] = cotangents_[name] = drawn.copy(outputs.at(name).options()).set_wants_grad();
    }
  }

  const Case& case_;
  std::uint64_t seed_;
  NamedTensors inputs_, cotangents_;
};

}  // namespace

std::vector<Finding> check_second_order(const Case& subject, std::uint64_t seed) {
  VjpFunction function(subject, seed);
  NamedTensors weights, second;
  try {
    second = function.differentiate(weights);
  } catch (const NoHigherDerivatives&) {
    return {};
  }
  std::vector<Finding> findings;
  if (second.empty()) return findings;
  FiniteDifferences differences(std::ref(function), weights, seed);
  for (const auto& [name, gradient] : second) {
    findings.emplace_back(differences.check(function.variables.at(name), gradient)).tensor = name;
  }
  return findings;
}

bool has_higher_derivatives(const OpDef& op) {
  const Samples samples = samples_of(op);
  const auto sample = std::ranges::find(samples.all, Sample::Kind::test, &Sample::kind);
  if (!op.differentiable() || sample == samples.all.end()) return false;
  try {
    const Case drawn = draw_case(op, *sample, {DType::fp32}, 0);
    NamedTensors weights;
    return !VjpFunction(drawn, 0).differentiate(weights).empty();
  } catch (const Error&) {
    return false;  // any other fault of the op is for the checker to report
  }
}

}  // namespace pb::detail
