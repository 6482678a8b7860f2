// Judging a run against its own history. Internal.
#pragma once

#include <pullback/lm/trainer.h>

namespace pb::lm::detail {

/// Tells weights that have diverged from those that a run had before. It scores the same few training examples each
/// time, so neither a hard batch nor overfitting looks like divergence.
class DivergenceCheck {
 public:
  /// The examples are few enough to cost little beside those that the whole run trains on.
  DivergenceCheck(const Dataset& data, Index examples_in_run);

  /// The loss on each of the examples, without dropout.
  std::vector<double> score(Decoder& decoder) const;
  /// Why the weights with these losses, after the steps of `log`, are clearly worse than earlier ones. It is empty if
  /// they are not. Later calls compare with the best losses so far.
  std::optional<std::string> judge(std::vector<double> losses, std::span<const StepRecord> log);
  /// Whether the losses last judged were about as low as any that were scored, so that only the log could object.
  bool is_near_best() const { return is_near_best_; }

 private:
  std::vector<Example> sample_;
  double unsampled_;  ///< The share of the data that is not in the sample.
  std::vector<double> best_;
  Index best_step_ = 0;
  bool is_near_best_ = false;
};

}  // namespace pb::lm::detail
