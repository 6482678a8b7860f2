#include <pullback/autograd/invocation.h>
#include <pullback/autograd/tape.h>
#include <pullback/autograd/unfused.h>

namespace pb {
namespace detail {
namespace {

using Kind = KernelChoice::Kind;

bool is_set_by_kernel(const FieldDef& def) { return def.has(Flag::view_of) || def.has(Flag::optional) || def.is_list; }

/// Forgets what an earlier call left in the struct.
std::vector<FieldRef> fresh_fields(OpRef op) {
  std::vector<FieldRef> fields = op.fields();
  for (const FieldRef& field : fields) {
    const bool held = field.def->has(Flag::held);
    field->state = {.given = held && field->defined()};
    field->grad = {};
    if (field.def->role != Role::input && !held) field->set({});
  }
  return fields;
}

bool declines(OpRef op, Device device) {
  return device == Device::cuda && op.def().cuda_applies != nullptr && !op.def().cuda_applies(op.object());
}

}  // namespace

Invocation::Invocation(OpRef op, Location where)
    : op_(op),
      where_(where),
      frame_(op, Pass::forward, where),
      fields_(fresh_fields(op)),
      signature_(op, fields_),
      declined_(declines(op, signature_.options().device)),
      forward_(choose_kernel(op.def(), Pass::forward, signature_.options().device, declined_)),
      vjp_(choose_kernel(op.def(), Pass::vjp, signature_.options().device, declined_)) {
  require(forward_.kind != Kind::none, "no kernel for this call on ", signature_.options().device,
          "; give the op one, or a compose()");
}

// A `held` value must be replaceable from outside, so its op stays one node.
bool Invocation::is_plain_composition() const {
  const bool has_no_kernel = forward_.kind == Kind::composed && vjp_.kind == Kind::composed;
  return (has_no_kernel || (op_.def().compose != nullptr && Unfused::active())) &&
         std::ranges::none_of(op_.def().fields, [](const FieldDef& def) { return def.has(Flag::held); });
}

void Invocation::run_inline() {
  forward_ = vjp_ = {Kind::composed, op_.def().compose};
  const auto detach_constants = [&](Role role) {
    for (const FieldRef& field : fields_) {
      if (field.def->role == role && !field.def->differentiable() && field->defined()) field->set(field->detached());
    }
  };
  detach_constants(Role::input);
  op_.def().compose(op_.object());
  check_results();
  detach_constants(Role::output);
  frame_.finish();
}

void Invocation::run(std::uint64_t tape) {
  const Untaped untaped;
  prepare_inputs();
  prepare_results();
  run_kernel(forward_, op_, fields_, Pass::forward, signature_.options());
  for (auto& [field, original] : stand_ins_) {
    assign(original, *field, where_);
    field->set(std::move(original));
  }
  note_writes(tape);
  check_results();
  for (const FieldRef& field : fields_) {
    // A result gets a history of its own, so it cannot be the same tensor as anything else.
    const bool shared = field->defined() && !field->is_only_handle() && !field.def->has(Flag::reused);
    if (field.def->role == Role::output && shared) field->set(field->detached());
  }
  frame_.finish();
}

void Invocation::prepare_inputs() {
  for (const FieldRef& input : fields_) {
    const FieldDef& def = *input.def;
    if (def.role != Role::input || !input->defined()) continue;
    require(!input->is_placeholder(), input, " is a placeholder, with no contents");
    require(!input->wants_grad() || vjp_.kind != Kind::none, input, " wants a gradient, but there is no VJP on ",
            input->device());
    const bool mutated = def.has(Flag::mutated);
    require(!mutated || !input->overlaps_itself(), "cannot overwrite ", input, ", whose elements overlap");
    const DType dtype = def.has(Flag::fixed_dtype) ? def.dtype : input->dtype();
    const bool well_placed = def.has(Flag::strided) || (input->is_dense() && input->is_aligned());
    if (dtype != input->dtype() || !well_placed || is_overwritten(input)) {
      if (mutated) stand_ins_.emplace_back(input.field, *input);
      input->set(input->copy(input->options(dtype)));
    }
    input->state.version = input->storage().version();
  }
}

/// Whether the op works in place on another input that may share this one's memory.
bool Invocation::is_overwritten(const FieldRef& input) const {
  return std::ranges::any_of(op_.def().fields, [&](const FieldDef& output) {
    if (!output.has(Flag::reused)) return false;
    const Field& target = op_.field(output.linked);
    return &target != input.field && target.storage().overlaps(input->storage());
  });
}

void Invocation::prepare_results() {
  for (const FieldRef& result : fields_) {
    const FieldDef& def = *result.def;
    if (def.role == Role::input) continue;
    if (result->given()) {
      signature_.check_result(result);
      result->set(result->dense());
    } else if (def.has(Flag::reused)) {
      result->set(op_.field(def.linked));
      require(!result->overlaps_itself(), "cannot work in place on ", def.link, ", whose elements overlap");
    } else if (forward_.kind != Kind::composed && !is_set_by_kernel(def)) {
      result->set(empty(signature_.shape_of(def), signature_.options_of(def)));
    }
  }
}

void Invocation::note_writes(std::uint64_t tape) const {
  for (const FieldRef& field : fields_) {
    const bool reused = field.def->has(Flag::reused);
    if (!field->defined() || !(reused || field.def->has(Flag::mutated))) continue;
    field->storage().note_write({op_.def().name, where_, reused ? tape : 0});
  }
}

void Invocation::check_results() {
  const auto is_result_list = [](const FieldDef& def) { return def.is_list && def.role != Role::input; };
  if (std::any_of(op_.def().fields.begin(), op_.def().fields.end(), is_result_list)) fields_ = op_.fields();
  for (const FieldRef& result : fields_) {
    const FieldDef& def = *result.def;
    const bool may_be_absent = def.has(Flag::optional) || (def.role == Role::aux && vjp_.kind == Kind::composed);
    if (def.role == Role::input || (may_be_absent && !result->defined())) continue;
    // A view that a CPU kernel took of a widened input.
    if (def.has(Flag::view_of) && forward_.kind == Kind::device && result->defined() &&
        result->dtype() != signature_.options_of(def).dtype) {
      result->set(result->copy(signature_.options_of(def)));
    }
    signature_.check_result(result);
  }
}

Saved Invocation::save(bool for_compose) const {
  const auto is_in_place = [](const FieldDef& def) { return def.has(Flag::reused); };
  const bool composes = vjp_.kind == Kind::composed || (for_compose && op_.def().compose != nullptr &&
                                                        std::ranges::none_of(op_.def().fields, is_in_place));
  Saved saved{AnyOp(op_), signature_.options(), NameScope::current(), where_, random_, declined_};
  Tensor blank;  // fields of one shape share a placeholder
  for (const FieldRef& field : saved.op.fields()) {
    if (!field->defined()) continue;
    const FieldDef& def = *field.def;
    const bool reruns = composes && (def.role == Role::input || def.has(Flag::held));
    if (reruns || def.role == Role::aux || def.has(Flag::saved) ||
        (def.has(Flag::saved_for) && op_.field(def.linked).wants_grad())) {
      // An input keeps the version it came with, so an op that overwrites what it saves is caught like any other.
      if (def.role != Role::input || def.has(Flag::mutated)) field->state.version = field->storage().version();
      field->state.given = def.has(Flag::held);
    } else {
      const bool alike = blank.defined() && blank.shape() == field->shape() && blank.options() == field->options();
      if (!alike) blank = Tensor::placeholder(field->shape(), field->options());
      field->set(blank);
    }
  }
  return saved;
}

}  // namespace detail

void infer(OpRef op, Location where) {
  detail::with_op_context(op, where, [&] {
    const Untaped untaped;
    const std::vector<FieldRef> fields = detail::fresh_fields(op);
    const detail::Signature signature(op, fields);
    // No pattern describes a view such as a slice, but making the view reads no contents.
    const auto is_free_view = [](const FieldDef& def) { return def.has(Flag::view_of) && def.shape.is_free(); };
    const auto& defs = op.def().fields;
    if (op.def().forward.portable != nullptr && std::any_of(defs.begin(), defs.end(), is_free_view)) {
      op.def().forward.portable(op.object());
    }
    for (const FieldRef& result : op.fields()) {
      const FieldDef& def = *result.def;
      if (def.role != Role::output) continue;
      result->set(Tensor::placeholder(def.shape.is_free() ? result->shape() : signature.shape_of(def),
                                      signature.options_of(def)));
    }
  });
}

Saved forward(OpRef op, Location where) {
  return detail::with_op_context(op, where, [&] {
    detail::Invocation call(op, where);
    for (const FieldRef& input : call.fields()) {
      input->state.wanted =
          op.def().differentiable() && detail::carries_gradient(input, Role::input) && input->Tensor::wants_grad();
    }
    call.run();
    return call.save();
  });
}

}  // namespace pb
