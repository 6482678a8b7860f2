#include <pullback/autograd/observer.h>
#include <pullback/autograd/tape.h>
#include <pullback/autograd/unfused.h>
#include <pullback/check/activations.h>
#include <pullback/check/judge.h>

namespace pb {
namespace {

struct Collector : Observer {
  explicit Collector(const NamedTensors& wanted) : wanted(wanted) {}

  void after(const OpEvent& event) override {
    const std::vector<FieldRef> fields = event.op.fields();
    const auto output = std::ranges::find_if(
        fields, [](const FieldRef& field) { return field.def->role == Role::output && field->defined(); });
    if (output == fields.end()) return;
    // From the innermost scope out, so that a part is listed before the whole that ends with it.
    for (std::size_t end = event.scope.size(); end != std::string_view::npos && end > 0;
         end = event.scope.rfind('.', end - 1)) {
      const std::string_view name = event.scope.substr(0, end);
      if (!wanted.contains(name)) continue;
      std::erase_if(results, [&](const auto& result) { return result.first == name; });
      results.emplace_back(name, (*output)->copy({(*output)->dtype(), Device::cpu}));
    }
  }

  const NamedTensors& wanted;
  std::vector<std::pair<std::string, Tensor>> results;
};

}  // namespace

Report compare_activations(const std::function<void()>& f, const NamedTensors& expected, double tolerance) {
  const Untaped untaped;
  const Unfused unfused;  // a fused op may span several modules
  Collector collector(expected);
  {
    const ObserverScope observing(collector);
    f();
  }
  Report report;
  NamedTensors unmet = expected;
  for (const auto& [name, result] : collector.results) {
    report.findings.emplace_back(judge(result, expected.at(name), {.tolerance = tolerance})).tensor = name;
    unmet.erase(name);
  }
  for (const auto& [name, tensor] : unmet) {
    report.findings.push_back(detail::failure("no op ran under this name", name));
  }
  return report;
}

}  // namespace pb
