// One watched run of a case, forward and backward. Internal.
#pragma once

#include <pullback/check/case.h>

#include <set>

namespace pb::detail {

/// An op broke a rule of the runtime. Unlike other errors, this never counts as a refusal.
class Violation : public Error {
 public:
  using Error::Error;
};

/// The place that the checker gives for its own calls, so that `forget_checker` can find it.
inline constexpr Location in_checker{{}, "checker", 0};

/// Takes `in_checker` out of the message: it would tell the user nothing.
void forget_checker(Error& error);

/// Runs `f`, which makes a call that the user chose. An error that counts as a refusal becomes an `InputError`.
void blame_input(const std::function<void()>& f);

enum class Layout : std::uint8_t { dense, transposed, sliced, misaligned, as_given };

struct Setup {
  TensorOptions options;
  Layout layout = Layout::dense;
  std::string only;  ///< If set, the one tensor ("in.x" or "cot.y") that gets the layout.
  /// The inputs that want gradients, if not all that can.
  std::optional<std::set<std::string>> wanted;
  /// Lets the VJP take the cotangents' buffers.
  bool gives_cotangents = false;
  /// Goes through `call` and a tape, as users do, in place of `forward` and `vjp`.
  bool taped = false;
  /// If set, it makes the cotangents from the differentiable outputs, in place of the case's.
  std::function<NamedTensors(const NamedTensors& outputs)> make_cotangents;
};

/// Whether the op overwrites this input, as `mutated` or `reused`.
bool is_overwritten(const OpDef& op, const FieldDef& input);

/// Whether `infer` can know the outputs: each has a pattern, or is a view.
bool is_inferable(const OpDef& op);

/// The inputs that have gradients.
std::set<std::string> differentiable_inputs(const Case& subject);

/// The results, on the CPU, named as in `Case::expected`. It is a `Violation` if the op writes outside its tensors,
/// changes an input or a cotangent that it does not own, or disagrees with `infer`.
NamedTensors execute(const Case& subject, const Setup& setup);

}  // namespace pb::detail
