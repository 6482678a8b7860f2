#include <pullback/autograd/kernel_run.h>
#include <pullback/autograd/tape.h>
#include <pullback/core/graph.h>
#include <pullback/core/settings.h>

#include <cmath>

namespace pb {
namespace {

constinit thread_local const KernelOverride* innermost_override = nullptr;
constinit thread_local int frame_depth = 0;
constinit thread_local bool training = false;
constinit thread_local bool updating = true;

/// Swaps tensors for copies in the dtype that a CPU kernel computes in.
class Widening {
 public:
  explicit Widening(DType dtype) : dtype_(dtype) {}

  void stage(Tensor& place, bool read, bool written) {
    if (!place.defined() || !is_float(place.dtype()) || place.dtype() == dtype_) return;
    const TensorOptions options = place.options(dtype_);
    Tensor wide = place.is_placeholder() ? Tensor::placeholder(place.shape(), options)
                  : read                 ? place.copy(options)
                                         : empty(place.shape(), options);
    staged_.push_back({&place, std::exchange(place, std::move(wide)), written});
  }

  void restore() {
    for (auto& [place, original, written] : staged_) {
      if (written && original.numel() > 0) backend(Device::cpu).copy(original, *place);
      *place = std::move(original);
    }
  }

 private:
  struct Staged {
    Tensor* place;
    Tensor original;
    bool written;
  };
  DType dtype_;
  std::vector<Staged> staged_;
};

bool is_widened(const FieldDef& def) { return !def.has(Flag::fixed_dtype) && !def.has(Flag::free_dtype); }

void widen_forward(Widening& widening, OpRef op, std::span<const FieldRef> fields) {
  for (const FieldRef& field : fields) {
    if (!is_widened(*field.def)) continue;
    const bool read = field.def->role == Role::input || field->given();
    widening.stage(*field, read, !read || field.def->has(Flag::mutated));
  }
  for (const FieldRef& field : fields) {
    if (field.def->has(Flag::reused)) field->set(op.field(field.def->linked));
  }
}

/// Gradients are left wide: whoever collects them rounds once, after summing.
void widen_vjp(Widening& widening, std::span<const FieldRef> fields) {
  for (const FieldRef& field : fields) {
    if (!is_widened(*field.def)) continue;
    widening.stage(*field, true, false);
    if (field.def->role == Role::output) widening.stage(field->grad, true, false);
  }
}

void allocate_gradients(std::span<const FieldRef> fields) {
  for (const FieldRef& input : fields) {
    if (!input->wants_grad() || input.def->has(Flag::own_grad)) continue;
    const TensorOptions options =
        input->options(input.def->has(Flag::wide_grad) ? widened(input->dtype()) : input->dtype());
    input->grad = options.device == Device::cpu ? zeros(input->shape(), options) : empty(input->shape(), options);
  }
}

}  // namespace

KernelOverride::KernelOverride(const OpDef& def, Device device, Pass pass, Kernel kernel)
    : def_(def), device_(device), pass_(pass), kernel_(std::move(kernel)), scoped_(innermost_override, this) {}

const KernelOverride::Kernel* KernelOverride::find(const OpDef& def, Device device, Pass pass) {
  for (const KernelOverride* o = innermost_override; o != nullptr; o = o->scoped_.previous()) {
    if (o->def_.is(def) && o->device_ == device && o->pass_ == pass) return &o->kernel_;
  }
  return nullptr;
}

bool updates_state() { return updating; }

namespace detail {

KernelChoice choose_kernel(const OpDef& def, Pass pass, Device device, bool declined) {
  const OpDef::Kernels& slots = pass == Pass::forward ? def.forward : def.vjp;
  if (const auto* replacement = KernelOverride::find(def, device, pass))
    return {KernelChoice::Kind::device, nullptr, replacement};
  const OpDef::Kernel own = device == Device::cpu ? slots.cpu : slots.cuda;
  if (own != nullptr && !declined) return {KernelChoice::Kind::device, own};
  if (slots.portable != nullptr) return {KernelChoice::Kind::portable, slots.portable};
  return {def.compose != nullptr ? KernelChoice::Kind::composed : KernelChoice::Kind::none, def.compose};
}

void run_kernel(const KernelChoice& choice, OpRef op, std::span<const FieldRef> fields, Pass pass,
                TensorOptions options) {
  if (is_capturing()) {
    for (const FieldRef& field : fields) {
      use_in_graph(*field);
      use_in_graph(field->grad);
    }
  }
  const auto wants_grad = [](const FieldRef& field) { return field->wants_grad(); };
  const Scoped marked(training, training || pass == Pass::vjp || std::ranges::any_of(fields, wants_grad));
  if (choice.kind != KernelChoice::Kind::device) return choice.kernel(op.object());

  Widening widening(op.def().native_fp32 ? widened(options.dtype) : DType::fp64);
  if (options.device == Device::cpu)
    pass == Pass::forward ? widen_forward(widening, op, fields) : widen_vjp(widening, fields);
  if (pass == Pass::vjp) allocate_gradients(fields);
  choice.replacement != nullptr ? (*choice.replacement)(op.object()) : choice.kernel(op.object());
  widening.restore();
}

bool has_nan(const Tensor& tensor) {
  if (!tensor.defined() || !is_float(tensor.dtype())) return false;
  const std::vector<float> values = tensor.to_vector<float>();
  return std::any_of(values.begin(), values.end(), [](float value) { return std::isnan(value); });
}

bool is_training() { return training; }

bool& updating_flag() { return updating; }

Frame::Frame(OpRef op, Pass pass, Location where)
    : op_(op), pass_(pass), where_(where), depth_(frame_depth, frame_depth + 1), range_(op.def(), pass) {
  notify(&Observer::before);
}

bool Frame::outermost() { return frame_depth == 0; }

void Frame::notify(void (Observer::*hook)(const OpEvent&)) const {
  if (!ObserverScope::any()) return;
  const ScopeName scope = NameScope::current();
  const OpEvent event{op_, pass_, scope ? *scope : std::string_view(), where_, depth_.previous()};
  ObserverScope::notify([&](Observer& observer) { (observer.*hook)(event); });
}

void Frame::finish() const {
  notify(&Observer::after);
  if (depth_.previous() > 0 || !debug_mode() || is_capturing()) return;
  const ScopeName scope = NameScope::current();
  const std::string place = scope ? " in " + *scope : "";
  for (const FieldRef& field : op_.fields()) {
    if (field->defined()) synchronize(field->device());
    if (pass_ == Pass::vjp) {
      require(field.def->role != Role::input || !has_nan(field->grad), "the gradient of ", field, place, " holds NaN");
    } else if (field.def->role == Role::output || field.def->has(Flag::mutated)) {
      require(!has_nan(*field), field, place, " holds NaN");
    }
  }
}

}  // namespace detail
}  // namespace pb
