// The steps of a forward and a VJP, for the tape and the tape-free calls to share. Internal.
#pragma once

#include <pullback/autograd/kernel_run.h>
#include <pullback/autograd/signature.h>

namespace pb::detail {

/// One forward call, checked. Mark the inputs that want a gradient, `run` it, then `save` it if any does.
class Invocation : Pinned {
 public:
  Invocation(OpRef op, Location where);

  OpRef op() const { return op_; }
  Location where() const { return where_; }
  std::span<const FieldRef> fields() const { return fields_; }

  /// Whether the op is no more than its `compose`, so that a tape can record the ops inside instead.
  bool is_plain_composition() const;
  /// Runs `compose` with recording left as it is.
  void run_inline();

  /// `tape` is the one that will record this call, if any.
  void run(std::uint64_t tape = 0);
  /// `for_compose`: also keep what the op's `compose` needs, in case the VJP is to be differentiated.
  Saved save(bool for_compose = false) const;

 private:
  void prepare_inputs();
  bool is_overwritten(const FieldRef& input) const;
  void prepare_results();
  void note_writes(std::uint64_t tape) const;
  void check_results();

  OpRef op_;
  Location where_;
  Frame frame_;
  std::vector<FieldRef> fields_;
  Signature signature_;
  Generator random_ = generator();
  bool declined_;
  KernelChoice forward_, vjp_;
  std::vector<std::pair<Field*, Tensor>> stand_ins_;  // dense copies of mutated inputs, with their originals
};

/// Whether a gradient can flow into this input, or out of this output.
inline bool carries_gradient(const FieldRef& field, Role role) {
  return field.def->role == role && field.def->differentiable() && field->defined() && is_float(field->dtype());
}

/// Throws if `cotangent` does not fit `output`.
void check_cotangent(const Tensor& cotangent, const Tensor& output, std::string_view name);
/// The same, and returns it in the dtype of `output`.
Tensor as_cotangent(Tensor cotangent, const Tensor& output, std::string_view name);

/// Throws if a saved tensor has been overwritten.
void check_versions(const Saved& saved);

/// Turns the cotangents in the outputs' `grad` into gradients in the inputs'. `fields` are those of `saved.op`.
void pull_back(const Saved& saved, std::span<const FieldRef> fields);
/// The same through the op's portable `vjp` or its `compose`, with recording left as it is.
void pull_back_by_ops(const Saved& saved, bool by_compose);

/// Runs `f`, and opens any error with the op's name.
template <class F>
auto with_op_context(OpRef op, Location where, const F& f) {
  try {
    return f();
  } catch (Error& error) {
    const std::string name = text(op.def().name, ": ");
    error.wrap(std::string_view(error.what()).starts_with(name) ? "" : name,
               Frame::outermost() ? text("\n  called at ", where) : "");
    throw;
  }
}

}  // namespace pb::detail
