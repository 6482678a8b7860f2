#include <pullback/autograd/recording.h>

namespace pb {
namespace detail {
namespace {

void prepare_cotangents(std::span<const FieldRef> fields, bool make_dense) {
  for (const FieldRef& output : fields) {
    if (!carries_gradient(output, Role::output)) continue;
    if (output->grad.defined()) {
      if (make_dense && !output.def->has(Flag::strided)) output->grad = output->grad.dense();
    } else if (!output.def->has(Flag::optional_grad)) {
      output->grad = zeros(output->shape(), output->options());
    }
  }
}

/// The VJP of an op that has no other: run its `compose` again, on a tape of its own.
void differentiate_composition(const Saved& saved, std::span<const FieldRef> fields) {
  const OpRef op = saved.op;
  const Scoped rewound(generator(), saved.random);
  Recording* const outer = Recording::current();
  Tape tape;
  std::vector<Tensor> cotangents, variables;
  for (const FieldRef& field : fields) {
    if (field.def->role == Role::input && field->wants_grad()) {
      Tensor variable = field->detached().set_wants_grad(outer == nullptr);
      if (outer != nullptr) outer->record({*field}, {&variable, 1}, std::identity());
      field->set(variables.emplace_back(variable));
    } else if (field->defined() && (outer == nullptr || !carries_gradient(field, Role::input))) {
      field->set(field->detached());
    }
    if (field.def->role == Role::output) cotangents.push_back(std::exchange(field->grad, {}));
  }
  op.def().compose(op.object());

  std::vector<Seed> seeds;
  auto cotangent = cotangents.begin();
  for (const FieldRef& output : op.fields()) {
    if (output.def->role != Role::output) continue;
    if (cotangent->defined() && tape.tracks(*output)) seeds.push_back({*output, std::move(*cotangent)});
    ++cotangent;
  }
  const std::vector<Tensor> gradients =
      seeds.empty() ? std::vector<Tensor>() : tape.gradients(std::move(seeds), variables);
  auto gradient = gradients.begin();
  for (const FieldRef& input : fields) {
    if (input.def->role != Role::input || !input->wants_grad()) continue;
    input->grad = gradients.empty() ? zeros(input->shape(), input->options()) : *gradient++;
  }
}

void check_gradient(const FieldRef& input) {
  const Tensor& gradient = input->grad;
  require(gradient.defined(), "the VJP gave no gradient for ", input, ", which wants one");
  require(gradient.shape() == input->shape(), "the gradient of ", input, " must have shape ", input->shape(), ", got ",
          gradient);
  require(gradient.dtype() == input->dtype() || gradient.dtype() == widened(gradient.dtype()), "the gradient of ",
          input, " must be ", input->dtype(), " or at least fp32, got ", gradient);
  require(gradient.device() == input->device(), "the gradient of ", input, " must be on ", input->device(),
          ", but is on ", gradient.device());
}

}  // namespace

void check_versions(const Saved& saved) {
  for (const FieldRef& field : saved.op.fields()) {
    if (!field->defined() || field->is_placeholder() || field->storage().version() == field->state.version) continue;
    const Writer& writer = field->storage().writer();
    fail("backward: ", saved.op.def().name, " (", saved.where, ") saved ", field, ", but ", writer.name, " (",
         writer.where, ") has since overwritten it\n  write to it after backward, or pass a copy");
  }
}

void pull_back(const Saved& saved, std::span<const FieldRef> fields) {
  check_versions(saved);
  try {
    const Untaped untaped;
    const NameScope scope(saved.scope);
    prepare_cotangents(fields, true);
    const Frame frame(saved.op, Pass::vjp, saved.where);
    const KernelChoice choice = choose_kernel(saved.op.def(), Pass::vjp, saved.options.device, saved.declined);
    require(choice.kind != KernelChoice::Kind::none, "there is no VJP on ", saved.options.device);
    if (choice.kind == KernelChoice::Kind::composed) {
      differentiate_composition(saved, fields);
    } else {
      run_kernel(choice, saved.op, fields, Pass::vjp, saved.options);
    }
    for (const FieldRef& input : fields) {
      if (input->wants_grad()) check_gradient(input);
    }
    frame.finish();
  } catch (Error& error) {
    error.wrap(text("backward: ", saved.op.def().name, " (", saved.where, "): "));
    throw;
  }
}

void pull_back_by_ops(const Saved& saved, bool by_compose) {
  const std::vector<FieldRef> fields = saved.op.fields();
  const NameScope scope(saved.scope);
  prepare_cotangents(fields, false);
  const Frame frame(saved.op, Pass::vjp, saved.where);
  by_compose ? differentiate_composition(saved, fields) : saved.op.def().vjp.portable(saved.op.object());
  for (const FieldRef& input : saved.op.fields()) {
    if (input->wants_grad()) check_gradient(input);
  }
  frame.finish();
}

void check_cotangent(const Tensor& cotangent, const Tensor& output, std::string_view name) {
  require(cotangent.defined() && cotangent.shape() == output.shape() && is_float(cotangent.dtype()),
          "backward: the cotangent of ", name, " must be a float tensor of shape ", output.shape(), ", got ",
          cotangent);
  require(cotangent.device() == output.device(), "backward: the cotangent of ", name, " must be on ", output.device(),
          ", but is on ", cotangent.device());
}

Tensor as_cotangent(Tensor cotangent, const Tensor& output, std::string_view name) {
  check_cotangent(cotangent, output, name);
  if (cotangent.dtype() != output.dtype()) return cotangent.detached().copy(output.options());
  return cotangent;
}

}  // namespace detail

// NOLINTNEXTLINE(performance-unnecessary-value-param): its fields receive the gradients
NamedTensors vjp(Saved saved, NamedTensors cotangents) {
  const std::vector<FieldRef> fields = saved.op.fields();
  for (const FieldRef& output : fields) {
    if (!detail::carries_gradient(output, Role::output)) continue;
    auto given = cotangents.extract(output.name());
    if (given.empty() || !given.mapped().defined()) continue;
    output->grad = detail::as_cotangent(std::move(given.mapped()), *output, text(saved.op.def().name, "'s ", output));
  }
  if (!cotangents.empty()) {
    fail("backward: ", saved.op.def().name, " has no differentiable output \"", cotangents.begin()->first, '"');
  }

  NamedTensors gradients;
  if (std::none_of(fields.begin(), fields.end(), [](const FieldRef& f) { return f->wants_grad(); })) return gradients;
  // Nothing flows back through a call whose outputs are all integers, such as a cast.
  const bool flows =
      std::ranges::any_of(fields, [](const FieldRef& f) { return detail::carries_gradient(f, Role::output); });
  if (flows) detail::pull_back(saved, fields);
  for (const FieldRef& input : fields) {
    if (!input->wants_grad()) continue;
    gradients.emplace(input.name(), flows ? std::move(input->grad) : Buffer(zeros(input->shape(), input->options())));
  }
  return gradients;
}

}  // namespace pb
