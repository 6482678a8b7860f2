// Elementwise arithmetic and comparisons, with NumPy's broadcasting.
#pragma once

#include <pullback/ops/pointwise.h>

#include <tuple>

namespace pb {
namespace ops {

/// Each function states its value, and what its VJP keeps. Most VJPs are an op or two, and need no slopes.
namespace binary {

template <auto FlagOfA, auto FlagOfB = FlagOfA, bool Integers = true, bool BySlopes = false>
struct Kind {
  static constexpr bool integers = Integers, by_slopes = BySlopes;
  using A = In<"...", optional, strided, own_grad, Integers ? any_dtype : Flag::none, FlagOfA>;
  using B = In<"...", optional, strided, own_grad, Integers ? any_dtype : Flag::none, FlagOfB>;
};
using Additive = Kind<Flag::none>;
using Bilinear = Kind<saved_for<"b">, saved_for<"a">>;
using Choice = Kind<saved>;
using Quotient = Kind<saved_for<"b">, saved, false>;
struct Predicate {
  static constexpr bool integers = true;
};

struct Power : Kind<saved, saved, false, true> {
  /// a^0 is constant in a, and 0^b in b. Replacing the operands there keeps 0 * inf out of every derivative.
  static PB_FORMULA slopes(auto a, auto b) {
    const auto lowered = where(b == 0 && !(abs(a) > 1e-37), 0, b - 1), base = where(a == 0, 1, a);
    return std::array{b * pow(a, lowered), pow(base, b) * log(base)};
  }
};
struct Modular : Kind<saved, saved, true, true> {
  static PB_FORMULA slopes(auto a, auto b) { return std::tuple{1, round((remainder(a, b) - a) / b)}; }
};

// A row is an op: its type, its name, its C++ function, its kind and its value.
// clang-format off
#define PB_EACH_BINARY(X)                                                \
  X(Add,          add,           operator+,  Additive,  a + b)           \
  X(Subtract,     subtract,      operator-,  Additive,  a - b)           \
  X(Multiply,     multiply,      operator*,  Bilinear,  a * b)           \
  X(Divide,       divide,        operator/,  Quotient,  a / b)           \
  X(Pow,          pow,           pow,        Power,     pow(a, b))       \
  X(Remainder,    remainder,     remainder,  Modular,   remainder(a, b)) \
  X(Maximum,      maximum,       maximum,    Choice,    maximum(a, b))   \
  X(Minimum,      minimum,       minimum,    Choice,    minimum(a, b))
#define PB_EACH_COMPARE(X)                                               \
  X(Less,         less,          operator<,  Predicate, a < b)           \
  X(LessEqual,    less_equal,    operator<=, Predicate, a <= b)          \
  X(Greater,      greater,       operator>,  Predicate, a > b)           \
  X(GreaterEqual, greater_equal, operator>=, Predicate, a >= b)          \
  X(Equal,        equal,         operator==, Predicate, a == b)          \
  X(NotEqual,     not_equal,     operator!=, Predicate, a != b)
// clang-format on

#define PB_BINARY(Name, NAME, function, Base, VALUE)          \
  struct Name : Base {                                        \
    static constexpr const char* name = #NAME;                \
    static PB_FORMULA value(auto a, auto b) { return VALUE; } \
  };
PB_EACH_BINARY(PB_BINARY)
PB_EACH_COMPARE(PB_BINARY)
#undef PB_BINARY

/// `F::value`, in the form that `map` takes on either device.
template <class F>
struct Function {
  PB_FORMULA operator()(auto... operands) const { return F::value(operands...); }
};

/// The shape that the operands broadcast to. Throws unless two of the three are given, in dtypes that agree.
Shape shape_of(const Field& a, const Field& b, std::optional<double> number);
void add_samples(Samples& s, const OpDef& def);

}  // namespace binary

/// y = F(a, b). Give two of a, b and `number`, which stands in for the one that is absent.
template <class F>
struct Binary : Pointwise<Binary<F>, F::by_slopes>, F {
  typename F::A a{};
  typename F::B b{};
  std::optional<double> number{};
  Out<"*S", strided> y{};
  PB_OP(F::name, a, b, number, y);

  double absent() const { return number.value_or(0); }
  void shapes(Dims& d) const;
  void vjp();
  static void samples(Samples& s) { binary::add_samples(s, op_def<Binary>()); }
};

/// The same with a bool y. The CPU does not widen the operands, for a number must be rounded to their own dtype.
template <class F>
struct Compare {
  In<"...", optional, strided, free_dtype, constant> a{}, b{};
  std::optional<double> number{};
  Out<"*S", DType::boolean> y{};
  PB_OP(F::name, a, b, number, y);
  static constexpr bool native_fp32 = true;

  DType operand_dtype() const { return a.defined() ? a.dtype() : b.dtype(); }
  void shapes(Dims& d) const { d.axes("S") = binary::shape_of(a, b, number); }
  void cpu();
  void cuda(Stream stream);
  static void samples(Samples& s) { binary::add_samples(s, op_def<Compare>()); }
};

template <class F>
using BinaryOp = std::conditional_t<std::is_base_of_v<binary::Predicate, F>, Compare<F>, Binary<F>>;
#define PB_BINARY(Name, ...) using Name = BinaryOp<binary::Name>;  // NOLINT(bugprone-macro-parentheses)
PB_EACH_BINARY(PB_BINARY)
PB_EACH_COMPARE(PB_BINARY)
#undef PB_BINARY

/// y = a where the condition holds, and b elsewhere.
struct Where {
  In<"...", DType::boolean, strided, saved> condition;
  In<"...", strided, any_dtype> a, b;
  Out<"*S", strided> y{};
  PB_OP("where", condition, a, b, y);
  static constexpr bool native_fp32 = true;

  static PB_FORMULA value(bool holds, auto u, auto v) { return holds ? u : v; }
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
/// a - b floor(a / b), which has the sign of b. With integers it is 0 where the tensor b is.
Tensor remainder(const Operand& a, const Operand& b);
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
