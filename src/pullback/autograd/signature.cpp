#include <pullback/autograd/signature.h>

namespace pb::detail {
namespace {

bool is_present_input(const FieldRef& field) { return field.def->role == Role::input && field->defined(); }

bool has_op_dtype(const FieldDef& def) {
  return !def.has(Flag::fixed_dtype) && !def.has(Flag::wide) && !def.has(Flag::free_dtype);
}

/// `leader` is the input that set the op's dtype.
void check_dtype(const FieldRef& input, const FieldRef* leader) {
  const FieldDef& def = *input.def;
  const DType dtype = input->dtype();
  if (def.has(Flag::fixed_dtype)) {
    const bool narrowable = def.dtype == DType::int32 && dtype == DType::int64;
    require(dtype == def.dtype || narrowable, input, " must be ", def.dtype, ", got ", *input.field);
  } else if (def.has(Flag::wide)) {
    require(dtype == widened(dtype), input, " must be at least fp32, got ", *input.field);
  } else if (!def.has(Flag::free_dtype)) {
    require(is_float(dtype) || def.has(Flag::any_dtype), input, " must be a float tensor, got ", *input.field);
    require(dtype == (*leader)->dtype(), input, " must be ", (*leader)->dtype(), " (as is ", *leader, "), got ",
            *input.field);
  }
}

/// Says which sizes were already settled, and by which input.
[[noreturn]] void fail_shape(const FieldRef& input, std::span<const FieldRef> fields, const Dims& dims) {
  std::vector<std::string> settled;
  for (const Pattern::Term& term : input.def->shape.terms()) {
    if (term.kind == Pattern::Term::Kind::fixed) continue;
    const FieldRef& source = *std::find_if(fields.begin(), fields.end(), [&](const FieldRef& field) {
      return is_present_input(field) && field.def->shape.mentions(term.name);
    });
    if (source.field == input.field) continue;
    const std::string size = term.kind == Pattern::Term::Kind::axes
                                 ? text('*', term.name, " = ", *dims.find_axes(term.name))
                                 : text(term.name, " = ", *dims.find(term.name));
    settled.push_back(text(size, " (from ", source, ": ", *source.field, ')'));
  }
  fail(input, " must have shape ", input.def->shape, settled.empty() ? "" : " with ", comma_separated(settled),
       ", got ", *input.field);
}

}  // namespace

Signature::Signature(OpRef op, std::span<const FieldRef> fields) {
  const FieldRef *first = nullptr, *leader = nullptr;
  for (const FieldRef& input : fields) {
    if (input.def->role != Role::input) continue;
    if (!input->defined()) {
      require(input.def->has(Flag::optional), input, " is missing");
      continue;
    }
    if (first == nullptr) first = &input;
    if (leader == nullptr && has_op_dtype(*input.def)) leader = &input;
    require(input->device() == (*first)->device(), input, " is on ", input->device(), ", but ", *first, " is on ",
            (*first)->device(), "; move one of them with to()");
    check_dtype(input, leader);
    if (!input.def->shape.match(input->shape(), dims_)) fail_shape(input, fields, dims_);
    if (input->dtype() == DType::fp64) options_.dtype = DType::fp64;
  }
  if (first != nullptr) options_.device = (*first)->device();
  if (leader != nullptr) options_.dtype = (*leader)->dtype();

  dims_.options = options_;
  if (op.def().shapes != nullptr) op.def().shapes(op.object(), dims_);
  if (leader == nullptr) options_ = dims_.options;
}

TensorOptions Signature::options_of(const FieldDef& result) const {
  const auto [dtype, device] = dims_.options;
  return {result.has(Flag::fixed_dtype) ? result.dtype : result.has(Flag::wide) ? widened(dtype) : dtype, device};
}

void Signature::check_result(const FieldRef& result) const {
  const FieldDef& def = *result.def;
  require(result->defined(), "the kernel did not set ", result);
  const auto [dtype, device] = options_of(def);
  const bool kernel_chooses_dtype = def.has(Flag::free_dtype) || (def.role == Role::aux && def.has(Flag::optional));
  require(result->dtype() == dtype || kernel_chooses_dtype, result, " must be ", dtype, ", got ", *result.field);
  require(result->device() == device, result, " must be on ", device, ", but is on ", result->device());
  if (def.shape.is_free()) return;
  const Shape shape = shape_of(def);
  require(result->shape() == shape, result, " must have shape ", def.shape, " = ", shape, ", got ", *result.field);
}

}  // namespace pb::detail
