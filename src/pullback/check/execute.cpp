#include <pullback/autograd/dispatch.h>
#include <pullback/autograd/tape.h>
#include <pullback/check/execute.h>
#include <pullback/check/guard.h>
#include <pullback/check/judge.h>
#include <pullback/core/generator.h>
#include <pullback/ops/copy.h>

#include <cmath>

namespace pb::detail {
namespace {

/// A tensor as an op gets it: a view of a buffer on the device, whose first contents the host remembers.
class Placed {
 public:
  Placed(const Tensor& source, TensorOptions options, Layout layout) : shape_(source.shape()) {
    lay_out(source, source.numel() == 0 ? Layout::dense : layout);
    Index extent = source.numel() == 0 ? 0 : offset_ + 1;
    for (int axis = 0; axis < shape_.rank() && extent > 0; ++axis) extent += (shape_[axis] - 1) * strides_[axis];

    const TensorOptions host{options.dtype, Device::cpu};
    if (layout == Layout::as_given || (layout == Layout::dense && source.is_dense())) {
      original_ = source.view({extent}, {1});
      if (source.dtype() != options.dtype || source.device() != Device::cpu) original_ = original_.copy(host);
    } else {
      original_ = full({extent}, NAN, host);
      assign(view_of(original_), source);
    }
    buffer_ = original_.copy(options);
  }

  Tensor tensor() const { return view_of(buffer_); }

  /// `overwritten`: the tensor may have changed, but not the gaps in it.
  void verify(const std::string& name, bool overwritten) const {
    if (overwritten && buffer_.numel() == shape_.numel()) return;
    const Tensor now = buffer_.copy(original_.options());
    if (!overwritten) {
      const Finding same = judge_bits(view_of(now), view_of(original_));
      require<Violation>(same.status == Status::pass, "the op changed ", name, ": ", same.detail);
    }
    if (buffer_.numel() <= shape_.numel()) return;
    assign(view_of(now), view_of(original_));
    require<Violation>(judge_bits(now, original_).status == Status::pass, "the op wrote between the elements of ",
                       name);
  }

 private:
  void lay_out(const Tensor& source, Layout layout) {
    const int rank = shape_.rank();
    strides_ = layout == Layout::as_given ? source.strides() : dense_strides(shape_);
    if (layout == Layout::misaligned) offset_ = 1;
    if (layout == Layout::transposed) {
      Index stride = rank == 1 ? 2 : 1;
      for (int axis = 0; axis < rank; ++axis) strides_[axis] = std::exchange(stride, stride * shape_[axis]);
    }
    if (layout == Layout::sliced) {  // rows stay as aligned as they were, so vectorised kernels still apply
      Shape whole = shape_;
      if (rank > 0) whole[-1] += 16;
      if (rank > 2) whole[-2] += 1;
      strides_ = dense_strides(whole);
      offset_ = 16;
    }
  }

  Tensor view_of(const Tensor& buffer) const { return buffer.view(shape_, strides_, offset_); }

  Shape shape_, strides_;
  Index offset_ = 0;
  Tensor original_, buffer_;
};

/// `op` has run, and `blank` has placeholders for its inputs.
void verify_inference(const AnyOp& blank, const AnyOp& op) {
  if (!is_inferable(op.def())) return;
  try {
    infer(blank, in_checker);
  } catch (const Error& error) {
    fail<Violation>("infer fails on a call that runs: ", error.what());
  }
  const NamedTensors outputs = op.tensors(Role::output);
  for (const auto& [name, predicted] : blank.tensors(Role::output)) {
    const auto actual = outputs.find(name);
    if (actual == outputs.end()) continue;
    require<Violation>(predicted.shape() == actual->second.shape() && predicted.dtype() == actual->second.dtype(),
                       "infer says that ", name, " is ", predicted, ", but it is ", actual->second);
  }
}

/// After an error, so that a kernel's report of the same trouble is not blamed on the next run.
bool discard_fault(Device device) {
  try {
    synchronize(device);
    return false;
  } catch (const Error&) {
    return true;
  }
}

class Execution {
 public:
  Execution(const Case& subject, const Setup& setup) : case_(subject), setup_(setup) {}

  void run() {
    const AnyOp op = case_.make_op(setup_.options.dtype), blank = case_.make_op(setup_.options.dtype);
    const bool backward = !case_.cotangents.empty() || setup_.make_cotangents;
    std::set<std::string> wanted;
    if (backward) wanted = setup_.wanted.value_or(differentiable_inputs(case_));
    NamedTensors leaves;
    for (const auto& [name, source] : case_.inputs) {
      const TensorOptions options{case_.input_dtype(name, setup_.options.dtype), setup_.options.device};
      const Tensor input = place("in." + name, source, options);
      if (wanted.contains(name)) leaves[name] = input.set_wants_grad();
      op.set(name, input);
      blank.set(name, Tensor::placeholder(input.shape(), options));
      if (case_.field(name).has(Flag::mutated)) results_["out." + name] = input;
    }
    setup_.taped ? run_taped(op, leaves) : run_directly(op, blank, !leaves.empty());
    synchronize(setup_.options.device);
  }

  NamedTensors tensors() const {
    NamedTensors all = results_;
    for (const auto& [name, placed] : placed_) all[name] = placed.tensor();
    return all;
  }

  NamedTensors finish() {
    for (const auto& [name, placed] : placed_) {
      placed.verify(name, name.starts_with("in.") && is_overwritten(*case_.op, case_.field(name.substr(3))));
    }
    for (auto& [name, result] : results_) result = result.copy({result.dtype(), Device::cpu});
    return std::move(results_);
  }

 private:
  void run_directly(const AnyOp& op, const AnyOp& blank, bool backward) {
    Saved saved = forward(op, in_checker);
    const NamedTensors differentiable = collect_outputs(op);
    verify_inference(blank, op);
    if (!backward || differentiable.empty()) return;
    for (const auto& [name, gradient] : vjp(std::move(saved), cotangents_for(differentiable))) {
      results_["grad." + name] = gradient;
    }
  }

  void run_taped(const AnyOp& op, const NamedTensors& leaves) {
    const Untaped hide_outer_tapes;
    Tape tape;
    for (const auto& [name, leaf] : leaves) {
      if (is_overwritten(*case_.op, case_.field(name))) op.set(name, clone(leaf, in_checker));
    }
    call(op, in_checker);
    const NamedTensors differentiable = collect_outputs(op);
    if (leaves.empty() || differentiable.empty()) return;
    std::vector<Seed> seeds;
    for (const auto& [name, cotangent] : cotangents_for(differentiable)) {
      if (tape.tracks(differentiable.at(name))) seeds.push_back({differentiable.at(name), cotangent});
    }
    const Gradients gradients = seeds.empty() ? Gradients() : tape.backward(std::move(seeds));
    for (const auto& [name, leaf] : leaves) {
      results_["grad." + name] = gradients.contains(leaf) ? gradients[leaf] : zeros(leaf.shape(), leaf.options());
    }
  }

  /// Returns those that take cotangents.
  NamedTensors collect_outputs(const AnyOp& op) {
    NamedTensors differentiable;
    for (const auto& [name, output] : op.tensors(Role::output)) {
      results_["out." + name] = output;
      if (case_.field(name).differentiable() && is_float(output.dtype())) differentiable[name] = output;
    }
    return differentiable;
  }

  Tensor place(const std::string& name, const Tensor& source, TensorOptions options) {
    const Layout layout = setup_.only.empty() || setup_.only == name ? setup_.layout : Layout::dense;
    return placed_.try_emplace(name, source, options, layout).first->second.tensor();
  }

  NamedTensors cotangents_for(const NamedTensors& outputs) {
    NamedTensors cotangents = setup_.make_cotangents ? setup_.make_cotangents(outputs) : case_.cotangents;
    for (auto& [name, cotangent] : cotangents) {
      require(outputs.contains(name), case_.op->name, " has no differentiable output \"", name, '"');
      const TensorOptions options = outputs.at(name).options();
      cotangent = setup_.gives_cotangents ? cotangent.copy(options) : place("cot." + name, cotangent, options);
    }
    return cotangents;
  }

  const Case& case_;
  const Setup& setup_;
  std::map<std::string, Placed> placed_;
  NamedTensors results_;
};

}  // namespace

void forget_checker(Error& error) {
  std::string message = error.what();
  for (const std::string& mention : {text("\n  called at ", in_checker), text(" (", in_checker, ')')}) {
    for (std::size_t at = 0; (at = message.find(mention, at)) != std::string::npos;) message.erase(at, mention.size());
  }
  error = Error(std::move(message));
}

void blame_input(const std::function<void()>& f) {
  try {
    f();
  } catch (const Violation&) {
    return;  // the op's fault, which the checks go on to report
  } catch (Error& error) {
    forget_checker(error);
    if (dynamic_cast<const OutOfMemory*>(&error) != nullptr) throw;
    throw InputError(error.what());
  }
}

bool is_overwritten(const OpDef& op, const FieldDef& input) {
  const auto reuses = [&](const FieldDef& output) { return output.has(Flag::reused) && input.name == output.link; };
  return input.has(Flag::mutated) || std::ranges::any_of(op.fields, reuses);
}

bool is_inferable(const OpDef& op) {
  return std::ranges::none_of(op.fields, [](const FieldDef& def) {
    return def.role == Role::output && def.shape.is_free() && !def.is_list && !def.has(Flag::view_of);
  });
}

std::set<std::string> differentiable_inputs(const Case& subject) {
  std::set<std::string> names;
  if (!subject.op->differentiable()) return names;
  for (const auto& [name, input] : subject.inputs) {
    if (subject.field(name).differentiable() && is_float(input.dtype())) names.insert(name);
  }
  return names;
}

NamedTensors execute(const Case& subject, const Setup& setup) {
  const Scoped<Generator> rewound(generator(), {});
  MemoryGuard guard(setup.options.device);
  Execution execution(subject, setup);
  std::exception_ptr thrown;
  try {
    execution.run();
  } catch (Error& error) {
    forget_checker(error);
    thrown = std::current_exception();
    discard_fault(setup.options.device);
  }
  // A call that is refused must stay inside its tensors too.
  if (const auto damage = guard.finish(execution.tensors())) fail<Violation>(*damage);
  if (thrown) std::rethrow_exception(thrown);
  return execution.finish();
}

}  // namespace pb::detail
