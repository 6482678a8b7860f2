// The base of pointwise ops. To define one, include <pullback/pointwise.h>, which has the members' definitions.
#pragma once

#include <pullback/autograd/call.h>

/// The return type of `value` and `slopes`, which run on both devices.
#define PB_FORMULA PB_HOST_DEVICE auto

namespace pb {
namespace detail {

template <class Op>
concept BuiltIn = requires(const Op& op) { declared_in_pullback(op); };

}  // namespace detail

/// Gives an op whose inputs broadcast to one output its shape rule, samples, kernels and VJP, from two members:
///
///   PB_FORMULA value(auto a, auto b) const    the output, from the inputs
///   PB_FORMULA slopes(auto a, auto b) const   its partial derivatives, from the fields that are `saved`
///
/// There is one slope for each input that has a gradient; several come in a std::array or std::tuple. A slope that is a
/// condition passes the cotangent where it holds, and gives 0 elsewhere. An op without `HasSlopes` has no gradient, or
/// a `vjp` of its own. See docs/writing-an-op.md.
template <class Op, bool HasSlopes = true>
struct Pointwise {  // NOLINT(bugprone-crtp-constructor-accessibility): an op is an aggregate
  using Input = In<"...", strided, saved, own_grad>;
  using Output = Out<"*S", strided>;
  static constexpr bool native_fp32 = true, has_slopes = HasSlopes;

  /// What the formulas see in place of an optional input that is absent.
  double absent() const { return 0; }

  void shapes(Dims& d) const;
  void cpu();
  void cuda(Stream stream);
  static void samples(Samples& s);

  // Compilers disagree on the symbol of a constrained function, so these only pass the call on.
  // clang-format off
  void forward() requires(!detail::BuiltIn<Op>) { value_as_ops(); }  // on a GPU, if the op has no CUDA file
  void vjp() requires HasSlopes { slopes_as_ops(); }
  void cpu_vjp() requires HasSlopes { slopes_on_cpu(); }
  void cuda_vjp(Stream stream) requires HasSlopes { slopes_on_cuda(stream); }
  // clang-format on

 private:
  void value_as_ops();
  void slopes_as_ops();
  void slopes_on_cpu();
  void slopes_on_cuda(Stream stream);
};

}  // namespace pb
