#include <pullback/check/coverage.h>
#include <pullback/check/draw.h>

#include <nlohmann/json.hpp>

namespace pb::detail {
namespace {

using Json = nlohmann::json;

/// "grad.parts" for "grad.parts.1".
std::string without_item(const std::string& result) { return result.substr(0, result.find('.', result.find('.') + 1)); }

}  // namespace

void Coverage::add(Trial& trial, const Target& target, KernelPath path) {
  auto& witnesses = witnesses_[{target.options.device, target.options.dtype, path}];
  const auto is_open = [&](const std::string& result) {
    const auto found = witnesses.find(without_item(result));
    return found == witnesses.end() || !found->second;
  };
  for (const auto& [result, rejected] : trial.rejects_zeros(target, is_open)) {
    std::optional<std::string>& witness = witnesses[without_item(result)];
    if (rejected) witness = trial.sample().spec;
  }
}

std::vector<Trial*> Coverage::telling_trials() const {
  const bool needs_gradcheck = std::ranges::any_of(trials_, &Trial::is_gradchecked);
  std::vector<Trial*> telling;
  for (const auto& trial : trials_) {
    if (trial->is_gradchecked() || !needs_gradcheck) telling.push_back(trial.get());
  }
  return telling;
}

std::string Coverage::fault_of(const FieldDef& input) const {
  for (const Trial* trial : telling_trials()) {
    for (const auto& [name, tensor] : trial->subject().inputs) {
      if (&trial->subject().field(name) == &input && tensor.numel() > 0) return {};
    }
  }
  return text("no sample exercises the input ", input.name,
              ", so its use and its gradient are unchecked; add one with ",
              input.is_list || input.shape.is_free() ? input.name + "=SHAPE" : '+' + input.name);
}

/// An attribute that changes no result in any sample is taken for a hint, such as a tile's size.
std::string Coverage::fault_of(const AttrDef& attr) const {
  const Json usual = Json::parse(AnyOp(def_).attrs()).at(attr.name);
  const auto with = [&](const Json& value) { return Json{{attr.name, value}}.dump(); };
  Json other = usual;
  std::vector<Trial*> trials = telling_trials();
  // An attribute may itself rule out gradcheck. The sample then names it first in its reason.
  for (const auto& trial : trials_) {
    if (trial->sample().no_gradcheck_reason.starts_with(attr.name + ' ')) trials.push_back(trial.get());
  }
  for (Trial* trial : trials) {
    const Json value = Json::parse(trial->subject().attrs).value(attr.name, usual);
    if (value == usual) continue;
    if (trial->depends_on(with(usual)).value_or(true)) return {};
    other = value;
  }
  if (other == usual) {
    return text("no sample exercises the attribute ", attr.name, ", so a kernel could ignore it; add one in which ",
                attr.name, " is not ", usual.dump());
  }
  for (Trial* trial : telling_trials()) {
    if (!trial->depends_on(with(other)).value_or(false)) continue;
    return text("the attribute ", attr.name, " has no effect in the samples that set it, so a kernel could ignore it;",
                " set it in \"", trial->sample().spec, '"');
  }
  return {};
}

Report Coverage::conclude(TensorOptions options, std::uint64_t seed) {
  Report report;
  const auto add = [&](Check check, const std::string& subject, const std::string& fault) -> Finding& {
    Finding& found = report.findings.emplace_back(fault.empty() ? Finding() : failure(fault));
    found.op = def_.name, found.seed = seed, found.check = check, found.options = options, found.tensor = subject;
    return found;
  };
  for (const FieldDef& field : def_.fields) {
    if (field.role == Role::input) add(Check::coverage, "in." + field.name, fault_of(field));
  }
  for (const AttrDef& attr : def_.attrs) {
    // A sample must run on either device; and the checker itself varies the dtype of an op that has no float input.
    const auto sets_dtype = [](const auto& trial) {
      return trial->subject().make_op(DType::fp64).attrs() != trial->subject().make_op(DType::bf16).attrs();
    };
    if (attr.name == "device" || (attr.name == "dtype" && std::ranges::any_of(trials_, sets_dtype))) continue;
    add(Check::coverage, attr.name, fault_of(attr));
  }
  if (samples_of(def_).find_padding) {
    add(Check::coverage, "padding", std::ranges::any_of(trials_, &Trial::has_padding) ? "" : "no sample has any");
  }
  for (const auto& [route, witnesses] : witnesses_) {
    for (const auto& [result, sample] : witnesses) {
      Finding& found =
          add(Check::zeros, result,
              sample ? ""
                     : "zeros in its place would pass every sample; add one in which it neither vanishes nor "
                       "cancels, or mark an input whose gradient is always zero `constant`");
      std::tie(found.options.device, found.options.dtype, found.path) = route;
      found.sample = sample.value_or("");
    }
  }
  return report;
}

}  // namespace pb::detail
