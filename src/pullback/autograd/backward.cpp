#include <pullback/autograd/recording.h>

namespace pb::detail {

/// Adds `sum` to the entry of `tensor`, and returns that.
const Tensor& Recording::deposit(Gradients& total, const Tensor& tensor, GradientSum& sum) const {
  const bool is_new = !total.contains(tensor);
  if (!is_new) sum.add(total.take(tensor), tensor.dtype());
  Tensor gradient = sum.take(widened(tensor.dtype()));
  if (!gradient.is_sole_owner() || !gradient.is_dense() || !gradient.is_aligned()) gradient = gradient.copy();
  return total.slot(tensor) = std::move(gradient);
}

void Recording::backward(std::vector<Seed> seeds, const std::vector<Tensor>& watched, Gradients& total) {
  for (const Tensor& tensor : watched) watch(tensor);
  for (Seed& seed : seeds) {
    if (!tracks(seed.output)) continue;
    Tensor cotangent = as_cotangent(std::move(seed.cotangent), seed.output, "a seed");
    value(value_of(seed.output)).sum.add(std::move(cotangent), seed.output.dtype());
  }
  seeds.clear();
  used_ = true;
  const Untaped hide_outer_tapes;
  try {
    finish_leaves(total);
    while (!nodes_.empty()) {
      Node node = std::move(nodes_.back());
      nodes_.pop_back();
      if (node.saved) {
        pull_back_node(std::move(node), total);
      } else {
        node.block ? rerun(*node.block) : pull_back_step(node, total);
      }
      finish_leaves(total);
    }
  } catch (...) {
    clear();
    throw;
  }
  clear();
}

void Recording::check_seeds(const std::vector<Seed>& seeds, const Tape& tape) const {
  require(!in_block_ || !is_outermost(tape), "backward: cannot start inside a recomputed block");
  bool any = false;
  for (const auto& [output, cotangent] : seeds) {
    require(tracks(output) || output.self().tape == 0, "backward: this ", output,
            " tensor was computed on another tape; a result can be differentiated only on its own");
    if (!tracks(output)) continue;
    check_current(output, [&, &output = output] { return text("backward: this ", output, " tensor"); });
    check_cotangent(cotangent, output, "a seed");
    any = true;
  }
  require(any, "backward: the result was computed outside this tape, or from nothing that wants a gradient");
}

/// Undefined if nothing has reached this result.
Tensor Recording::take_cotangent(std::int32_t number, DType dtype, Gradients& total) {
  Value& result = value(number);
  if (result.sum.empty()) return {};
  if (result.tensor.defined()) {
    GradientSum copy = result.sum;
    deposit(total, result.tensor, copy);
  }
  return result.sum.take(dtype);
}

void Recording::pull_back_step(const Node& node, Gradients& total) {
  std::vector<Tensor> cotangents;
  std::int32_t number = node.results_before;
  for (const DType dtype : node.step->outputs) cotangents.push_back(take_cotangent(++number, dtype, total));
  if (std::ranges::none_of(cotangents, &Tensor::defined)) return;
  const std::vector<Tensor> gradients = node.step->pullback(std::move(cotangents));
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    const auto [input, dtype] = node.step->inputs[i];
    if (input != 0) value(input).sum.add(gradients[i], dtype);
  }
}

void Recording::pull_back_node(Node node, Gradients& total) {
  struct Contribution {
    std::int32_t value;
    DType dtype;
    Tensor gradient;
  };
  std::vector<Contribution> contributions;
  {
    const Saved saved = *std::move(node.saved);  // NOLINT(bugprone-unchecked-optional-access): not a block
    const std::vector<FieldRef> fields = saved.op.fields();
    bool reached = false;
    for (const FieldRef& output : fields) {
      if (output.def->role != Role::output || output->state.value == 0) continue;
      const bool keep_wide = value(output->state.value).is_leaf_memory && output.def->has(Flag::wide_grad);
      output->grad = take_cotangent(output->state.value, keep_wide ? widened(output->dtype()) : output->dtype(), total);
      reached |= output->grad.defined();
    }
    if (!reached) return;

    restore_dropped(node.dropped, fields);
    pull_back(saved, fields);
    contributions.reserve(fields.size());
    for (const FieldRef& input : fields) {
      if (input->wants_grad()) contributions.push_back({input->state.value, input->dtype(), std::move(input->grad)});
    }
  }
  // With the node gone, its cotangents and saved tensors no longer count as owners.
  for (Contribution& c : contributions) value(c.value).sum.add(std::move(c.gradient), c.dtype);
}

void Recording::restore_dropped(std::span<const DroppedView> dropped, std::span<const FieldRef> fields) {
  for (const DroppedView& view : dropped) {
    Node& source = nodes_[view.source_node];
    if (!source.rerun && source.saved) {
      check_versions(*source.saved);
      const NameScope scope(source.saved->scope);
      forward(source.rerun.emplace(source.saved->op), source.saved->where);
    }
    Field& field = *fields[view.field];
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): a cheap output comes from a call
    field.set(source.rerun->fields()[view.source_field]->view(field.shape(), view.strides, view.offset));
    field.state.version = field.storage().version();
  }
}

/// Puts the block's nodes on the tape. Its results get the numbers they had before, so their cotangents are waiting.
void Recording::rerun(const Block& block) {
  const auto first = results_.begin() + block.results_before, last = results_.begin() + block.results_after;
  if (std::all_of(first, last, [](const Value& result) { return result.sum.empty(); })) return;
  const std::uint64_t first_storage = Storage::next_serial();
  {
    const Scoped recording(rerunning_, true), second_time(updating_flag(), false);
    const Scoped unpaused(pauses_, pause_count());
    const Scoped rewound(generator(), block.random);
    const NameScope scope(block.scope);
    require(current() == this, "backward: cannot rerun a block while another tape is recording");
    result_count_ = block.results_before;
    reads_.clear();
    block.function();
  }
  const auto same_step = [&](const Read& now, const Read& then) {
    // A leaf that the block makes has a new number.
    const bool both_made_inside = now.storage > first_storage && then.storage > block.first_storage;
    return now.field == then.field && now.attrs == then.attrs &&
           (now.value == then.value || std::max(now.value, then.value) < 0) && now.numel == then.numel &&
           now.offset == then.offset && (now.storage == then.storage || both_made_inside);
  };
  require(result_count_ == block.results_after &&
              std::equal(reads_.begin(), reads_.end(), block.reads.begin(), block.reads.end(), same_step),
          "backward: the block given to recompute (", block.where,
          ") ran other ops, or on other tensors, the second time\n  capture by value whatever changes before backward");
  for (std::size_t i = 0; i < reads_.size(); ++i) {
    const Read& read = reads_[i];
    require(read.version == block.reads[i].version, "backward: ", read.op->name, " (", read.where, ") must read ",
            read.field->name, " again, but ", read.writer.name, " (", read.writer.where,
            ") has since overwritten it\n  write to it after backward, or pass a copy");
  }
}

void Recording::finish_leaves(Gradients& total) {
  while (!leaves_.empty() && leaves_.back().first_node >= nodes_.size()) {
    Value leaf = std::move(leaves_.back());
    leaves_.pop_back();
    leaf_numbers_.erase(&leaf.tensor.self());
    if (leaf.sum.empty()) continue;
    const Tensor& gradient = deposit(total, leaf.tensor, leaf.sum);
    if (ObserverScope::any()) ObserverScope::notify([&](Observer& o) { o.gradient_ready(leaf.tensor, gradient); });
  }
}

void Recording::clear() {
  nodes_ = std::vector<Node>();
  results_ = leaves_ = std::vector<Value>();
  leaf_numbers_.clear();
  cheap_outputs_.clear();
}

}  // namespace pb::detail
