#include <pullback/autograd/tape.h>
#include <pullback/check/differences.h>
#include <pullback/check/draw.h>
#include <pullback/check/gradcheck.h>
#include <pullback/check/reruns.h>

namespace pb {
namespace {

/// The inputs to differentiate, which want gradients until the scope ends.
class Variables : Pinned {
 public:
  explicit Variables(const CheckedInputs& inputs) {
    const auto is_real = [](const Tensor& input) { return input.defined() && is_float(input.dtype()); };
    borrowed_ = std::ranges::none_of(inputs.tensors, [&](const Tensor& t) { return is_real(t) && t.wants_grad(); });
    for (std::size_t i = 0; i < inputs.tensors.size(); ++i) {
      const Tensor& input = inputs.tensors[i];
      if (is_real(input) && (borrowed_ || input.wants_grad()))
        named["grad." + inputs.names[i]] = input.set_wants_grad();
    }
  }
  ~Variables() {
    for (const auto& [name, variable] : named) variable.set_wants_grad(!borrowed_);
  }

  NamedTensors named;

 private:
  bool borrowed_ = false;
};

NamedTensors by_position(const std::vector<Tensor>& outputs) {
  NamedTensors named;
  for (const Tensor& output : outputs) {
    require(output.defined(), "output ", named.size(), " of the function is undefined");
    named.emplace(text(named.size()), output);
  }
  return named;
}

/// The outputs and gradients. Draws the cotangents if there are none yet.
NamedTensors differentiate(const CheckedFunction& f, const CheckedInputs& inputs, const Variables& variables,
                           NamedTensors& cotangents, std::uint64_t seed) {
  const Scoped<Generator> rewound(generator(), generator());
  const Untaped hide_outer_tapes;
  Tape tape;
  const NamedTensors outputs = by_position(f(inputs.tensors));
  NamedTensors results, real;
  for (const auto& [name, output] : outputs) {
    results["out." + name] = output.detached().copy();
    if (is_float(output.dtype())) real[name] = output;
  }
  if (cotangents.empty()) cotangents = draw_cotangents(real, DType::fp32, seed);
  std::vector<Seed> seeds;
  for (const auto& [name, output] : real) {
    const auto found = cotangents.find(name);
    if (found == cotangents.end() || found->second.shape() != output.shape() || !tape.tracks(output)) continue;
    seeds.push_back({output, found->second.copy(output.options())});
  }
  const Gradients gradients = seeds.empty() ? Gradients() : tape.backward(std::move(seeds));
  for (const auto& [name, variable] : variables.named) {
    results[name] = gradients.contains(variable) ? gradients[variable] : zeros(variable.shape(), variable.options());
  }
  return results;
}

}  // namespace

CheckedInputs::CheckedInputs(std::vector<Tensor> list) : tensors(std::move(list)) {
  while (names.size() < tensors.size()) names.push_back(text(names.size()));
}

CheckedInputs::CheckedInputs(const NamedTensors& named) {
  for (const auto& [name, tensor] : named) {
    names.push_back(name);
    tensors.push_back(tensor);
  }
}

Report gradcheck(const CheckedFunction& f, const CheckedInputs& inputs, std::uint64_t seed) {
  const Variables variables(inputs);
  require(!variables.named.empty(), "gradcheck: there is no float input to check");
  for (const auto& [name, variable] : variables.named) {
    require(variable.dtype() == DType::fp64 && variable.device() == Device::cpu, "gradcheck: input ", name.substr(5),
            " must be fp64 on the CPU, got ", variable, " on ", variable.device());
  }
  NamedTensors cotangents;
  const NamedTensors results = differentiate(f, inputs, variables, cotangents, seed);
  require(!cotangents.empty(), "gradcheck: the function has no float output");
  detail::FiniteDifferences differences([&] { return by_position(f(inputs.tensors)); }, cotangents, seed);
  Report report;
  for (const auto& [name, variable] : variables.named) {
    Finding& found = report.findings.emplace_back(differences.check(variable, results.at(name)));
    found.tensor = name;
    found.seed = seed;
  }
  return report;
}

Report compare(const CheckedFunction& f, const CheckedFunction& reference, const CheckedInputs& inputs,
               CompareOptions options) {
  const Variables variables(inputs);
  NamedTensors cotangents;
  take_path_used();
  const NamedTensors got = differentiate(f, inputs, variables, cotangents, options.seed);
  const KernelPath path = take_path_used();
  const auto run_reference = [&](NamedTensors given) {
    return differentiate(reference, inputs, variables, given, options.seed);
  };
  const NamedTensors expected = run_reference(cotangents);
  require(got.size() == expected.size(), "compare: the function has ", got.size() - variables.named.size(),
          " outputs, but the reference has ", expected.size() - variables.named.size());

  TensorOptions narrowest{DType::fp64, Device::cpu};
  const auto include = [&](const Tensor& tensor) {
    if (!tensor.defined() || !is_float(tensor.dtype())) return;
    narrowest = {coarser(narrowest.dtype, tensor.dtype()), std::max(narrowest.device, tensor.device())};
  };
  std::ranges::for_each(inputs.tensors, include);
  for (const auto& [name, result] : got) include(result);

  detail::Reruns reruns(cotangents, run_reference);
  Report report;
  for (const auto& [name, result] : got) {
    Criteria criteria{.tolerance = options.tolerance.value_or(default_tolerance(narrowest.dtype))};
    reruns.attach(criteria, name);
    Finding& found = report.findings.emplace_back(judge(result, expected.at(name), criteria));
    found.tensor = name;
    found.seed = options.seed;
    found.options = narrowest;
    found.path = path;
  }
  return report;
}

}  // namespace pb
