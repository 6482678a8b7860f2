#include <pullback/autograd/recording.h>

#include <atomic>

namespace pb::detail {
namespace {

constinit std::atomic<std::uint64_t> tapes_made = 0;

}  // namespace

int& pause_count() {
  static constinit thread_local int count = 0;
  return count;
}

void refuse_if_tracked(const Tensor& tensor) {
  const Recording* tape = Recording::current();
  require(tape == nullptr || !tape->tracks(tensor), "the tape tracks this ", tensor,
          " tensor, but does not record assign or Tensor's own views and copies, so its gradient would be lost\n"
          "  use an op (reshape, slice, transpose, clone, to), or call detached() first");
}

Recording::Link*& Recording::innermost() {
  static constinit thread_local Link* link = nullptr;
  return link;
}

/// The first tape from this link on that may still record. It frees the dead links on its way.
Recording* Recording::first_live(Link** from) {
  while (*from != nullptr) {
    Recording* tape = (*from)->tape;
    if (tape == nullptr) {
      delete std::exchange(*from, (*from)->outer);
    } else if (tape->used_ && !tape->rerunning_) {
      from = &(*from)->outer;
    } else {
      return tape;
    }
  }
  return nullptr;
}

Recording::Recording(TapeOptions options)
    : options_(options), id_(++tapes_made), link_(new Link{this, innermost()}), pauses_(pause_count()) {
  innermost() = link_;
}

Recording::~Recording() {
  link_->tape = nullptr;
  first_live(&innermost());
}

Recording* Recording::current() {
  Recording* tape = first_live(&innermost());
  return tape != nullptr && tape->pauses_ == pause_count() ? tape : nullptr;
}

std::shared_ptr<Recording> Recording::current_or_new(TapeOptions options) {
  Recording* outer = current();
  return outer != nullptr ? outer->shared_from_this() : std::make_shared<Recording>(options);
}

void Recording::join(const Tape& tape, TapeOptions options) {
  const std::scoped_lock lock(tapes_mutex_);
  tapes_.push_back(&tape);
  ++tape_count_;
  newest_options_ = options;
  nodes_before_newest_ = nodes_.size();
}

void Recording::leave(const Tape& tape) {
  const std::scoped_lock lock(tapes_mutex_);
  const bool was_outermost = tapes_[0] == &tape;
  std::erase(tapes_, &tape);
  // As in `tape = std::make_unique<Tape>()`, the newest takes this one's place and needs nothing of what it recorded.
  if (--tape_count_ == 1 && was_outermost && current() == this && nodes_.size() == nodes_before_newest_) {
    clear();
    id_ = ++tapes_made;
    result_count_ = 0;
    options_ = newest_options_;
  }
}

bool Recording::is_outermost(const Tape& tape) const {
  const std::scoped_lock lock(tapes_mutex_);
  return tapes_[0] == &tape;
}

void Recording::check_frozen(const Invocation& call) const {
  for (const FieldRef& input : call.fields()) {
    if (!input.def->has(Flag::frozen) || !input->defined()) continue;
    require(!tracks(*input), "the tape tracks ", input,
            ", but this op computes no gradient for it\n  freeze it, or pass stop_gradient of it");
    check_current(*input, [&] { return input.name(); });
  }
}

/// 0 for a constant.
std::int32_t Recording::value_of(const Tensor& tensor) {
  if (tensor.self().tape == id_) return tensor.self().value;
  if (!tensor.wants_grad()) return 0;
  const auto [entry, is_new] =
      leaf_numbers_.try_emplace(&tensor.self(), -static_cast<std::int32_t>(leaves_.size() + 1));
  if (is_new)
    leaves_.push_back(
        {.tensor = tensor, .first_node = nodes_.size(), .results_before = result_count_, .is_leaf_memory = true});
  return entry->second;
}

/// Refuses a tensor whose gradient would silently go to the wrong place, or nowhere.
void Recording::check_current(const Tensor& tensor, const std::function<std::string()>& name) const {
  const TensorData& data = tensor.self();
  const Writer& writer = tensor.storage().writer();
  if (data.version != tensor.storage().version() && (data.tape == id_ || writer.tape == id_)) {
    fail(name(), " was overwritten by ", writer.name, " (", writer.where,
         "), so the tape no longer knows how it was computed\n  use the result of an in-place op, or write to a copy");
  }
  if (data.tape == 0 || tracks(tensor)) return;
  for (const Link* link = innermost(); link != nullptr; link = link->outer) {
    const Recording* other = link->tape;
    if (other == nullptr || other->id_ != data.tape || other->used_) continue;
    fail(name(), " was computed on an enclosing tape, which is suspended, so no gradient would reach it",
         "\n  pass stop_gradient of it");
  }
}

/// Marks the inputs that want a gradient, and says whether any does.
bool Recording::admit(const Invocation& call) {
  const OpRef op = call.op();
  const bool differentiable = op.def().differentiable();
  bool any = false;
  for (const FieldRef& input : call.fields()) {
    if (input.def->role != Role::input || !input->defined()) continue;
    if (differentiable && carries_gradient(input, Role::input)) {
      check_current(*input, [&] { return input.name(); });
      input->state.value = value_of(*input);
      any |= input->state.wanted = input->state.value != 0;
      input->state.of_leaf = input->state.wanted && value(input->state.value).is_leaf_memory;
    }
    if (in_block_ || rerunning_) {
      const Storage& storage = input->storage();
      reads_.push_back({&op.def(), input.def, call.where(), input->state.value, input->numel(), input->self().offset,
                        storage.serial(), op.attrs_hash(), storage.version(), storage.writer()});
    }
  }
  for (const FieldDef& output : op.def().fields) {
    if (!output.has(Flag::reused)) continue;
    require(!op.field(output.linked).state.of_leaf, "cannot work in place on ", output.link,
            ", which is a tensor that wants a gradient, or a view of one\n  pass a clone of it");
  }
  return any;
}

std::int32_t Recording::give_history(const Tensor& result, bool is_leaf_memory) {
  if (++result_count_ > std::ssize(results_)) results_.push_back({.is_leaf_memory = is_leaf_memory});
  TensorData& data = result.self();
  data.tape = id_;
  data.version = result.storage().version();
  return data.value = result_count_;
}

void Recording::give_history(const Invocation& call) {
  for (const FieldRef& output : call.fields()) {
    if (!carries_gradient(output, Role::output)) continue;
    const Field* base = output.def->has(Flag::view_of) ? &call.op().field(output.def->linked) : nullptr;
    const bool is_leaf_memory = base != nullptr && base->state.of_leaf && &base->storage() == &output->storage();
    output->state.value = give_history(*output, is_leaf_memory);
  }
}

void Recording::run(Invocation& call) {
  if (!admit(call)) return call.run();
  const std::int32_t results_before = result_count_;
  const bool nested = is_nested();
  call.run(id_);
  give_history(call);
  if (in_block_ && !nested) return;
  nodes_.push_back({results_before, call.save(nested)});
  if (options_.recompute_cheap && !rerunning_ && !nested) drop_cheap_tensors(call);
}

void Recording::record(const std::vector<Tensor>& inputs, std::span<Tensor> outputs, Pullback pullback) {
  Step step{.pullback = std::move(pullback)};
  for (const Tensor& input : inputs) step.inputs.emplace_back(value_of(input), input.dtype());
  const std::int32_t results_before = result_count_;
  for (Tensor& output : outputs) {
    give_history(output = output.detached(), false);
    step.outputs.push_back(output.dtype());
  }
  nodes_.push_back({.results_before = results_before, .step = std::make_shared<const Step>(std::move(step))});
}

/// In the newest node, swaps saved views of cheap outputs for the means to make them again.
void Recording::drop_cheap_tensors(const Invocation& call) {
  Node& node = nodes_.back();
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): it is a call
  const std::vector<FieldRef> fields = node.saved->op.fields();
  for (std::size_t i = 0; i < fields.size(); ++i) {
    Field& field = *fields[i];
    if (fields[i].def->role != Role::input || !field.defined() || field.is_placeholder()) continue;
    const auto found = cheap_outputs_.find(&field.storage());
    if (found == cheap_outputs_.end()) continue;
    const CheapOutput& source = found->second;
    if (source.storage.expired() || source.version != field.storage().version()) continue;
    node.dropped.push_back({i, source.node, source.field, field.strides(), field.self().offset});
    field.set(Tensor::placeholder(field.shape(), field.options()));
  }
  if (!node.dropped.empty()) return;  // one rerun never waits on another
  for (std::size_t i = 0; i < fields.size(); ++i) {
    const Field& output = *call.fields()[i];
    if (!fields[i].def->has(Flag::cheap) || output.self().offset != 0) continue;
    cheap_outputs_.insert_or_assign(
        &output.storage(), CheapOutput{output.self().storage, output.storage().version(), nodes_.size() - 1, i});
  }
}

std::vector<Tensor> Recording::run_block(BlockFunction function, Location where) {
  // An enclosing block's rerun will come here again, and an inner tape's backward would keep the activations anyway.
  if (in_block_ || is_nested()) return function();
  auto block = std::make_unique<Block>(
      Block{std::move(function), generator(), NameScope::current(), where, Storage::next_serial(), result_count_});
  if (!rerunning_) reads_.clear();
  const auto earlier_reads = std::ssize(reads_);
  const auto earlier_nodes = std::ssize(nodes_), earlier_leaves = std::ssize(leaves_);
  std::vector<Tensor> outputs;
  {
    const Scoped inside(in_block_, true);
    outputs = block->function();
  }
  nodes_.erase(nodes_.begin() + earlier_nodes, nodes_.end());  // those of the tapes inside it
  for (Value& leaf : std::span(leaves_).subspan(earlier_leaves)) leaf.first_node = nodes_.size();
  block->results_after = result_count_;
  block->reads.assign(reads_.begin() + earlier_reads, reads_.end());
  nodes_.push_back({block->results_before, std::nullopt, std::move(block)});
  return outputs;
}

}  // namespace pb::detail
