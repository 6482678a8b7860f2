#include "call.h"

#include <pullback/autograd/invocation.h>
#include <pullback/core/layout.h>

#include "higher.h"

namespace pb::c_api {
namespace {

class CallerAllocator final : public Allocator {
 public:
  CallerAllocator(pb_allocate_fn allocate, pb_release_fn release, void* context)
      : allocate_(allocate), release_(release), context_(context) {}

  void* allocate(Index bytes) override { return allocate_(context_, static_cast<std::size_t>(bytes)); }
  void release(void* data, Index bytes) noexcept override { release_(context_, data, static_cast<std::size_t>(bytes)); }

 private:
  pb_allocate_fn allocate_;
  pb_release_fn release_;
  void* context_;
};

/// Runs checks, whose errors are the caller's mistakes and open with the op's name.
template <class F>
auto checking(OpRef op, const F& f) {
  try {
    return detail::with_op_context(op, from_c, f);
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    throw InputError(error.what());
  }
}

bool is_written(const OpDef& def, std::string_view input) {
  const std::string_view field_name = input.substr(0, input.find('.'));
  return std::ranges::any_of(def.fields, [&](const FieldDef& field) {
    return (field.has(Flag::mutated) && field.name == field_name) || (field.has(Flag::reused) && field.link == input);
  });
}

/// `layouts` has the shapes and strides that are allowed beside row-major ones.
TensorList outputs_of(OpRef op, std::span<const std::pair<Shape, Shape>> layouts = {}) {
  TensorList outputs;
  for (const FieldRef& field : op.fields()) {
    if (field.def->role != Role::output || !field->defined()) continue;
    const bool as_it_is = field->is_dense() || field.def->has(Flag::view_of) || field.def->has(Flag::reused) ||
                          std::ranges::count(layouts, std::pair(field->shape(), field->strides())) > 0;
    outputs.emplace_back(field.name(), as_it_is ? Tensor(*field) : field->copy());
  }
  return outputs;
}

}  // namespace

void Call::set_stream(Stream stream) {
  expect(stage_ != Stage::ran || !gpu_ || allocator_ || stream == stream_,
         "the saved tensors' memory belongs to the forward's stream; run the VJP there, or restore it in a new call");
  stream_ = stream;
}

void Call::set_allocator(pb_allocate_fn allocate, pb_release_fn release, void* context) {
  allocator_ = std::make_shared<CallerAllocator>(allocate, release, context);
}

void Call::set(pb_group group, std::string_view name, Managed managed, std::uint32_t flags) {
  expect(group == PB_INPUT || group == PB_SAVED || group == PB_COTANGENT,
         "only PB_INPUT, PB_SAVED and PB_COTANGENT can be set, got the group ", group);
  const std::uint32_t known =
      PB_VALID_ADDRESS | (group == PB_INPUT ? PB_WANTS_GRAD | PB_SHAPE_ONLY | PB_KEEP_LAYOUT : 0);
  expect((flags & ~known) == 0, name, " cannot have the flags ", flags);
  expect(stage_ < (group == PB_COTANGENT ? Stage::failed : Stage::ran), "cannot set ", name,
         ", since this call has already run");

  const Foreign given =
      checking(op_, [&] { return from_dlpack(std::move(managed), name, (flags & PB_SHAPE_ONLY) != 0); });
  const bool on_gpu = given.tensor.device() == Device::cuda;
  const int gpu = gpu_.value_or(any_gpu);
  expect(!on_gpu || given.gpu == gpu || given.gpu == any_gpu || gpu == any_gpu, name, " is on cuda:", given.gpu,
         ", but other tensors are on cuda:", gpu);
  if (!given.tensor.is_placeholder()) {
    if (given.read_only) read_only_.push_back(given.tensor.storage().serial());
    if (on_gpu && (flags & PB_VALID_ADDRESS) == 0) doubted_.push_back(given.tensor.storage().serial());
  }
  if (group == PB_INPUT) {
    set_input(name, given, (flags & PB_WANTS_GRAD) != 0);
    if ((flags & PB_KEEP_LAYOUT) != 0 && is_permuted(given.tensor))
      kept_layouts_.emplace_back(given.tensor.shape(), given.tensor.strides());
  } else {
    (group == PB_SAVED ? restored_ : cotangents_).insert_or_assign(std::string(name), given.tensor);
  }
  if (on_gpu) gpu_ = std::max(gpu, given.gpu);
}

void Call::set_input(std::string_view name, const Foreign& given, bool wants_grad) {
  const Tensor& tensor = given.tensor;
  if (!tensor.is_placeholder() && is_written(op_.def(), name)) {
    expect(!given.read_only, "cannot overwrite ", name, ", which is read-only");
    expect(!tensor.overlaps_itself(), "cannot overwrite ", name, ", whose elements overlap");
  }
  expect(!wants_grad || is_float(tensor.dtype()), "only float tensors have gradients, but ", name, " is ", tensor);
  const auto is_frozen = [&](const FieldDef& def) {
    return def.has(Flag::frozen) && def.name == name.substr(0, name.find('.'));
  };
  expect(!wants_grad || std::ranges::none_of(op_.def().fields, is_frozen), name,
         " wants a gradient, but this op computes none for it");
  op_.set(name, tensor.set_wants_grad(wants_grad));
}

const TensorList& Call::results(pb_group group) const {
  if (group == PB_GRADIENT) {
    expect(stage_ == Stage::finished, "there are no gradients until pb_call_vjp has succeeded");
    return gradients_;
  }
  expect(group == PB_OUTPUT || group == PB_SAVED, "only PB_OUTPUT, PB_SAVED and PB_GRADIENT can be got, got the group ",
         group);
  expect(stage_ == Stage::inferred || stage_ == Stage::ran,
         "outputs and saved tensors exist only after pb_call_infer or pb_call_forward, and until pb_call_vjp");
  return group == PB_OUTPUT ? outputs_ : saved_tensors_;
}

Managed Call::get(pb_group group, std::string_view name) const {
  const TensorList& list = results(group);
  const auto found = std::ranges::find(list, name, &TensorList::value_type::first);
  if (found == list.end()) {
    std::vector<std::string> names;
    for (const auto& entry : list) names.push_back(entry.first);
    const char* kind = group == PB_OUTPUT ? "output" : group == PB_SAVED ? "saved tensor" : "gradient";
    expect(false, "there is no ", kind, " \"", name, "\"; this call has ",
           list.empty() ? "none" : comma_separated(names));
  }
  const Tensor& tensor = found->second;
  const bool read_only = !tensor.is_placeholder() && std::ranges::count(read_only_, tensor.storage().serial()) > 0;
  return to_dlpack({tensor, std::max(gpu_.value_or(0), 0), read_only});
}

void Call::infer() {
  expect(stage_ < Stage::ran, "cannot infer, since this call has already run");
  const Saved shapes = checking(op_, [&] { return outline(op_); });
  outputs_ = outputs_of(shapes.op);
  saved_tensors_ = saved_tensors(shapes);
  stage_ = Stage::inferred;
}

Device Call::check_inputs() const {
  const std::vector<FieldRef> fields = op_.fields();
  const detail::Signature signature(op_, fields);
  for (const FieldRef& field : fields) {
    if (!field->defined()) continue;
    require(!field->is_placeholder(), field, " is PB_SHAPE_ONLY, with no contents");
    if (field.def->role != Role::input) signature.check_result(field);
  }
  // A view's attributes are checked only by making it.
  const auto is_view = [](const FieldDef& def) { return def.has(Flag::view_of) && def.shape.is_free(); };
  if (op_.def().forward.portable != nullptr && std::ranges::any_of(op_.def().fields, is_view)) outline(op_);
  return signature.options_of({}).device;
}

// A kernel that met any other address would end the whole CUDA context.
void Call::require_reachable(const Tensor& tensor, std::string_view name) const {
  if (tensor.numel() == 0 || std::ranges::count(doubted_, tensor.storage().serial()) == 0) return;
  require<InputError>(backend(Device::cuda).can_reach(tensor.address()), "the data of ", name,
                      " is not in memory that its GPU can reach");
}

void Call::run(Device device, const std::function<void()>& work) {
  const Scoped seeded(generator(), Generator{.seed = seed_});
  if (device == Device::cpu && !gpu_) {
    const AllocatorScope memory(Device::cpu, allocator_);
    return work();
  }
  const detail::ExternalStream external(gpu_.value_or(any_gpu), stream_);
  gpu_ = external.gpu();
  expect(allocator_ || !external.is_captured(),
         "the stream is being captured, so the call needs an allocator whose memory lasts as long as the graph");
  const AllocatorScope memory(Device::cuda, allocator_ ? allocator_ : external.cache());
  work();
}

void Call::forward() {
  expect(stage_ < Stage::ran, "this call has already run; make a new one");
  run(checking(op_, [&] { return check_inputs(); }), [&] {
    const AnyOp op(op_);  // a failure leaves the inputs as they were, for another try
    if (!doubted_.empty()) {
      checking(op, [&] {
        for (const FieldRef& field : op.fields()) {
          if (field->defined()) require_reachable(*field, field.name());
        }
      });
    }
    Saved saved = pb::forward(op, from_c);
    outputs_ = outputs_of(op, kept_layouts_);
    saved_tensors_ = saved_tensors(saved);
    op_ = AnyOp(op.def());
    if (saved_tensors_.empty()) {
      for (const FieldRef& field : saved.op.fields()) {
        if (field->defined() && !field->is_placeholder())
          field->set(Tensor::placeholder(field->shape(), field->options()));
      }
    }
    saved_ = std::move(saved);
    stage_ = Stage::ran;
  });
}

NamedTensors Call::checked_cotangents(OpRef op) const {
  for (const auto& [name, tensor] : cotangents_) require_reachable(tensor, name);
  NamedTensors checked;
  for (const FieldRef& output : op.fields()) {
    if (!detail::carries_gradient(output, Role::output)) continue;
    const auto given = cotangents_.find(output.name());
    if (given == cotangents_.end()) continue;
    checked.emplace(given->first, detail::as_cotangent(given->second, *output, given->first));
  }
  for (const auto& [name, tensor] : cotangents_) {
    require(checked.contains(name) || order_of(name) > 1, "there is no differentiable output \"", name, '"');
  }
  return checked;
}

void Call::vjp() {
  expect(stage_ < Stage::failed, "this call's VJP has already run; restore its saved tensors in a new call");
  std::optional<Saved> rebuilt;
  Saved& saved = saved_ ? *saved_ : rebuilt.emplace(checking(op_, [&] { return outline(op_); }));
  run(saved.options.device, [&] {
    NamedTensors cotangents = checking(op_, [&] {
      if (rebuilt) {
        for (const auto& [name, tensor] : restored_) require_reachable(tensor, name);
        restore(saved, restored_);
        saved.random = generator();
      }
      return checked_cotangents(saved.op);
    });
    NamedTensors higher;
    for (const auto& cotangent : cotangents_) {
      if (order_of(cotangent.first) > 1) higher.insert(cotangent);
    }
    std::vector<std::string> wanted;
    for (const FieldRef& input : saved.op.fields()) {
      if (input->wants_grad()) wanted.push_back(input.name());
    }

    // With no other handle left, a kernel may reuse what the forward made.
    Saved last = std::move(saved);
    stage_ = Stage::failed;
    op_ = AnyOp(op_.def());
    saved_.reset();
    outputs_.clear();
    saved_tensors_.clear();
    restored_.clear();
    cotangents_.clear();
    if (higher.empty()) {
      const NamedTensors gradients = pb::vjp(std::move(last), std::move(cotangents));
      for (const std::string& name : wanted) gradients_.emplace_back(name, gradients.at(name));
    } else {
      checking(op_, [&] { complete_inputs(last); });
      gradients_ = higher_vjp(last, cotangents, higher);
    }
    stage_ = Stage::finished;
  });
}

}  // namespace pb::c_api
