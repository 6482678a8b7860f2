#include "saved.h"

#include <pullback/autograd/invocation.h>

namespace pb::c_api {
namespace {

bool is_rerun(const Saved& saved) {
  return detail::choose_kernel(saved.op.def(), Pass::vjp, saved.options.device, saved.declined).kind ==
         detail::KernelChoice::Kind::composed;
}

bool is_read_by_compose(const FieldDef& def) { return def.role == Role::input || def.has(Flag::held); }

bool is_read_by_vjp(const Saved& saved, const FieldDef& def) {
  if (is_rerun(saved)) return is_read_by_compose(def);
  return def.role == Role::aux || def.has(Flag::saved) ||
         (def.has(Flag::saved_for) && saved.op.field(def.linked).wants_grad());
}

/// The fields that the VJP reads, if they are defined; with `any_order`, also those that its own VJPs may.
std::vector<FieldRef> read_fields(const Saved& saved, bool any_order) {
  std::vector<FieldRef> fields = saved.op.fields();
  if (std::ranges::none_of(fields, [](const FieldRef& field) { return field->wants_grad(); })) return {};
  const bool composes = any_order && composes_higher(saved.op.def());
  std::erase_if(fields, [&](const FieldRef& field) {
    return !is_read_by_vjp(saved, *field.def) && !(composes && is_read_by_compose(*field.def));
  });
  return fields;
}

bool is_kernels_choice(const FieldDef& def) { return def.role == Role::aux && def.has(Flag::optional); }

}  // namespace

Saved outline(OpRef op) {
  Saved made{.op = AnyOp(op), .where = from_c};
  for (const FieldRef& field : made.op.fields()) {
    if (!field->defined()) continue;
    field->set(Tensor::placeholder(field->shape(), field->options()).set_wants_grad(field->Tensor::wants_grad()));
  }
  infer(made.op, from_c);

  const OpDef& def = op.def();
  const std::vector<FieldRef> fields = made.op.fields();
  const detail::Signature signature(made.op, fields);
  made.options = signature.options();
  made.declined =
      made.options.device == Device::cuda && def.cuda_applies != nullptr && !def.cuda_applies(made.op.object());
  for (const FieldRef& field : fields) {
    field->state.wanted =
        def.differentiable() && detail::carries_gradient(field, Role::input) && field->Tensor::wants_grad();
    if (field.def->role == Role::aux && !is_kernels_choice(*field.def)) {
      field->set(Tensor::placeholder(signature.shape_of(*field.def), signature.options_of(*field.def)));
    } else if (field->defined() && field.def->has(Flag::fixed_dtype)) {
      field->set(Tensor::placeholder(field->shape(), field->options(field.def->dtype)));
    }
  }
  return made;
}

TensorList saved_tensors(const Saved& saved) {
  TensorList tensors;
  for (const FieldRef& field : read_fields(saved, false)) {
    if (field->defined()) tensors.emplace_back(field.name(), *field);
  }
  return tensors;
}

void restore(const Saved& outline, NamedTensors tensors) {
  for (const FieldRef& field : read_fields(outline, true)) {
    const FieldDef& def = *field.def;
    if (!field->defined() && !is_kernels_choice(def)) continue;
    auto given = tensors.extract(field.name());
    if (given.empty() && (is_kernels_choice(def) || !is_read_by_vjp(outline, def))) continue;
    require<InputError>(!given.empty(), "the VJP reads ", field, ", which was not set in PB_SAVED");
    Tensor tensor = std::move(given.mapped());
    require<InputError>(tensor.device() == outline.options.device, "the saved ", field, " must be on ",
                        outline.options.device, ", but is on ", tensor.device());
    if (!is_kernels_choice(def)) {
      // As the forward converts its inputs.
      const bool narrowable = def.has(Flag::fixed_dtype) && tensor.dtype() != def.dtype &&
                              (is_float(def.dtype) ? is_float(tensor.dtype())
                                                   : def.dtype == DType::int32 && tensor.dtype() == DType::int64);
      require<InputError>(tensor.shape() == field->shape() && (tensor.dtype() == field->dtype() || narrowable),
                          "the saved ", field, " must be ", *field, ", got ", tensor);
      if (narrowable) tensor = tensor.copy(field->options());
      if (!def.has(Flag::strided)) tensor = tensor.dense();
    }
    field->state.version = tensor.storage().version();
    field->state.given = def.has(Flag::held);
    field->set(std::move(tensor));
  }
  if (!tensors.empty())
    fail<InputError>("the VJP reads no \"", tensors.begin()->first, "\", but it was set in PB_SAVED");
}

bool composes_higher(const OpDef& def) {
  return def.compose != nullptr && def.vjp.portable == nullptr && !def.is_linear &&
         std::ranges::none_of(def.fields, [](const FieldDef& field) { return field.has(Flag::reused); });
}

// A VJP can depend on an input that it does not read only through an output or aux that it does. If there is none, as
// in a frozen linear layer, any values give the same derivatives.
void complete_inputs(const Saved& saved) {
  if (!composes_higher(saved.op.def())) return;
  const std::vector<FieldRef> fields = saved.op.fields();
  const bool reads_results = std::ranges::any_of(fields, [](const FieldRef& field) {
    return field.def->role != Role::input && field->defined() && !field->is_placeholder();
  });
  for (const FieldRef& field : fields) {
    if (field.def->role != Role::input || !field->defined() || !field->is_placeholder()) continue;
    require(!reads_results, "a VJP of order 2 or more reads ", field, "; restore the call with it in PB_SAVED too");
    field->set(zeros(field->shape(), field->options()));
    field->state.version = field->storage().version();
  }
}

}  // namespace pb::c_api
