// Optimisers. A step of `AdamW` or `Sgd` is a few launches over all parameters, and never waits for the device.
#pragma once

#include <pullback/autograd/gradients.h>

#include <optional>

namespace pb {

class Graph;

struct GroupOptions {
  double lr_scale = 1;                 ///< The group's rate is the optimiser's times this.
  std::optional<double> weight_decay;  ///< By default, the optimiser's.
};

/// An optimiser is a rule that updates a group of parameters: `apply`. The rest is done here, for every rule: clipping,
/// skipping a step whose gradients are not finite, counting steps, and masters. A bf16 parameter gets an fp32 master,
/// in which updates too small for bf16 add up; if anything else writes to the parameter, the master follows. State is
/// fp32, or fp64 for fp64 parameters.
class Optimizer : Pinned {
 public:
  virtual ~Optimizer() = default;

  /// Adds parameters with settings of their own. All parameters must be on one device, and each in one group.
  void add_group(const NamedTensors& parameters, const GroupOptions& options = {});

  /// Takes over the groups of `other`, which keep its rule and their state. All then share one gradient norm, this
  /// optimiser's `clip_norm`, and `set_lr`, which keeps the ratio that the two learning rates have now.
  void merge(std::unique_ptr<Optimizer> other);

  double lr() const { return lr_; }
  void set_lr(double lr);

  /// Updates each parameter that has a gradient and is not frozen. Returns the norm of those gradients before
  /// clipping, with rank 0. If that is not finite, nothing is updated. If it throws `OutOfMemory`, nothing was updated
  /// either: a rule that runs out of memory after its first write gives an `Error` that says so.
  Tensor step(const Gradients& gradients, Location where = {});

  /// Makes any state that is missing, and lets masters follow what else has written to their parameters. `step` does
  /// this too; call it before capturing a step, so that the graph does not repeat it.
  void prepare();
  /// Replays a graph in which only this optimiser writes to the parameters, after `prepare`.
  void replay(const Graph& graph);

  /// The live tensors that, with the parameters, make a run resume exactly: see `load_state`.
  NamedTensors state();

 protected:
  /// The parameters of one group and dtype that a step updates. Each list has an item for each.
  struct Update {                              // NOLINT(bugprone-exception-escape): as Tensor's assignment
    std::vector<Tensor> weights;               ///< At least fp32: for a bf16 parameter, its master.
    std::vector<Tensor> gradients;             ///< Finite and clipped, in the dtype of the weights.
    std::vector<std::vector<Tensor>> moments;  ///< One list for each of the optimiser's `moment_names`.
    std::vector<Tensor> steps;                 ///< int64 of rank 0: the parameter's updates, this one included.
    Tensor lr, norm;                           ///< Of rank 0. The norm is that of all groups' gradients.
    double weight_decay = 0;
    DType dtype = DType::fp32;    ///< Of the parameters themselves.
    std::vector<Tensor> masters;  ///< Empty, except for `AdamW` and `Sgd`.
  };

  /// Each parameter gets a tensor of zeros for each of `moment_names`. A `clip_norm` of 0 is no limit.
  Optimizer(double lr, double weight_decay, std::vector<std::string> moment_names, double clip_norm = 0);
  /// The rule: writes the new weights and moments, as with `assign`. Outside a graph, `step` waits for the norm and
  /// does not call it for a skipped step. In a graph it runs, and those tensors are then put back.
  virtual void apply(const Update& update, Location where) = 0;
  /// Throws if the rule cannot update this parameter.
  virtual void require_supported(const std::string& /*name*/, const Tensor& /*parameter*/) const {}
  /// At least the bytes that `apply` allocates at any one time. `step` makes sure of them before any rule writes.
  virtual Index temporary_bytes(const Update& /*update*/) const { return 0; }

 private:
  friend class AdamW;
  friend class Sgd;

  struct Slot {
    std::string name;
    Tensor weight, master, steps;
    std::vector<Tensor> moments;
    std::uint32_t version = 0;  // of the weight, when it last agreed with the master

    bool has_state() const { return steps.defined(); }
  };
  struct Group {
    Optimizer* rule = nullptr;  // this one, or one that was merged
    GroupOptions options;
    Tensor lr;
    std::vector<Slot> slots;  // of one dtype
  };
  void require_new(const NamedTensors& parameters) const;
  void prepare(Slot& slot) const;
  using Updates = std::vector<std::pair<Optimizer*, Update>>;
  static void apply_all(const Updates& updates, Location where);
  void clip(Update& update) const;
  void apply_guarded(const Update& raw, Location where);

  double lr_ = 0, weight_decay_, clip_norm_;
  /// The rule's op does the work of `clip` and `apply_guarded` in its one pass over memory, with the raw `Update`.
  bool is_fused_ = false;
  std::vector<std::string> moment_names_;
  std::vector<Group> groups_;
  std::vector<std::unique_ptr<Optimizer>> merged_;
};

struct AdamWOptions {
  double lr = 1e-3;
  double beta1 = 0.9, beta2 = 0.999, eps = 1e-8;
  double weight_decay = 0.01;
  double clip_norm = 0;  ///< Gradients are scaled down to this global norm; 0 for no limit.
};

/// See `ops::AdamWStep` for the formula. Each parameter has its own step count.
class AdamW : public Optimizer {
 public:
  explicit AdamW(const NamedTensors& parameters, const AdamWOptions& options = {});

 private:
  void apply(const Update& update, Location where) final;
  AdamWOptions options_;
};

struct SgdOptions {
  double lr = 1e-2;
  double momentum = 0;
  double weight_decay = 0;
  double clip_norm = 0;  ///< Gradients are scaled down to this global norm; 0 for no limit.
};

/// See `ops::SgdStep` for the formula.
class Sgd : public Optimizer {
 public:
  explicit Sgd(const NamedTensors& parameters, const SgdOptions& options = {});

 private:
  void apply(const Update& update, Location where) final;
  SgdOptions options_;
};

}  // namespace pb
