// The batches of each training step. Internal.
#pragma once

#include <pullback/lm/dataset.h>

#include <optional>

namespace pb::lm::detail {

class Loader {
 public:
  struct Options {
    Index batch = 1, accumulate = 1;  ///< Examples in a micro-batch, and micro-batches in a step.
    std::uint64_t seed = 0;
    bool pack = false;
    /// Rounds lengths up to one of eight sizes in each doubling, at least 64 tokens apart, but never past the longest
    /// that the data can give. Packed batches all get `batch` sequences.
    bool pad = false;
    /// A step has `accumulate` micro-batches for each rank, dealt in turn. In a short step, a rank may get none.
    int rank = 0, ranks = 1;
  };

  Loader(std::shared_ptr<const Dataset> data, const Options& options);

  /// This rank's micro-batches of a step, counted from 0, on the CPU.
  std::vector<Batch> at(Index step);
  /// The tokens that all ranks read in a step, without padding.
  Index tokens_at(Index step);
  /// The micro-batch with the most tokens in the steps from `first` to `end` - 1, unless step `first` starts with one
  /// as large. If those steps take over a million examples, it is the largest that the data could give.
  std::optional<Batch> largest_after(Index first, Index end);

 private:
  using Indices = std::span<const Index>;

  std::vector<Indices> parts(Index step);
  bool packs(Indices part) const { return options_.pack && part.size() > 1; }
  Index padded_length(Indices part) const;
  Index tokens(Indices part) const { return padded_length(part) * (packs(part) ? 1 : std::ssize(part)); }
  Batch make(Indices part) const;

  std::shared_ptr<const Dataset> data_;
  Options options_;
  Shuffler shuffler_;
  std::vector<Index> longest_;  ///< The examples of the largest possible micro-batch, longest first.
};

}  // namespace pb::lm::detail
