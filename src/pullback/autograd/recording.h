// What a tape holds. Internal: recording.cpp fills it, and backward.cpp empties it.
#pragma once

#include <pullback/autograd/gradient_sum.h>
#include <pullback/autograd/invocation.h>
#include <pullback/autograd/tape.h>
#include <pullback/core/generator.h>

namespace pb::detail {

using BlockFunction = std::function<std::vector<Tensor>()>;

class Recording : Pinned {
 public:
  explicit Recording(TapeOptions options);
  ~Recording();

  /// The tape that this thread's ops go on, if any.
  static Recording* current();

  /// Runs a call, and records it if a gradient can flow through it.
  void run(Invocation& call);
  std::vector<Tensor> run_block(BlockFunction function, Location where);

  bool tracks(const Tensor& tensor) const { return tensor.self().tape == id_ || tensor.wants_grad(); }
  /// Whether the tensor is a result or a gradient of a tape inside this one, and so depends on what this one tracks.
  bool is_from_inner_tape(const Tensor& tensor) const;
  /// Throws if an input that the op cannot differentiate is tracked.
  void check_frozen(const Invocation& call) const;
  void watch(const Tensor& tensor);
  void backward(std::vector<Seed> seeds, Gradients& total);

 private:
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
    Tensor tensor;               // a leaf, or a watched result
    std::size_t first_node = 0;  // a leaf's gradient is complete once backward has passed this node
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

  /// A call, or a block.
  struct Node {
    std::optional<Saved> saved;
    std::unique_ptr<Block> block{};
    std::vector<DroppedView> dropped{};
    std::optional<AnyOp> rerun{};  // of a cheap op
  };

  Value& value(std::int32_t number) {
    return number > 0 ? results_[static_cast<std::size_t>(number - 1)] : leaves_[static_cast<std::size_t>(-number - 1)];
  }

  std::int32_t value_of(const Tensor& tensor);
  void check_current(const Tensor& tensor, const std::function<std::string()>& name) const;
  bool admit(const Invocation& call);
  void give_history(const Invocation& call);
  void drop_cheap_tensors(const Invocation& call);

  const Tensor& deposit(Gradients& total, const Tensor& tensor, GradientSum& sum) const;
  void plant(std::vector<Seed> seeds);
  void pull_back_node(Node node, Gradients& total);
  void restore_dropped(const Node& node, std::span<const FieldRef> fields);
  void rerun(const Block& block);
  void finish_leaves(Gradients& total);
  void clear();

  TapeOptions options_;
  std::uint64_t id_;
  Link* link_;
  int pauses_;  // `Untaped` scopes that were open when it began; any further one suspends it
  bool used_ = false, rerunning_ = false, in_block_ = false;

  std::vector<Node> nodes_;
  std::vector<Value> results_, leaves_;
  std::int32_t result_count_ = 0;  // below results_.size() while a block is rerun
  std::unordered_map<const TensorData*, std::int32_t> leaf_numbers_;
  std::unordered_map<const Storage*, CheapOutput> cheap_outputs_;
  std::vector<Read> reads_;
  std::vector<std::uint64_t> inner_tapes_;  // that began while this one was recording, in order
  bool is_inner_ = false;
};

/// The `Untaped` scopes open on this thread.
int& pause_count();

}  // namespace pb::detail
