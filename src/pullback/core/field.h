// The tensors of an op: `In`, `Out` and `Aux`, and the flags that tell the dispatcher how to treat them.
#pragma once

#include <pullback/core/tensor.h>

namespace pb {

enum class Flag : std::uint8_t {
  saved,
  optional,
  constant,
  frozen,
  strided,
  mutated,
  held,
  cheap,
  wide,
  any_dtype,
  free_dtype,
  wide_grad,
  own_grad,
  optional_grad,
  view_of,
  reused,
  saved_for,
  fixed_dtype,
  none  ///< For op templates that choose their flags.
};

/// The VJP reads this input or output. Of the others it sees only shapes and dtypes. An `Aux` is always saved.
inline constexpr Flag saved = Flag::saved;
/// An input that may be absent; or an `Aux` that the kernel allocates itself, if it needs one.
inline constexpr Flag optional = Flag::optional;
/// No gradient flows through this field. Integer fields are constant anyway.
inline constexpr Flag constant = Flag::constant;
/// The outputs vary with this input, but the op has no gradient for it, so it must not want one. Implies `constant`.
inline constexpr Flag frozen = Flag::frozen;
/// The kernels take any strides and alignment, so the input (or the output's cotangent) is not made dense.
inline constexpr Flag strided = Flag::strided;
/// The kernel overwrites this input, as an optimiser does. Implies `constant`.
inline constexpr Flag mutated = Flag::mutated;
/// A stop-gradient value or a discrete choice, which the kernel computes only if it was not `given()`.
inline constexpr Flag held = Flag::held;
/// A tape may rerun this op in backward instead of keeping this output. Every input must be `saved`.
inline constexpr Flag cheap = Flag::cheap;
/// At least fp32, whatever the op's dtype.
inline constexpr Flag wide = Flag::wide;
/// This input has the op's dtype, as usual, but that may also be an integer or bool.
inline constexpr Flag any_dtype = Flag::any_dtype;
/// This input's dtype is its own: not checked, and not widened on the CPU.
inline constexpr Flag free_dtype = Flag::free_dtype;
/// This input's gradient buffer is at least fp32, as suits a weight. On a view: its VJP can pass on a wider cotangent.
inline constexpr Flag wide_grad = Flag::wide_grad;
/// `cpu_vjp` and `cuda_vjp` assign this input's gradient themselves, so no buffer is allocated for it.
inline constexpr Flag own_grad = Flag::own_grad;
/// If this output was not used, its cotangent is left undefined instead of being filled with zeros.
inline constexpr Flag optional_grad = Flag::optional_grad;

/// A string literal as a template argument.
template <std::size_t N>
struct Literal {
  // NOLINTNEXTLINE(google-explicit-constructor)
  constexpr Literal(const char (&literal)[N]) { std::copy_n(literal, N, chars); }
  char chars[N] = {};
};

/// The name is spelt out, since nvcc 12.4 cannot pass a `Literal` in a flag's type on to the host compiler.
template <Flag F, char... Input>
struct LinkFlag {
  static constexpr Flag flag = F;
  static constexpr char input[] = {Input...};
};

template <Flag F, Literal Input, std::size_t... I>
constexpr LinkFlag<F, Input.chars[I]...> spell_link(std::index_sequence<I...> /*positions*/) {
  return {};
}

template <Flag F, Literal Input>
inline constexpr auto link_flag = spell_link<F, Input>(std::make_index_sequence<sizeof(Input.chars)>());

/// The kernel sets this output to a view of the named input. Both are `strided`.
template <Literal Input>
inline constexpr auto view_of = link_flag<Flag::view_of, Input>;
/// In place: this output is the named input, and the kernel overwrites it. Both are `strided`.
template <Literal Input>
inline constexpr auto reused = link_flag<Flag::reused, Input>;
/// Saved only if the named input wants a gradient.
template <Literal Input>
inline constexpr auto saved_for = link_flag<Flag::saved_for, Input>;

enum class Role : std::uint8_t { input, output, aux };

/// A field's template arguments, as a value.
struct FieldSpec {
  Role role = Role::input;
  const char* pattern = "";
  std::uint32_t flags = 0;
  DType dtype = DType::fp32;  ///< With `fixed_dtype`.
  const char* link = "";      ///< The input that `view_of`, `reused` or `saved_for` names.

  template <auto... Flags>
  static constexpr FieldSpec of(Role role, const char* pattern) {
    FieldSpec made{role, pattern};
    (made.add(Flags), ...);
    return made;
  }

  constexpr bool has(Flag flag) const { return ((flags >> static_cast<int>(flag)) & 1U) != 0; }
  constexpr bool differentiable() const { return role != Role::aux && !has(Flag::constant); }

  constexpr void add(Flag flag) {
    flags |= 1U << static_cast<int>(flag);
    if (flag == Flag::mutated || flag == Flag::held || flag == Flag::frozen) add(Flag::constant);
    if (flag == Flag::view_of || flag == Flag::reused) add(Flag::strided);
  }
  constexpr void add(DType fixed) {
    add(Flag::fixed_dtype);
    if (!is_float(fixed)) add(Flag::constant);
    dtype = fixed;
  }
  template <class Link>
  constexpr void add(Link /*flag*/) {
    add(Link::flag);
    link = Link::input;
  }
};

/// A tensor of an op, with its gradient.
struct Field : Tensor {
  /// In a VJP: an output's cotangent, or an input's gradient.
  Buffer grad;

  /// Whether this call must give the input a gradient. Valid in the forward kernel too.
  bool wants_grad() const { return state.wanted; }
  /// The dtype that this input's gradient ends up in: at least fp32 for a leaf of the tape or a view of one, else its
  /// own.
  DType grad_dtype() const { return state.of_leaf ? widened(dtype()) : dtype(); }
  /// Whether a `held` field came with its value.
  bool given() const { return state.given; }
  /// The cotangent, to overwrite: its own buffer if nothing else can see that, else a dense copy.
  Buffer take_grad() {
    const Tensor taken = std::exchange(grad, {});
    return taken.is_sole_owner() ? taken : taken.copy();
  }
  /// Replaces the tensor, and keeps the gradient and the state.
  void set(Tensor tensor) { Tensor::operator=(std::move(tensor)); }

  /// The dispatcher's notes.
  struct State {
    std::int32_t value = 0;     // where the tape collects its gradient; 0 for nowhere
    std::uint32_t version = 0;  // of its storage, when it was saved
    bool wanted = false, given = false, of_leaf = false;
  } state;
};

/// The pattern names the axes: `D` is one axis, `*N` any number of them, `3` a fixed size, and "..." anything at all.
/// A repeated name must have the same size. The flags are those above, or a `DType`. Without a dtype, a field has the
/// op's: that of its first such input. An int32 input also takes int64, with saturation.
template <Role R, Literal Pattern, auto... Flags>
struct FieldOf : Field {
  static constexpr FieldSpec spec() { return FieldSpec::of<Flags...>(R, Pattern.chars); }

  FieldOf() = default;
  FieldOf(Tensor tensor) { set(std::move(tensor)); }  // NOLINT(google-explicit-constructor)
  FieldOf& operator=(Tensor tensor) {
    set(std::move(tensor));
    return *this;
  }

  /// Writable, except in an input that is not `mutated`.
  template <class T>
  auto* data() const {
    if constexpr (R == Role::input && !spec().has(Flag::mutated)) {
      return Tensor::data<T>();
    } else {
      return const_cast<T*>(Tensor::data<T>());
    }
  }
  template <class T = double>
  auto row(Index r) const {
    return std::span(data<T>() + r * cols(), static_cast<std::size_t>(cols()));
  }
};

template <Literal Pattern, auto... Flags>
using In = FieldOf<Role::input, Pattern, Flags...>;
template <Literal Pattern, auto... Flags>
using Out = FieldOf<Role::output, Pattern, Flags...>;
/// Made by the forward kernel for the VJP alone.
template <Literal Pattern, auto... Flags>
using Aux = FieldOf<Role::aux, Pattern, Flags...>;

/// Any number of like fields, named "parts.0", "parts.1" and so on. A list of outputs is filled by the kernel.
template <Role R, Literal Pattern, auto... Flags>
struct ListOf : std::vector<Field> {
  static constexpr FieldSpec spec() { return FieldSpec::of<Flags...>(R, Pattern.chars); }

  ListOf() = default;
  ListOf(const std::vector<Tensor>& tensors) {  // NOLINT(google-explicit-constructor)
    for (const Tensor& tensor : tensors) emplace_back().set(tensor);
  }
  std::vector<Tensor> tensors() const { return {begin(), end()}; }
};

template <Literal Pattern, auto... Flags>
using InList = ListOf<Role::input, Pattern, Flags...>;
template <Literal Pattern, auto... Flags>
using OutList = ListOf<Role::output, Pattern, Flags...>;

}  // namespace pb
