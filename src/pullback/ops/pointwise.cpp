#include <pullback/core/layout.h>
#include <pullback/ops/detail/pointwise_fields.h>
#include <pullback/ops/reduce.h>

#include <cmath>

namespace pb::pointwise {

Shape broadcast(std::span<const Field* const> inputs) {
  Shape shape;
  for (const Field* input : inputs) {
    if (!input->defined()) continue;
    require(is_float(input->dtype()) || traits_of(input->dtype()).kind == DTypeTraits::signed_integer,
            "the operands must be float, int32 or int64 tensors, got ", input->dtype());
    shape = shape.rank() == 0 ? input->shape() : broadcast_shapes(shape, input->shape());
  }
  return shape;
}

void check_number(DType dtype, const char* name, double number) {
  // Beyond 2^53 a double may already have rounded it.
  const double most = dtype == DType::int32 ? INT32_MAX : 0x1p53 - 1;
  require(is_float(dtype) || (number == std::trunc(number) && std::abs(number) <= most), "with an ", dtype, " tensor, ",
          name, " must be whole and at most ", most, " in size; got ", number);
}

void add_samples(Samples& s, const OpDef& def) {
  std::vector<const FieldDef*> inputs;
  for (const FieldDef& field : def.fields) {
    if (field.role == Role::input) inputs.push_back(&field);
  }
  // Input `odd` has one shape, and all the others have another.
  const auto spec = [&](const char* shape, std::size_t odd, const char* odd_shape) {
    std::string words;
    for (std::size_t k = 0; k < inputs.size(); ++k) {
      words += text(k == 0 ? "" : " ", inputs[k]->name, '=', k == odd ? odd_shape : shape);
    }
    return words;
  };
  for (const char* shape : {"", "3x43", "2x1029"}) s.test(spec(shape, 0, shape));
  if (inputs.size() < 2 || !std::ranges::all_of(inputs, &Pattern::is_free, &FieldDef::shape)) return;
  for (std::size_t k = 0; k < inputs.size(); ++k) s.test(spec("2x5x16", k, "16"));
  s.test(spec("5x1", 0, "4x1x9"));
  s.refuses(spec("2", 0, "2x3"), "do not broadcast");
}

void adopt_layout(Tensor& blank, std::span<const Tensor* const> operands) {
  if (!blank.is_dense()) return;  // an op that works in place
  const Shape& shape = blank.shape();
  const Tensor* model = nullptr;
  for (const Tensor* operand : operands) {
    if (!operand->defined() || operand->shape() != shape || operand->overlaps_itself()) continue;
    if (operand->is_dense() || !is_permuted(*operand)) return;
    if (model == nullptr) model = operand;
    for (int axis = 0; axis < shape.rank(); ++axis) {
      if (shape[axis] > 1 && operand->strides()[axis] != model->strides()[axis]) return;
    }
  }
  if (model != nullptr) blank = blank.view(shape, model->strides());
}

void set_gradient(Field& input, const Tensor& full) {
  input.grad = full.shape() == input.shape() ? full : sum_to(full, input.shape(), widened(full.dtype()));
}

}  // namespace pb::pointwise
