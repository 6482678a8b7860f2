// The backward pass of a tape that shares its recording with others.
#include <pullback/autograd/recording.h>

#include <ranges>
#include <set>

namespace pb::detail {

/// The nodes may serve another pass, so this one keeps its cotangents to itself, and works on copies of the calls.
class Recording::NestedBackward {
 public:
  /// `lowest_node`: the nodes below it cannot be relied on.
  NestedBackward(Recording& tape, std::size_t lowest_node, Gradients& total)
      : tape_(tape), lowest_node_(lowest_node), total_(total) {}

  void run(const std::vector<Seed>& seeds, const std::vector<Tensor>& watched, bool watched_only) {
    for (const Tensor& tensor : watched) watched_[tape_.value_of(tensor)] = tensor;
    if (watched_only) find_independent_results(seeds);
    for (const auto& [output, cotangent] : seeds) add(tape_.value_of(output), cotangent);
    // Results are numbered in the order of their nodes, so the highest that has a cotangent is complete.
    for (std::size_t index = tape_.nodes_.size(); highest_pending() > last_independent_;) {
      const std::size_t end = nodes_until(highest_pending(), index);
      if (end == lowest_node_ || tape_.nodes_[end - 1].block) break;
      index = end - 1;
      tape_.nodes_[index].saved ? pull_back_call(index) : pull_back_step(index);
    }
    require(highest_pending() <= last_independent_,
            "backward: an inner tape cannot differentiate through a recomputed block that began before it\n"
            "  begin the tape first, or ask its gradients() for the block's results");
    for (const auto& [number, terms] : pending_) {
      const Tensor tensor = watched_.contains(number) ? watched_[number] : tape_.value(number).tensor;
      deposit(tensor, terms);
    }
  }

 private:
  std::int32_t highest_pending() const { return pending_.empty() ? 0 : pending_.rbegin()->first; }

  /// Whether some wanted gradient passes through this value.
  bool is_needed(std::int32_t number) const {
    if (number == 0 || !is_pruned_) return number != 0;
    return watched_.contains(number) || (number > last_independent_ && !independent_.contains(number));
  }

  /// One past the node that made this result, among those from the lowest to `end`.
  std::size_t nodes_until(std::int32_t number, std::size_t end) const {
    const auto nodes = std::span(tape_.nodes_).first(end).subspan(lowest_node_);
    return lowest_node_ + (std::ranges::lower_bound(nodes, number, {}, &Node::results_before) - nodes.begin());
  }

  static std::vector<std::int32_t> inputs_of(const Node& node) {
    std::vector<std::int32_t> numbers;
    if (node.step) std::ranges::copy(std::views::keys(node.step->inputs), std::back_inserter(numbers));
    for (const FieldRef& input : node.saved ? node.saved->op.fields() : std::vector<FieldRef>()) {
      if (input->wants_grad()) numbers.push_back(input->state.value);
    }
    return numbers;
  }

  /// Those that lead to the seeds but depend on no watched tensor. The results of a block may depend on anything.
  void find_independent_results(const std::vector<Seed>& seeds) {
    is_pruned_ = true;
    last_independent_ = tape_.result_count_;
    for (const auto& [number, tensor] : watched_) {
      last_independent_ = std::min(last_independent_, number > 0 ? number : tape_.value(number).results_before);
    }
    std::set<std::int32_t> unvisited;
    for (const Seed& seed : seeds) unvisited.insert(tape_.value_of(seed.output));
    std::map<std::size_t, std::vector<std::int32_t>> reached;  // the inputs of each node, by `nodes_until`
    while (!unvisited.empty() && *unvisited.rbegin() > last_independent_) {
      const std::size_t end = nodes_until(unvisited.extract(*unvisited.rbegin()).value(), tape_.nodes_.size());
      if (end == lowest_node_ || tape_.nodes_[end - 1].block || reached.contains(end)) continue;
      for (const std::int32_t input : reached[end] = inputs_of(tape_.nodes_[end - 1])) unvisited.insert(input);
    }
    for (const auto& [end, inputs] : reached) {
      if (std::ranges::any_of(inputs, [&](std::int32_t input) { return is_needed(input); })) continue;
      const std::int32_t last = end < tape_.nodes_.size() ? tape_.nodes_[end].results_before : tape_.result_count_;
      for (std::int32_t number = last; number > tape_.nodes_[end - 1].results_before; --number)
        independent_.insert(number);
    }
  }

  void add(std::int32_t number, const Tensor& term) {
    if (is_needed(number)) pending_[number].push_back(term);
  }

  void deposit(const Tensor& tensor, std::vector<Tensor> terms) {
    if (total_.contains(tensor)) terms.push_back(total_.take(tensor));
    const Tensor& gradient = total_.slot(tensor) = recorded_sum(terms, widened(tensor.dtype()));
    if (!tensor.wants_grad() || current() != nullptr || !ObserverScope::any()) return;
    ObserverScope::notify([&](Observer& observer) { observer.gradient_ready(tensor, gradient); });
  }

  /// Undefined if nothing has reached this result.
  Tensor take_cotangent(std::int32_t number, DType dtype) {
    const auto entry = pending_.extract(number);
    if (entry.empty()) return {};
    const std::vector<Tensor>& terms = entry.mapped();
    if (watched_.contains(number)) deposit(watched_[number], terms);
    return terms.size() == 1 && terms[0].dtype() == dtype ? terms[0] : recorded_sum(terms, dtype);
  }

  void pull_back_step(std::size_t index) {
    const std::shared_ptr<const Step> step = tape_.nodes_[index].step;
    std::int32_t number = tape_.nodes_[index].results_before;
    std::vector<Tensor> cotangents;
    for (const DType dtype : step->outputs) cotangents.push_back(take_cotangent(++number, dtype));
    if (std::ranges::none_of(step->inputs, [&](const auto& input) { return is_needed(input.first); })) return;
    const std::vector<Tensor> gradients = step->pullback(std::move(cotangents));
    for (std::size_t i = 0; i < gradients.size(); ++i) add(step->inputs[i].first, gradients[i]);
  }

  void pull_back_call(std::size_t index) {
    const Saved saved = *tape_.nodes_[index].saved;  // NOLINT(bugprone-unchecked-optional-access): it is a call
    const std::vector<FieldRef> fields = saved.op.fields();
    {
      const Untaped untaped;
      tape_.restore_dropped(tape_.nodes_[index].dropped, fields);
    }
    for (const FieldRef& field : fields) {
      const std::int32_t number = field->state.value;
      if (number == 0) continue;
      restore_history(*field);
      field->state.wanted = field->state.wanted && is_needed(number);
      if (field.def->role != Role::output) continue;
      const bool keep_wide = tape_.value(number).is_leaf_memory && field.def->has(Flag::wide_grad);
      field->grad = take_cotangent(number, keep_wide ? widened(field->dtype()) : field->dtype());
    }
    if (std::ranges::none_of(fields, [](const FieldRef& field) { return field->wants_grad(); })) return;
    current() != nullptr ? pull_back_recorded(saved, fields) : pull_back(saved, fields);
    for (const FieldRef& input : fields) {
      if (input->wants_grad()) add(input->state.value, input->grad);
    }
  }

  /// A saved field may be a dense copy or a placeholder, which has none.
  void restore_history(Field& field) const {
    field.set(field.is_placeholder() ? Tensor::placeholder(field.shape(), field.options()) : field.detached());
    field.self().tape = tape_.id_;
    field.self().value = field.state.value;
    field.self().version = field.state.version;
  }

  Recording& tape_;
  std::size_t lowest_node_;
  Gradients& total_;
  std::map<std::int32_t, Tensor> watched_;
  std::map<std::int32_t, std::vector<Tensor>> pending_;  // the terms of each cotangent
  bool is_pruned_ = false;
  std::int32_t last_independent_ = 0;   // results up to this one need no VJP,
  std::set<std::int32_t> independent_;  // and nor do these
};

void Recording::backward_nested(const std::vector<Seed>& seeds, const std::vector<Tensor>& watched, NestedTape tape,
                                Gradients& total) {
  std::optional<Untaped> unrecorded;
  if (current() != this || tape.is_outermost) unrecorded.emplace();
  // A block keeps no nodes the first time, and must do the same when it is rerun.
  NestedBackward(*this, in_block_ || rerunning_ ? tape.first_node : 0, total).run(seeds, watched, tape.watched_only);
}

}  // namespace pb::detail
