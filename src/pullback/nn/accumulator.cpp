#include <pullback/autograd/observer.h>
#include <pullback/core/graph.h>
#include <pullback/nn/accumulator.h>
#include <pullback/nn/membership.h>
#include <pullback/ops/arithmetic.h>

#include <cstring>

namespace pb {

/// Hands each gradient over as soon as it is complete, and lets go of it, so that no second set builds up.
struct Accumulator::Collector final : Observer {
  Collector(Accumulator& owner, bool is_last) : owner(owner), is_last(is_last) {}

  void gradient_ready(const Tensor& leaf, const Tensor& gradient) override {
    if (!fresh.contains(leaf) || &fresh[leaf] != &gradient) return;  // it is that of an inner tape
    if (previous.defined()) fresh.take(previous);                    // other observers have yet to see this one
    previous = leaf;
    owner.collect(leaf, gradient, is_last);
  }

  Accumulator& owner;
  bool is_last;
  Gradients fresh;
  Tensor previous;
};

Accumulator::Accumulator(const NamedTensors& parameters, Communicator world, Index bucket_bytes)
    : world_(std::move(world)), parameters_(parameters.begin(), parameters.end()), bucket_bytes_(bucket_bytes) {
  require(!parameters.empty(), "accumulator: it has no parameters");
  require(bucket_bytes > 0, "accumulator: bucket_bytes must be positive, got ", bucket_bytes);
  // With layers.9 before layers.10, a bucket holds gradients that are complete at about the same time.
  std::ranges::sort(parameters_,
                    [](const auto& a, const auto& b) { return strverscmp(a.first.c_str(), b.first.c_str()) < 0; });
  for (const auto& [name, parameter] : parameters_) detail::note_trained(parameter);
  lay_out();
}

void Accumulator::lay_out() {
  entries_.clear();
  entry_of_.clear();
  buckets_.clear();
  order_.clear();
  has_agreed_ = false;
  const auto room = [](const Tensor& parameter) { return round_up(parameter.numel(), 128); };
  TensorOptions wide{DType::fp32, parameters_[0].second.device()};
  Index size = 0;
  for (const auto& [name, parameter] : parameters_) {
    if (!parameter.wants_grad() || !entry_of_.emplace(&parameter.self(), entries_.size()).second) continue;
    require(parameter.device() == wide.device, "accumulator: ", name, " is on ", parameter.device(), ", the others on ",
            wide.device);
    wide.dtype = promoted(wide.dtype, parameter.dtype());
    entries_.push_back({parameter});
    size += room(parameter);
  }
  sums_ = empty({size}, wide);
  loss_ = zeros({}, wide);
  share_ = zeros({}, wide);
  reached_ = empty({std::ssize(entries_)}, {DType::int64});

  Index offset = 0, start = 0;
  for (Entry& entry : entries_) {
    const Index end = offset + room(entry.parameter);
    if (buckets_.empty() || (end - start) * size_of(wide.dtype) > bucket_bytes_) {
      order_.insert(order_.begin(), std::ssize(buckets_));
      buckets_.emplace_back();
      start = offset;
    }
    entry.sum = sums_.view(entry.parameter.shape(), dense_strides(entry.parameter.shape()), offset);
    entry.bucket = buckets_.size() - 1;
    buckets_.back().sums = sums_.narrowed(0, start, end - start);
    ++buckets_.back().entries;
    offset = end;
  }
}

void Accumulator::begin(Index count, std::optional<Index> total) {
  require(sent_ == 0, "accumulator: a step cannot start again once it has sent gradients; finish it first");
  require(count >= 0 && count <= total.value_or(count), "accumulator: a step cannot have ", count, " items",
          total ? text(" of ", *total) : "");
  for (const auto& [name, parameter] : parameters_) {
    if (!parameter.wants_grad() || entry_of_.contains(&parameter.self())) continue;
    require(std::ranges::none_of(entries_, &Entry::is_in_graph), "accumulator: ", name,
            " was unfrozen after a graph was captured without it\n  make a new accumulator, and capture again");
    lay_out();
  }
  total_ = total ? *total : convert<Index>(world_.sum(static_cast<double>(count)));
  left_ = count;
  in_step_ = true;
  for (const Tensor* zeroed : {&sums_, &loss_, &reached_}) fill(*zeroed, 0);
  for (Bucket& bucket : buckets_) bucket.missing = bucket.entries;
  completed_.clear();
}

void Accumulator::weigh(Index count) {
  require(in_step_, "accumulator: call begin before adding a part");
  require(count >= 0 && count <= left_, "accumulator: a part has ", count, " items, but ", left_, " are left");
  fill(share_, static_cast<double>(count) / static_cast<double>(std::max<Index>(total_, 1)));
  left_ -= count;
}

void Accumulator::add(Tape& tape, const Tensor& mean_loss, Index count) {
  require(mean_loss.numel() == 1, "accumulator: the loss must have one element, got ", mean_loss);
  if (!is_capturing()) {
    weigh(count);
    if (count == 0) return;  // its mean may be NaN, and the buckets may have gone
  }
  {
    Collector collector(*this, left_ == 0 && !is_capturing());
    const ObserverScope scope(collector);
    tape.backward({{mean_loss, share_.reshaped(mean_loss.shape()).copy(mean_loss.options())}}, collector.fresh);
  }
  const Untaped untaped;
  assign(loss_, loss_ + mean_loss.detached().reshaped({}) * share_);
}

void Accumulator::replay(const Graph& graph, Index count) {
  weigh(count);
  if (count == 0) return;
  graph.replay();
  for (std::size_t i = 0; i < entries_.size(); ++i)
    reached_.mutable_data<Index>()[i] |= entries_[i].is_in_graph ? 1 : 0;
}

void Accumulator::collect(const Tensor& leaf, const Tensor& gradient, bool is_last) {
  const auto found = entry_of_.find(&leaf.self());
  if (found == entry_of_.end()) return detail::refuse_if_forgotten(leaf, parameters_[0].second);
  Entry& entry = entries_[found->second];
  if (entry.sum.numel() > 0) backend(entry.sum.device()).add(entry.sum, std::array{entry.sum, gradient});
  if (is_capturing()) {
    entry.is_in_graph = true;
    return;
  }
  reached_.mutable_data<Index>()[found->second] = 1;
  if (!world_ || !is_last || --buckets_[entry.bucket].missing > 0) return;
  completed_.push_back(static_cast<Index>(entry.bucket));
  while (sent_ < order_.size() && buckets_[order_[sent_]].missing == 0)
    world_.start_sum(buckets_[order_[sent_++]].sums);
}

const Gradients& Accumulator::finish() {
  require(in_step_, "accumulator: call begin before finish");
  require(left_ == 0, "accumulator: ", left_, " of the step's items have not been added");
  while (sent_ < order_.size()) world_.start_sum(buckets_[order_[sent_++]].sums);
  world_.start_sum(loss_);
  world_.start_sum(reached_);
  world_.wait();
  sent_ = 0;
  in_step_ = false;
  if (world_ && !has_agreed_) agree_on_order();

  gradients_.clear();
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    if (reached_.data<Index>()[i] > 0) gradients_.slot(entries_[i].parameter) = entries_[i].sum;
  }
  return gradients_;
}

/// Takes the order in which rank 0 completed the buckets in its first step. No result depends on it.
void Accumulator::agree_on_order() {
  for (const Index bucket : order_) {
    if (buckets_[bucket].missing > 0) completed_.push_back(bucket);
  }
  const Tensor agreed = tensor(completed_, {std::ssize(completed_)});
  world_.broadcast(agreed);
  agreed.copy_to(order_);
  has_agreed_ = true;
}

}  // namespace pb
