// Defining an op. One aggregate is its schema, its argument list, its kernels' view and its node on the tape.
//
//   fields and attributes, then PB_OP("name", each, of, them)
//   void shapes(Dims&) const      optional: checks that patterns cannot express, and derived sizes
//   void cpu(), cpu_vjp()         every float tensor is fp64; or fp32 too, with `static constexpr bool native_fp32`
//   void cuda(Stream), cuda_vjp(Stream)    and optionally `bool cuda_applies() const`
//   void forward(), vjp()         for any device that has no kernel of its own
//   void compose()                the outputs from other ops, where no kernel applies; it also serves as the VJP
//   static constexpr bool is_linear    in its differentiable inputs, so the op itself differentiates its VJP
//   static void samples(Samples&)
//
// Outputs are allocated for every forward kernel but `compose`. Gradients are allocated for `cpu_vjp` (zeroed) and
// `cuda_vjp` (not zeroed), while `vjp` assigns them. See docs/writing-an-op.md.
#pragma once

#include <pullback/config.h>
#include <pullback/core/op_def.h>

/// Whether this target compiles the CUDA kernels of its own ops.
#ifndef PB_CUDA_KERNELS
#define PB_CUDA_KERNELS 0
#endif

/// Names an op and lists its members. The structured binding makes an omission a compile error.
#define PB_OP(NAME, ...)                                  \
  static constexpr const char* op_name = NAME;            \
  static constexpr const char* op_members = #__VA_ARGS__; \
  template <class PbVisitor>                              \
  auto visit_members(PbVisitor pb_visitor) {              \
    {                                                     \
      [[maybe_unused]] auto& [__VA_ARGS__] = *this;       \
    }                                                     \
    return pb_visitor(__VA_ARGS__);                       \
  }                                                       \
  static_assert(true)

namespace pb {

namespace ops {
/// Found by argument-dependent lookup, so only for the library's own ops.
template <class Op>
void declared_in_pullback(const Op& op);
}  // namespace ops

namespace detail {

template <class Member>
concept IsField = requires { Member::spec(); };

template <class Member>
constexpr bool is_differentiable(Role role) {
  if constexpr (IsField<Member>)
    return Member::spec().role == role && Member::spec().differentiable();
  else
    return false;
}

struct NeedsVjp {
  template <class... Members>
  auto operator()(Members&... /*members*/) const {
    return std::bool_constant<(is_differentiable<Members>(Role::input) || ...) &&
                              (is_differentiable<Members>(Role::output) || ...)>{};
  }
};

template <class T>
constexpr AttrDef::Kind attr_kind() {
  using enum AttrDef::Kind;
  if constexpr (std::is_same_v<T, bool>)
    return boolean;
  else if constexpr (std::is_same_v<T, int>)
    return int32;
  else if constexpr (std::is_same_v<T, Index>)
    return integer;
  else if constexpr (std::is_same_v<T, double>)
    return real;
  else if constexpr (std::is_same_v<T, std::optional<double>>)
    return optional_real;
  else if constexpr (std::is_same_v<T, std::string>)
    return string;
  else if constexpr (std::is_same_v<T, Shape>)
    return shape;
  else if constexpr (std::is_same_v<T, std::vector<Index>>)
    return integers;
  else {
    static_assert(NamedEnum<T> && sizeof(T) == 1,
                  "an op's member must be a field, or an attribute of a kind in AttrDef");
    return choice;
  }
}

/// Fills in an `OpDef` from the members of a default op, in the order of `PB_OP`.
class OpBuilder {
 public:
  OpBuilder(OpDef& def, const void* op, std::string_view names) : def_(def), op_(op), names_(names) {}

  template <class... Members>
  void operator()(const Members&... members) {
    (add(members), ...);
    link();
  }

 private:
  template <class Member>
  void add(const Member& member) {
    if constexpr (IsField<Member>) {
      add_field(&member, Member::spec(), !std::is_base_of_v<Field, Member>);
    } else if constexpr (NamedEnum<Member>) {
      const auto choices = names_of(member);
      add_attr(&member, attr_kind<Member>(), choices);
    } else {
      add_attr(&member, attr_kind<Member>(), {});
    }
  }
  void add_field(const void* member, const FieldSpec& spec, bool is_list);
  void add_attr(const void* member, AttrDef::Kind kind, std::span<const char* const> choices);
  void link();
  std::string next_name();
  std::ptrdiff_t offset_of(const void* member) const;

  OpDef& def_;
  const void* op_;
  std::string_view names_;
};

template <class Op>
void add_cuda_kernels(OpDef& def) {
  if constexpr (requires { &Op::cuda; }) {
    def.forward.cuda = [](void* op) { static_cast<Op*>(op)->cuda(cuda_backend().stream()); };
  }
  if constexpr (requires { &Op::cuda_vjp; }) {
    def.vjp.cuda = [](void* op) { static_cast<Op*>(op)->cuda_vjp(cuda_backend().stream()); };
  }
  if constexpr (requires { &Op::cuda_applies; }) {
    def.cuda_applies = [](const void* op) { return static_cast<const Op*>(op)->cuda_applies(); };
  }
}

template <class Op, auto Member>
void call_member(void* op) {
  (static_cast<Op*>(op)->*Member)();
}

template <class Op>
OpDef describe() {
  Op example{};
  static_assert(requires { &Op::samples; }, "an op needs `static void samples(Samples&)`");
  static_assert(
      !decltype(example.visit_members(NeedsVjp{}))::value || requires { &Op::vjp; } || requires { &Op::cpu_vjp; } ||
          requires { &Op::compose; },
      "an op with a differentiable input needs vjp(), cpu_vjp() or compose()");
  OpDef def;
  def.name = Op::op_name;
#ifdef __cpp_rtti
  def.type = &typeid(Op);
#endif
  def.samples = &Op::samples;
  def.clone = [](const void* op) -> void* { return op ? new Op(*static_cast<const Op*>(op)) : new Op{}; };
  def.destroy = [](void* op) { delete static_cast<Op*>(op); };
  if constexpr (requires { &Op::shapes; }) {
    def.shapes = [](const void* op, Dims& dims) { static_cast<const Op*>(op)->shapes(dims); };
  }
  if constexpr (requires { Op::native_fp32; }) def.native_fp32 = Op::native_fp32;
  if constexpr (requires { Op::is_linear; }) def.is_linear = Op::is_linear;
  if constexpr (requires { &Op::cpu; }) def.forward.cpu = call_member<Op, &Op::cpu>;
  if constexpr (requires { &Op::cpu_vjp; }) def.vjp.cpu = call_member<Op, &Op::cpu_vjp>;
  if constexpr (requires { &Op::forward; }) def.forward.portable = call_member<Op, &Op::forward>;
  if constexpr (requires { &Op::vjp; }) def.vjp.portable = call_member<Op, &Op::vjp>;
  if constexpr (requires { &Op::compose; }) def.compose = call_member<Op, &Op::compose>;
  constexpr bool built_in = requires { declared_in_pullback(example); };
  if constexpr (PB_WITH_CUDA && (built_in || PB_CUDA_KERNELS)) add_cuda_kernels<Op>(def);
  example.visit_members(OpBuilder(def, &example, Op::op_members));
  return def;
}

}  // namespace detail

/// The table of `Op`, built on first use and never destroyed, so that ops still run in static destructors.
template <class Op>
const OpDef& op_def() {
  static const OpDef* const def = new OpDef(detail::describe<Op>());
  return *def;
}

template <class Op>
OpRef op_ref(Op& op) {
  return {op_def<Op>(), &op};
}

}  // namespace pb
