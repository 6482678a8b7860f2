// Elementwise arithmetic and comparisons, with NumPy's broadcasting.
#pragma once

#include <pullback/autograd/call.h>

#include <cmath>

namespace pb {
namespace ops {

/// Each function states its value for T = float, double, int32 or int64, and what its VJP keeps.
namespace binary {

/// Integers wrap round.
template <class T>
using Ring = typename std::conditional_t<std::is_integral_v<T>, std::make_unsigned<T>, std::type_identity<T>>::type;

template <auto FlagOfA, auto FlagOfB = FlagOfA, bool Integers = true>
struct Kind {
  using A = In<"...", optional, strided, any_dtype, FlagOfA>;
  using B = In<"...", optional, strided, any_dtype, FlagOfB>;
  using Y = Out<"*S", strided>;
  static constexpr bool integers = Integers;
};
using Additive = Kind<Flag::none>;
using Bilinear = Kind<saved_for<"b">, saved_for<"a">>;
using Choice = Kind<saved>;
using Quotient = Kind<saved_for<"b">, saved, false>;
using Power = Kind<saved, saved, false>;
/// The CPU does not widen its operands, for a number must be rounded to their own dtype.
struct Predicate {
  using A = In<"...", optional, strided, free_dtype, constant>;
  using B = A;
  using Y = Out<"*S", DType::boolean>;
  static constexpr bool integers = true;
};

// clang-format off
#define PB_BINARY(Name, NAME, Base, VALUE)                                           \
  struct Name : Base {                                                               \
    static constexpr const char* name = NAME;                                        \
    template <class T> PB_HOST_DEVICE static auto value(T a, T b) { return VALUE; }  \
  }
PB_BINARY(Add,          "add",           Additive,  T(Ring<T>(a) + Ring<T>(b)));
PB_BINARY(Subtract,     "subtract",      Additive,  T(Ring<T>(a) - Ring<T>(b)));
PB_BINARY(Multiply,     "multiply",      Bilinear,  T(Ring<T>(a) * Ring<T>(b)));
PB_BINARY(Divide,       "divide",        Quotient,  a / b);
PB_BINARY(Pow,          "pow",           Power,     std::pow(a, b));
PB_BINARY(Maximum,      "maximum",       Choice,    a > b || a != a ? a : b);  // NOLINT(misc-redundant-expression): NaN wins
PB_BINARY(Minimum,      "minimum",       Choice,    a < b || a != a ? a : b);  // NOLINT(misc-redundant-expression)
PB_BINARY(Less,         "less",          Predicate, a < b);
PB_BINARY(LessEqual,    "less_equal",    Predicate, a <= b);
PB_BINARY(Greater,      "greater",       Predicate, a > b);
PB_BINARY(GreaterEqual, "greater_equal", Predicate, a >= b);
PB_BINARY(Equal,        "equal",         Predicate, a == b);
PB_BINARY(NotEqual,     "not_equal",     Predicate, a != b);
#undef PB_BINARY
// clang-format on

}  // namespace binary

/// y = F(a, b). Give two of a, b and `number`, which stands in for the one that is absent.
template <class F>
struct Binary {
  typename F::A a{};
  typename F::B b{};
  std::optional<double> number{};
  typename F::Y y{};
  PB_OP(F::name, a, b, number, y);
  static constexpr bool native_fp32 = true;

  DType operand_dtype() const { return a.defined() ? a.dtype() : b.dtype(); }
  void shapes(Dims& d) const;
  void cpu();
  void cuda(Stream stream);
  void vjp();
  static void samples(Samples& s);
};

using Add = Binary<binary::Add>;
using Subtract = Binary<binary::Subtract>;
using Multiply = Binary<binary::Multiply>;
using Divide = Binary<binary::Divide>;
using Pow = Binary<binary::Pow>;
using Maximum = Binary<binary::Maximum>;
using Minimum = Binary<binary::Minimum>;
using Less = Binary<binary::Less>;
using LessEqual = Binary<binary::LessEqual>;
using Greater = Binary<binary::Greater>;
using GreaterEqual = Binary<binary::GreaterEqual>;
using Equal = Binary<binary::Equal>;
using NotEqual = Binary<binary::NotEqual>;

/// For the files that instantiate a member for each function.
#define PB_EACH_BINARY(X) \
  X(Add)                  \
  X(Subtract)             \
  X(Multiply)             \
  X(Divide) X(Pow) X(Maximum) X(Minimum) X(Less) X(LessEqual) X(Greater) X(GreaterEqual) X(Equal) X(NotEqual)

/// y = a where the condition holds, and b elsewhere.
struct Where {
  In<"...", DType::boolean, strided, saved> condition;
  In<"...", strided, any_dtype> a, b;
  Out<"*S", strided> y{};
  PB_OP("where", condition, a, b, y);
  static constexpr bool native_fp32 = true;

  void shapes(Dims& d) const;
  void cpu();
  void cuda(Stream stream);
  void vjp();
  static void samples(Samples& s);
};

}  // namespace ops

/// A tensor or a number. It notes the place of the expression, since an operator cannot have a default argument.
///
/// Tensors of different dtypes are `promoted`. A number takes the tensor's dtype, but arithmetic on it is in at least
/// fp32; a comparison rounds it first. A floating-point number makes an integer tensor fp32.
struct Operand {
  // NOLINTBEGIN(google-explicit-constructor)
  Operand(const Tensor& tensor, Location where = {}) : tensor(&tensor), where(where) {}
  template <class T>
    requires std::is_arithmetic_v<T>
  Operand(T number, Location where = {})
      : number(static_cast<double>(number)), is_whole(std::is_integral_v<T>), where(where) {}
  // NOLINTEND(google-explicit-constructor)

  const Tensor* tensor = nullptr;
  double number = 0;
  bool is_whole = false;
  Location where;
};

Tensor operator+(const Operand& a, const Operand& b);
Tensor operator-(const Operand& a, const Operand& b);
Tensor operator*(const Operand& a, const Operand& b);
/// True division: integers give fp32.
Tensor operator/(const Operand& a, const Operand& b);
Tensor operator-(const Operand& x);
Tensor pow(const Operand& a, const Operand& b);
/// NaN wins. At a tie, each side gets half of the gradient.
Tensor maximum(const Operand& a, const Operand& b);
Tensor minimum(const Operand& a, const Operand& b);

Tensor operator<(const Operand& a, const Operand& b);
Tensor operator<=(const Operand& a, const Operand& b);
Tensor operator>(const Operand& a, const Operand& b);
Tensor operator>=(const Operand& a, const Operand& b);
Tensor operator==(const Operand& a, const Operand& b);
Tensor operator!=(const Operand& a, const Operand& b);

Tensor where(const Tensor& condition, const Operand& a, const Operand& b);

}  // namespace pb
