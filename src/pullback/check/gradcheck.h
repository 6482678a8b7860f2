// Checking any function that is made of ops.
#pragma once

#include <pullback/check/report.h>

#include <optional>

namespace pb {

/// The tensors that a function is checked at. Findings call them by their names, or by their positions.
struct CheckedInputs {
  CheckedInputs(std::initializer_list<Tensor> list) : CheckedInputs(std::vector(list)) {}
  CheckedInputs(std::vector<Tensor> list);   // NOLINT(google-explicit-constructor)
  CheckedInputs(const NamedTensors& named);  // NOLINT(google-explicit-constructor)

  std::vector<std::string> names;
  std::vector<Tensor> tensors;
};

/// A callable that returns a tensor or a vector of tensors. It takes one tensor for each input; or a
/// `const std::vector<Tensor>&` of them; or nothing, if it has captured them, as a module has its parameters.
class CheckedFunction {
 public:
  template <class F>
    requires(!std::is_same_v<F, CheckedFunction>)
  CheckedFunction(F f)  // NOLINT(google-explicit-constructor)
      : call_([f](const std::vector<Tensor>& inputs) { return as_list(apply(f, inputs)); }) {}

  std::vector<Tensor> operator()(const std::vector<Tensor>& inputs) const { return call_(inputs); }

 private:
  static std::vector<Tensor> as_list(const Tensor& output) { return {output}; }
  static std::vector<Tensor> as_list(std::vector<Tensor> outputs) { return outputs; }

  /// Adds inputs to the arguments until `f` takes them.
  template <class F, class... Taken>
  static auto apply(const F& f, const std::vector<Tensor>& inputs, const Taken&... taken) {
    constexpr std::size_t count = sizeof...(Taken), most = 12;
    if constexpr (std::is_invocable_v<const F&, const Taken&...>) {
      require(count == 0 || count == inputs.size(), "the function takes ", count, " tensors, but there are ",
              inputs.size(), " inputs");
      return f(taken...);
    } else if constexpr (count < most) {
      static const Tensor missing;
      return apply(f, inputs, taken..., count < inputs.size() ? inputs[count] : missing);
    } else {
      return f(inputs);
    }
  }

  std::function<std::vector<Tensor>(const std::vector<Tensor>&)> call_;
};

/// Holds the tape's gradients of `f` to finite differences. Stop-gradient values, `held` fields and random numbers stay
/// as they are at the given point. The float inputs must be fp64 on the CPU. Those that want a gradient are checked, or
/// all of them if none does: each is nudged in place, and put back.
Report gradcheck(const CheckedFunction& f, const CheckedInputs& inputs, std::uint64_t seed = 0);

struct CompareOptions {
  /// The relative L2 error allowed. By default, that of the narrowest dtype among the inputs and the outputs of `f`.
  std::optional<double> tolerance;
  std::uint64_t seed = 0;
};

/// Holds the outputs and gradients of `f` to those of `reference`, on any device, with the same random cotangents.
/// The inputs that have gradients are chosen as in `gradcheck`.
Report compare(const CheckedFunction& f, const CheckedFunction& reference, const CheckedInputs& inputs,
               CompareOptions options = {});

}  // namespace pb
