#include <pullback/autograd/tape.h>
#include <pullback/core/graph.h>
#include <pullback/nn/membership.h>
#include <pullback/nn/optimizer.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/optimizer_step.h>

#include <cmath>
#include <set>

namespace pb {
namespace {

Tensor as(const Tensor& tensor, DType dtype) {
  return tensor.dtype() == dtype ? tensor : tensor.copy(tensor.options(dtype));
}

void require_amount(const char* name, double value) {
  require(std::isfinite(value) && value >= 0, "optimizer: ", name, " must be finite and not negative, got ", value);
}

}  // namespace

Optimizer::Optimizer(double lr, double weight_decay, std::vector<std::string> moment_names, double clip_norm)
    : weight_decay_(weight_decay), clip_norm_(clip_norm), moment_names_(std::move(moment_names)) {
  require_amount("clip_norm", std::min(clip_norm, 1.0));
  require_amount("weight_decay", weight_decay);
  set_lr(lr);
}

void Optimizer::require_new(const NamedTensors& parameters) const {
  std::set<const void*> earlier;
  std::set<std::string> names;
  for (const Group& group : groups_) {
    for (const Slot& slot : group.slots) {
      earlier.insert(&slot.weight.self());
      names.insert(slot.name);
    }
  }
  for (const auto& [name, weight] : parameters) {
    const Device device = (groups_.empty() ? parameters.begin()->second : groups_[0].lr).device();
    require(is_float(weight.dtype()), "optimizer: ", name, " must be a float tensor, got ", weight);
    require(weight.device() == device, "optimizer: ", name, " is on ", weight.device(), ", the others on ", device);
    require(!weight.overlaps_itself(), "optimizer: the elements of ", name, " share memory, as in a broadcast");
    require(!earlier.contains(&weight.self()), "optimizer: ", name, " is in two groups");
    require(!names.contains(name), "optimizer: two groups each have a parameter named ", name,
            "; split the whole model's parameters() with take_if, so that they keep their full names");
  }
}

void Optimizer::add_group(const NamedTensors& parameters, const GroupOptions& options) {
  require_amount("lr_scale", options.lr_scale);
  require_amount("weight_decay", options.weight_decay.value_or(0));
  require_new(parameters);
  const Untaped untaped;
  std::set<const void*> seen;
  std::map<DType, Group> added;
  for (const auto& [name, weight] : parameters) {
    require_supported(name, weight);
    if (!seen.insert(&weight.self()).second) continue;  // tied
    Slot& slot = added[weight.dtype()].slots.emplace_back(Slot{name, weight});
    if (weight.wants_grad()) prepare(slot);
    detail::note_trained(weight);
  }
  for (auto& [dtype, group] : added) {
    group.rule = this;
    group.options = options;
    group.lr = full({}, lr_ * options.lr_scale, group.slots[0].weight.options(widened(dtype)));
  }
  for (auto& [dtype, group] : added) groups_.push_back(std::move(group));
}

void Optimizer::merge(std::unique_ptr<Optimizer> other) {
  require(other != nullptr, "merge: the other optimiser is null");
  require(lr_ > 0, "merge: lr must be above 0 for now, since the other optimiser's is kept as a multiple of it");
  require(other->clip_norm_ == 0 || other->clip_norm_ == clip_norm_,
          "merge: all gradients are clipped together, so the other optimiser's clip_norm must be 0 or ", clip_norm_,
          ", got ", other->clip_norm_);
  NamedTensors parameters;
  for (const Group& group : other->groups_) {
    for (const Slot& slot : group.slots) parameters[slot.name] = slot.weight;
  }
  require_new(parameters);
  Optimizer& merged = *merged_.emplace_back(std::move(other));
  for (Group& group : std::exchange(merged.groups_, {})) {
    group.rule->clip_norm_ = clip_norm_;
    group.options.lr_scale *= merged.lr_ / lr_;
    groups_.push_back(std::move(group));
  }
}

void Optimizer::set_lr(double lr) {
  require_amount("lr", lr);
  lr_ = lr;
  for (const Group& group : groups_) fill(group.lr, lr * group.options.lr_scale);
}

void Optimizer::prepare(Slot& slot) const {
  const Tensor& weight = slot.weight;
  const TensorOptions wide_options = weight.options(widened(weight.dtype()));
  if (!slot.has_state()) {
    slot.moments.resize(moment_names_.size());
    for (Tensor& moment : slot.moments) moment = zeros(weight.shape(), wide_options);
    if (weight.dtype() != wide_options.dtype) slot.master = weight.copy(wide_options);
    slot.steps = zeros({}, weight.options(DType::int64));
  } else if (slot.master.defined() && slot.version != weight.storage().version()) {
    // A master that still rounds to its weight keeps its low bits, so a checkpoint's parts load in any order.
    assign(slot.master, where(slot.master.copy(weight.options()) == weight, slot.master, weight.copy(wide_options)));
  }
  slot.version = weight.storage().version();
}

void Optimizer::prepare() {
  const Untaped untaped;
  for (Group& group : groups_) {
    for (Slot& slot : group.slots) {
      if (slot.has_state() || slot.weight.wants_grad()) group.rule->prepare(slot);
    }
  }
}

void Optimizer::replay(const Graph& graph) {
  prepare();
  graph.replay();
  for (Group& group : groups_) {
    for (Slot& slot : group.slots) slot.version = slot.weight.storage().version();
  }
}

Tensor Optimizer::step(const Gradients& gradients, Location where) {
  require(!groups_.empty(), "optimizer: it has no parameters");
  const Untaped untaped;
  Updates updates;
  std::vector<Slot*> stepped;
  DType widest = DType::fp32;
  for (Group& group : groups_) {
    Update update{.lr = group.lr, .dtype = group.slots[0].weight.dtype()};
    update.weight_decay = group.options.weight_decay.value_or(group.rule->weight_decay_);
    update.moments.resize(group.rule->moment_names_.size());
    for (Slot& slot : group.slots) {
      if (!slot.weight.wants_grad() || !gradients.contains(slot.weight)) continue;
      group.rule->prepare(slot);
      stepped.push_back(&slot);
      update.weights.push_back(slot.weight);
      update.steps.push_back(slot.steps);
      update.gradients.push_back(as(gradients[slot.weight], group.lr.dtype()).dense());
      if (slot.master.defined()) update.masters.push_back(slot.master);
      for (std::size_t i = 0; i < slot.moments.size(); ++i) update.moments[i].push_back(slot.moments[i]);
    }
    widest = promoted(widest, group.lr.dtype());
    if (!update.weights.empty()) updates.emplace_back(group.rule, std::move(update));
  }
  if (std::ssize(stepped) < gradients.size()) {
    // If the loss reached none of ours, the model may have been replaced whole, so no module passes for its age.
    gradients.for_each([&](const Tensor& reached, const Tensor& /*gradient*/) {
      detail::refuse_if_forgotten(reached, stepped.empty() ? reached : stepped[0]->weight);
    });
  }
  if (updates.empty()) return zeros({}, groups_[0].lr.options(widest));

  std::vector<Tensor> all;
  for (const auto& [rule, update] : updates) {
    for (const Tensor& gradient : update.gradients) all.push_back(as(gradient, widest));
  }
  Tensor norm = global_norm(all, where);
  all.clear();
  for (auto& [rule, update] : updates) update.norm = as(norm, update.lr.dtype());
  std::erase_if(updates, [](const auto& entry) {
    return !entry.first->is_fused_ && !is_capturing() && !std::isfinite(entry.second.norm.item());
  });
  for (auto& [rule, update] : updates) {
    if (!rule->is_fused_) rule->clip(update);
  }
  apply_all(updates, where);
  for (Slot* slot : stepped) slot->version = slot->weight.storage().version();
  return norm;
}

void Optimizer::clip(Update& update) const {
  if (clip_norm_ == 0) return;
  const Tensor scale = minimum(clip_norm_ / update.norm, 1);
  for (Tensor& gradient : update.gradients) gradient = gradient * scale;
  update.norm = update.norm * scale;
}

// A caller may repeat a step that threw `OutOfMemory`, so that must come before the first write. A capture writes
// nothing.
void Optimizer::apply_all(const Updates& updates, Location where) {
  if (updates.empty()) return;
  constexpr Index scalars_per_weight = 64;  // in bytes: a new count, or AdamW's bias corrections
  Index room = 0;
  for (const auto& [rule, update] : updates)
    room = std::max(room, rule->temporary_bytes(update) + std::ssize(update.weights) * scalars_per_weight);
  const Update& first = updates[0].second;
  if (!is_capturing()) empty({room}, first.lr.options(DType::uint8));

  const auto writes_so_far = [&] {
    std::uint32_t count = 0;
    const auto add = [&](const std::vector<Tensor>& tensors) {
      for (const Tensor& tensor : tensors) count += tensor.storage().version();
    };
    add(first.masters.empty() ? first.weights : first.masters);
    add(first.steps);
    std::ranges::for_each(first.moments, add);
    return count;
  };
  const std::uint32_t earlier_writes = writes_so_far();
  for (const auto& [rule, update] : updates) {
    try {
      rule->is_fused_ ? rule->apply(update, where) : rule->apply_guarded(update, where);
    } catch (const OutOfMemory& error) {
      // A fused rule allocates before it writes.
      if (is_capturing() || (&update == &first && (rule->is_fused_ || writes_so_far() == earlier_writes))) throw;
      fail("optimizer: the update was partly applied, so do not repeat this step; resume from a checkpoint\n  ",
           error.what());
    }
  }
}

void Optimizer::apply_guarded(const Update& raw, Location where) {
  Update update = raw;
  if (!raw.masters.empty()) update.weights = std::exchange(update.masters, {});
  for (Tensor& steps : update.steps) steps = steps + 1;

  std::vector<std::pair<Tensor, Tensor>> before;
  const auto keep = [&](const std::vector<Tensor>& written) {
    if (!is_capturing()) return;
    for (const Tensor& tensor : written) before.emplace_back(tensor, tensor.copy());
  };
  keep(update.weights);
  keep(raw.steps);
  std::ranges::for_each(update.moments, keep);
  apply(update, where);
  for (std::size_t i = 0; i < raw.steps.size(); ++i) assign(raw.steps[i], update.steps[i], where);
  // Clipping turns an infinite norm into NaN, which fails this test too.
  for (const auto& [tensor, old] : before) assign(tensor, pb::where(raw.norm < HUGE_VAL, tensor, old), where);
  for (std::size_t i = 0; i < raw.masters.size(); ++i) assign(raw.weights[i], raw.masters[i], where);
}

NamedTensors Optimizer::state() {
  prepare();
  NamedTensors all;
  for (std::size_t g = 0; g < groups_.size(); ++g) {
    for (Slot& slot : groups_[g].slots) {
      if (!slot.has_state()) continue;
      all[text("steps.", g, '.', slot.name)] = slot.steps;
      if (slot.master.defined()) all["master." + slot.name] = slot.master;
      for (std::size_t i = 0; i < slot.moments.size(); ++i)
        all[text(groups_[g].rule->moment_names_[i], '.', slot.name)] = slot.moments[i];
    }
  }
  return all;
}

AdamW::AdamW(const NamedTensors& parameters, const AdamWOptions& options)
    : Optimizer(options.lr, options.weight_decay, {"m", "v"}, options.clip_norm), options_(options) {
  is_fused_ = true;
  add_group(parameters);
}

void AdamW::apply(const Update& update, Location where) {
  call(ops::AdamWStep{.weights = update.weights,
                      .masters = update.masters,
                      .m = update.moments[0],
                      .v = update.moments[1],
                      .gradients = update.gradients,
                      .lr = update.lr,
                      .norm = update.norm,
                      .counts = update.steps,
                      .beta1 = options_.beta1,
                      .beta2 = options_.beta2,
                      .eps = options_.eps,
                      .weight_decay = update.weight_decay,
                      .clip_norm = clip_norm_},
       where);
}

Sgd::Sgd(const NamedTensors& parameters, const SgdOptions& options)
    : Optimizer(options.lr, options.weight_decay, std::vector<std::string>(options.momentum != 0 ? 1 : 0, "velocity"),
                options.clip_norm),
      options_(options) {
  is_fused_ = true;
  add_group(parameters);
}

void Sgd::apply(const Update& update, Location where) {
  call(ops::SgdStep{.weights = update.weights,
                    .masters = update.masters,
                    .velocities = update.moments.empty() ? std::vector<Tensor>() : update.moments[0],
                    .gradients = update.gradients,
                    .lr = update.lr,
                    .norm = update.norm,
                    .momentum = options_.momentum,
                    .weight_decay = update.weight_decay,
                    .clip_norm = clip_norm_},
       where);
}

}  // namespace pb
