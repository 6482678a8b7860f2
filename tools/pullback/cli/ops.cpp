#include <pullback/check/draw.h>
#include <pullback/check/second_order.h>
#include <pullback/cli/builtin.h>

namespace pb::cli {
namespace {

/// "bias?[D]" for an optional tensor, and "parts...[*S]" for a list.
std::vector<std::string> tensors_of(const OpDef& op, Role role) {
  std::vector<std::string> all;
  for (const FieldDef& field : op.fields) {
    if (field.role != role) continue;
    all.push_back(text(field.name, field.is_list ? "..." : "", field.has(Flag::optional) ? "?" : "",
                       field.shape.is_free() ? "" : text(field.shape)));
  }
  return all;
}

std::vector<std::string> attrs_of(const OpDef& op) {
  std::vector<std::string> names;
  names.reserve(op.attrs.size());
  for (const AttrDef& attr : op.attrs) names.push_back(attr.name);
  return names;
}

std::vector<std::string> specs_of(const OpDef& op, Sample::Kind kind) {
  std::vector<std::string> specs;
  for (const Sample& sample : samples_of(op).all) {
    if (sample.kind == kind) specs.push_back(sample.spec);
  }
  return specs;
}

struct Ops {
  std::vector<std::string> names;
  bool json = false;

  std::vector<Option> options() {
    return {option("OP", names, "Ops to describe, with their defaults and samples (default: list all)"),
            option("--json", json, "Print one JSON object a line")};
  }

  void describe(const OpDef& op) const {
    const auto inputs = tensors_of(op, Role::input), outputs = tensors_of(op, Role::output), attrs = attrs_of(op);
    const auto samples = specs_of(op, Sample::Kind::test);
    const bool twice = pb::detail::has_higher_derivatives(op);
    if (json) {
      return print_json({{"op", op.name},
                         {"inputs", inputs},
                         {"attrs", attrs},
                         {"outputs", outputs},
                         {"differentiable", op.differentiable()},
                         {"higher_derivatives", twice},
                         {"samples", samples}});
    }
    print_line(text(op.name, '(', comma_separated(inputs), attrs.empty() ? "" : "; ", comma_separated(attrs), ") -> ",
                    outputs.empty() ? "nothing" : comma_separated(outputs),
                    op.differentiable() && !twice ? " (first derivatives only)" : ""));
    if (names.empty()) return;
    if (!attrs.empty()) print_line("  defaults: " + AnyOp(op).attrs());
    for (const std::string& spec : samples) print_line("  sample: " + spec);
    for (const std::string& spec : specs_of(op, Sample::Kind::bench)) print_line("  benchmark: " + spec);
  }

  int run(const Program& program) const {
    for (const OpDef* op : chosen_ops(program.registry, names)) describe(*op);
    return 0;
  }
};

}  // namespace

std::vector<const OpDef*> chosen_ops(const Registry& registry, const std::vector<std::string>& names) {
  std::vector<const OpDef*> ops;
  ops.reserve(names.size());
  for (const std::string& name : names) ops.push_back(&registry.at(name));
  return names.empty() ? registry.ops() : ops;
}

Command ops_command() { return command<Ops>("ops", "List the ops, with their inputs, attributes and outputs"); }

}  // namespace pb::cli
