// One gradient from several micro-batches, and from several processes.
#pragma once

#include <pullback/autograd/tape.h>
#include <pullback/nn/communicator.h>

#include <optional>

namespace pb {

class Graph;

/// Builds the loss and the gradient of a mean over items, such as tokens, from the means of its parts. Each part is
/// weighted by its share of all ranks' items, so any split gives the result of the one large batch.
///
/// The sums lie in one buffer, cut into buckets. During the backward of a rank's last part, each bucket is sent as soon
/// as it is complete.
class Accumulator : Pinned {
 public:
  /// It sums the gradients of those `parameters` that want one as a step begins: the same on every rank, and all on one
  /// device.
  explicit Accumulator(const NamedTensors& parameters, Communicator world = {}, Index bucket_bytes = 25 << 20);

  /// Starts a step in which this rank has `count` items, which may be 0. Unless their `total` over all ranks is given,
  /// it is an exchange.
  void begin(Index count, std::optional<Index> total = {});
  /// Runs `tape` backward from `mean_loss`, a mean over `count` of the items. In a `Graph` it sends nothing, and the
  /// count is left to `replay`.
  void add(Tape& tape, const Tensor& mean_loss, Index count);
  /// Replays a graph that holds one `add`.
  void replay(const Graph& graph, Index count);
  /// Sends what is left, and waits. The gradients, of all parameters that any rank reached, last until `begin`.
  const Gradients& finish();
  /// After `finish`, with rank 0.
  const Tensor& loss() const { return loss_; }

 private:
  struct Entry {
    Tensor parameter, sum;
    std::size_t bucket = 0;
    bool is_in_graph = false;
  };
  struct Bucket {
    Tensor sums;
    Index entries = 0, missing = 0;
  };
  struct Collector;

  void lay_out();
  void weigh(Index count);
  void collect(const Tensor& leaf, const Tensor& gradient, bool is_last);
  void agree_on_order();

  Communicator world_;
  std::vector<std::pair<std::string, Tensor>> parameters_;
  Index bucket_bytes_;
  Tensor sums_, loss_, share_;
  Tensor reached_;  ///< int64 on the CPU, for each entry.
  std::vector<Entry> entries_;
  std::unordered_map<const void*, std::size_t> entry_of_;
  std::vector<Bucket> buckets_;
  std::vector<Index> order_, completed_;  ///< Buckets as every rank sends them, and as this one completed them.
  std::size_t sent_ = 0;
  bool in_step_ = false, has_agreed_ = false;
  Index left_ = 0, total_ = 0;
  Gradients gradients_;
};

}  // namespace pb
