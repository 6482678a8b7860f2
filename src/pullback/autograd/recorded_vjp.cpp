// VJPs that a tape can differentiate.
#include <pullback/autograd/call.h>
#include <pullback/autograd/recording.h>

namespace pb::detail {
namespace {

/// Runs the op's usual VJP, and records it as one step from `sources` to the gradients.
void record_kernel_vjp(const Saved& saved, std::span<const FieldRef> fields, const std::vector<Tensor>& sources,
                       Pullback pullback) {
  pull_back(saved, fields);
  std::vector<Tensor> gradients;
  for (const FieldRef& input : fields) {
    if (input->wants_grad()) gradients.push_back(input->grad);
  }
  Recording::current()->record(sources, gradients, std::move(pullback));
  auto gradient = gradients.begin();
  for (const FieldRef& input : fields) {
    if (input->wants_grad()) input->grad = *gradient++;
  }
}

/// A linear op's VJP is its transpose, so the VJP of that is the op.
Pullback linear_op_as_pullback(const Saved& saved) {
  return [saved](std::vector<Tensor> tangents) {
    const AnyOp op = saved.op;
    auto next = tangents.begin();
    std::vector<bool> had_cotangent;
    for (const FieldRef& field : op.fields()) {
      if (field.def->role == Role::output) had_cotangent.push_back(field->grad.defined());
      if (!carries_gradient(field, Role::input)) continue;
      const Tensor tangent = field->wants_grad() ? *next++ : Tensor();
      // A copy, since the op may work in place.
      field->set(tangent.defined() ? recorded_sum({tangent}, field->dtype()) : zeros(field->shape(), field->options()));
    }
    check_versions(saved);
    call(op, saved.where);
    std::vector<Tensor> results;
    auto had = had_cotangent.begin();
    for (const FieldRef& output : op.fields()) {
      if (output.def->role == Role::output && *had++) results.push_back(*output);
    }
    return results;
  };
}

/// Returns the reason if it cannot be done: the ops must not lose a history, or read what was not saved.
std::optional<std::string> try_by_ops(const Saved& saved, std::span<const FieldRef> fields, bool by_compose) {
  const Saved copy = saved;  // NOLINT(performance-unnecessary-copy-initialization): its fields change
  for (const FieldRef& field : copy.op.fields()) {
    // An `Aux` depends on the inputs, but has no history.
    if (field.def->role == Role::aux && field->defined() && !field.def->has(Flag::held))
      field->set(Tensor::placeholder(field->shape(), field->options()));
  }
  try {
    pull_back_by_ops(copy, by_compose);
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    for (const FieldRef& input : fields) {
      if (by_compose && input.def->role == Role::input && input->defined() && input->is_placeholder())
        return text("compose() needs ", input, ", which was not saved\n  begin the inner tape before calling the op");
    }
    return text(by_compose ? "compose" : "vjp", "() cannot be recorded: ", error.what());
  }
  const std::vector<FieldRef> done = copy.op.fields();
  for (std::size_t i = 0; i < fields.size(); ++i) {
    if (fields[i]->wants_grad()) fields[i]->grad = done[i]->grad;
  }
  return {};
}

}  // namespace

Tensor recorded_sum(const std::vector<Tensor>& terms, DType dtype) {
  Tensor total;
  {
    const Untaped untaped;
    GradientSum sum;
    for (const Tensor& term : terms) sum.add(term, dtype);
    total = sum.take(dtype);
    if (total.is(terms[0])) total = total.copy();
  }
  if (Recording* tape = Recording::current()) {
    tape->record(terms, {&total, 1}, [count = terms.size()](const auto& g) { return std::vector(count, g[0]); });
  }
  return total;
}

void pull_back_recorded(const Saved& saved, std::span<const FieldRef> fields) {
  const OpDef& def = saved.op.def();
  std::vector<Tensor> sources;
  for (const FieldRef& output : fields) {
    if (output.def->role == Role::output && output->grad.defined()) sources.push_back(output->grad);
  }
  if (def.is_linear) return record_kernel_vjp(saved, fields, sources, linear_op_as_pullback(saved));

  check_versions(saved);
  std::optional<std::string> obstacle = "VJP is a kernel\n  give it a vjp() made of ops, or a compose()";
  if (def.vjp.portable != nullptr) obstacle = try_by_ops(saved, fields, false);
  if (obstacle && def.compose != nullptr) obstacle = try_by_ops(saved, fields, true);
  if (!obstacle) return;

  for (const FieldRef& input : fields) {
    if (carries_gradient(input, Role::input)) sources.push_back(*input);
  }
  const std::string message =
      text("backward: ", def.name, " (", saved.where, ") has no higher derivatives, since its ", *obstacle);
  record_kernel_vjp(saved, fields, sources, [message](const auto& /*cotangents*/) -> std::vector<Tensor> {
    fail<NoHigherDerivatives>(message);
  });
}

}  // namespace pb::detail
