// What a tape holds, and shares with the tapes inside it. Internal: recording.cpp fills it, backward.cpp empties it,
// and nested_backward.cpp reads it while it grows.
#pragma once

#include <pullback/autograd/gradient_sum.h>
#include <pullback/autograd/invocation.h>
#include <pullback/autograd/tape.h>
#include <pullback/core/generator.h>

#include <mutex>

namespace pb::detail {

using BlockFunction = std::function<std::vector<Tensor>()>;

/// Turns one cotangent for each output, undefined if there is none, into one gradient for each input.
using Pullback = std::function<std::vector<Tensor>(std::vector<Tensor>)>;

class Recording : Pinned, public std::enable_shared_from_this<Recording> {
 public:
  explicit Recording(TapeOptions options);
  ~Recording();

  /// The one that this thread's ops go on, if any.
  static Recording* current();
  static std::shared_ptr<Recording> current_or_new(TapeOptions options);

  /// A tape belongs to the recording until it is used or ends, which may be on any thread.
  void join(const Tape& tape, TapeOptions options);
  void leave(const Tape& tape);
  bool is_nested() const { return tape_count_ > 1; }
  bool is_outermost(const Tape& tape) const;
  bool is_rerunning() const { return rerunning_; }
  std::uint64_t id() const { return id_; }
  std::size_t node_count() const { return nodes_.size(); }

  /// Runs a call, and records it if a gradient can flow through it.
  void run(Invocation& call);
  std::vector<Tensor> run_block(BlockFunction function, Location where);
  /// Records a step that is no op. It replaces each of `outputs` by the same elements with a history.
  void record(const std::vector<Tensor>& inputs, std::span<Tensor> outputs, Pullback pullback);

  bool tracks(const Tensor& tensor) const { return tensor.self().tape == id_ || tensor.wants_grad(); }
  /// Throws if an input that the op cannot differentiate is tracked.
  void check_frozen(const Invocation& call) const;
  void watch(const Tensor& tensor) { value(value_of(tensor)).tensor = tensor; }

  void check_seeds(const std::vector<Seed>& seeds, const Tape& tape) const;
  /// For the only tape. It frees each node as it passes.
  void backward(std::vector<Seed> seeds, const std::vector<Tensor>& watched, Gradients& total);
  struct NestedTape {
    std::size_t first_node;
    bool is_outermost, watched_only;
  };
  /// For one of several tapes. It keeps the nodes, and is itself recorded if a tape encloses this one.
  void backward_nested(const std::vector<Seed>& seeds, const std::vector<Tensor>& watched, NestedTape tape,
                       Gradients& total);

 private:
  class NestedBackward;

  /// A tape's place in its thread's list. The tape may end on any thread, so only the list's own frees the link.
  struct Link {
    std::atomic<Recording*> tape;
    Link* outer;
  };
  static Link*& innermost();
  static Recording* first_live(Link** from);

  /// A gradient being collected. Fields refer to one by number: n > 0 for results_[n - 1], -n for leaves_[n - 1].
  struct Value {
    GradientSum sum;
    Tensor tensor;                    // a leaf, or a watched result
    std::size_t first_node = 0;       // a leaf's gradient is complete once backward has passed this node
    std::int32_t results_before = 0;  // which cannot depend on a leaf
    bool is_leaf_memory = false;
  };

  /// A `cheap` output, and a saved view of one that was dropped.
  struct CheapOutput {
    std::weak_ptr<Storage> storage;
    std::uint32_t version;
    std::size_t node, field;
  };
  struct DroppedView {
    std::size_t field, source_node, source_field;
    Shape strides;
    Index offset;
  };

  /// One input of one op in a block. A rerun must read the same.
  struct Read {
    const OpDef* op;
    const FieldDef* field;
    Location where;
    std::int32_t value;
    Index numel, offset;
    std::uint64_t storage;  // its serial number
    std::size_t attrs;
    std::uint32_t version;
    Writer writer;
  };

  /// Stands for all the nodes that its function will record when backward reruns it.
  struct Block {
    BlockFunction function;
    Generator random;
    ScopeName scope;
    Location where;
    std::uint64_t first_storage;  // those that it made have later serial numbers
    std::int32_t results_before = 0, results_after = 0;
    std::vector<Read> reads{};
  };

  /// What `record` records. Its outputs are the results from the node's `results_before` + 1 on.
  struct Step {
    std::vector<std::pair<std::int32_t, DType>> inputs;
    std::vector<DType> outputs;
    Pullback pullback;
  };

  /// A call, a block or a step.
  struct Node {
    std::int32_t results_before;
    std::optional<Saved> saved{};
    std::unique_ptr<Block> block{};
    std::shared_ptr<const Step> step{};
    std::vector<DroppedView> dropped{};
    std::optional<AnyOp> rerun{};  // of a cheap op
  };

  Value& value(std::int32_t number) {
    return number > 0 ? results_[static_cast<std::size_t>(number - 1)] : leaves_[static_cast<std::size_t>(-number - 1)];
  }

  std::int32_t value_of(const Tensor& tensor);
  void check_current(const Tensor& tensor, const std::function<std::string()>& name) const;
  bool admit(const Invocation& call);
  std::int32_t give_history(const Tensor& result, bool is_leaf_memory);
  void give_history(const Invocation& call);
  void drop_cheap_tensors(const Invocation& call);

  const Tensor& deposit(Gradients& total, const Tensor& tensor, GradientSum& sum) const;
  void pull_back_node(Node node, Gradients& total);
  void pull_back_step(const Node& node, Gradients& total);
  Tensor take_cotangent(std::int32_t number, DType dtype, Gradients& total);
  void restore_dropped(std::span<const DroppedView> dropped, std::span<const FieldRef> fields);
  void rerun(const Block& block);
  void finish_leaves(Gradients& total);
  void clear();

  TapeOptions options_;
  std::uint64_t id_;
  Link* link_;
  mutable std::mutex tapes_mutex_;
  std::vector<const Tape*> tapes_;  // the outermost first
  std::atomic<std::size_t> tape_count_ = 0;
  TapeOptions newest_options_;
  std::size_t nodes_before_newest_ = 0;
  int pauses_;  // `Untaped` scopes that were open when it began; any further one suspends it
  bool used_ = false, rerunning_ = false, in_block_ = false;

  std::vector<Node> nodes_;
  std::vector<Value> results_, leaves_;
  std::int32_t result_count_ = 0;  // below results_.size() while a block is rerun
  std::unordered_map<const TensorData*, std::int32_t> leaf_numbers_;
  std::unordered_map<const Storage*, CheapOutput> cheap_outputs_;
  std::vector<Read> reads_;
};

class NoHigherDerivatives : public Error {
 public:
  using Error::Error;
};

/// The sum of `terms` in `dtype`, in dense memory of its own. The current tape, if any, records it.
Tensor recorded_sum(const std::vector<Tensor>& terms, DType dtype);

/// `pull_back` on the current tape, for an op whose fields and cotangents carry their histories there. If the op has no
/// higher derivatives, that is an error only once a backward pass reaches these gradients.
void pull_back_recorded(const Saved& saved, std::span<const FieldRef> fields);

/// The `Untaped` scopes open on this thread.
int& pause_count();

}  // namespace pb::detail
