// Finding the tensors of a pointwise op, and the steps that do not depend on its formulas or its device.
#pragma once

#include <pullback/ops/detail/formula.h>
#include <pullback/ops/pointwise.h>

namespace pb::pointwise {

enum class Fields : std::uint8_t { inputs, integer_inputs, differentiable_inputs, saved, outputs };

template <class Member>
constexpr bool is_among(Fields fields) {
  if constexpr (detail::IsField<Member>) {
    constexpr FieldSpec spec = Member::spec();
    static_assert(!spec.has(Flag::fixed_dtype) && !spec.has(Flag::free_dtype) && !spec.has(Flag::wide),
                  "the tensors of a pointwise op must have one dtype");
    if (fields == Fields::saved) return spec.has(Flag::saved);
    if (fields == Fields::outputs) return spec.role != Role::input;
    if (fields == Fields::integer_inputs) return spec.has(Flag::any_dtype);
    return spec.role == Role::input && (fields == Fields::inputs || spec.differentiable());
  } else {
    return false;
  }
}

template <Fields Which>
struct Collect {
  template <class... Members>
  auto operator()(Members&... members) const {
    std::array<Field*, (std::size_t{is_among<Members>(Which)} + ...)> found{};
    std::size_t count = 0;
    (add(found, count, members), ...);
    return found;
  }
  template <class Found, class Member>
  static void add(Found& found, std::size_t& count, Member& member) {
    if constexpr (is_among<Member>(Which)) found[count++] = &member;
  }
};

/// An array of those fields of `op`, in the order of declaration.
template <Fields Which, class Op>
auto fields_of(Op& op) {
  return op.visit_members(Collect<Which>{});
}

template <Fields Which, class Op>
inline constexpr std::size_t count_of = std::tuple_size_v<decltype(fields_of<Which>(std::declval<Op&>()))>;

template <class Op>
using Vjp = formula::Backward<count_of<Fields::differentiable_inputs, Op>>;

/// Calls `f.operator()<T>()` with one of a device's `Floats` or, where this step of the op takes them, an integer type.
template <class Step, class Op, class... Floats, class F>
void with_element(DType dtype, const F& f) {
  if constexpr (std::is_same_v<Step, formula::Forward> && count_of<Fields::integer_inputs, Op> > 0) {
    with_type<Floats..., std::int64_t, std::int32_t>(dtype, f);
  } else {
    with_type<Floats...>(dtype, f);
  }
}

template <class Op>
Field& output_of(Op& op) {
  static_assert(count_of<Fields::outputs, Op> == 1, "a pointwise op must have one output, and no Aux");
  return *fields_of<Fields::outputs>(op)[0];
}

/// The shape that the defined inputs broadcast to. They must be floats, int32 or int64.
Shape broadcast(std::span<const Field* const> inputs);

/// Throws unless an integer `dtype` holds the attribute `name` exactly.
void check_number(DType dtype, const char* name, double number);

/// Samples of equal shapes and, if the inputs' patterns allow it, of shapes that broadcast.
void add_samples(Samples& s, const OpDef& def);

/// Gives `input` a gradient that has the output's shape, summed over the axes that the input was broadcast along.
void set_gradient(Field& input, const Tensor& full);

/// Gives `blank`, a new dense tensor, the operands' layout if they share a permuted one, such as channels-last. A
/// kernel then runs through them all in memory order. Operands that are absent or broadcast do not count.
void adopt_layout(Tensor& blank, std::span<const Tensor* const> operands);

/// The tensors of one pass of a kernel. Those in `to` have one shape and layout, or are undefined if not wanted.
/// Those in `from` broadcast to that shape, or are undefined and stand for the op's `absent()`.
template <std::size_t To, std::size_t From>
struct Operands {
  std::array<const Tensor*, To> to;
  std::array<const Tensor*, From> from;
  const Tensor& like;  ///< It has the shape and dtype of the results.
};

template <class Op>
auto forward_operands(Op& op) {
  Field& output = output_of(op);
  Operands<1, count_of<Fields::inputs, Op>> operands{{&output}, {}, output};
  std::ranges::copy(fields_of<Fields::inputs>(op), operands.from.begin());
  adopt_layout(output, operands.from);
  return operands;
}

/// Sets the wanted gradients. `kernel(operands)` fills them at the output's shape, from the cotangent and what is
/// saved.
template <class Op, class Kernel>
void run_vjp(Op& op, const Kernel& kernel) {
  const auto inputs = fields_of<Fields::differentiable_inputs>(op);
  const Tensor& cotangent = output_of(op).grad;
  Operands<Vjp<Op>::results, 1 + count_of<Fields::saved, Op>> operands{{}, {&cotangent}, cotangent};
  std::ranges::copy(fields_of<Fields::saved>(op), operands.from.begin() + 1);
  for (std::size_t k = 0; k < inputs.size(); ++k) {
    operands.to[k] = &inputs[k]->grad;
    if (!inputs[k]->wants_grad()) continue;
    inputs[k]->grad = empty(cotangent.shape(), cotangent.options());
    // The op that made an input wants its cotangent in the forward's layout, whatever this one's is.
    adopt_layout(inputs[k]->grad, std::span(operands.from).subspan(operands.from.size() > 1 ? 1 : 0));
  }
  kernel(operands);
  for (Field* input : inputs) {
    if (input->wants_grad() && input->shape() != cotangent.shape()) set_gradient(*input, input->grad);
  }
}

}  // namespace pb::pointwise
