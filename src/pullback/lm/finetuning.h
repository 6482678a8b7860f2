// Fine-tuning: a model and records in, an adapter or a whole model out.
#pragma once

#include <pullback/lm/run.h>
#include <pullback/lm/run/finetuning_inputs.h>

namespace pb::lm {

/// Each checkpoint also leaves the folder a PEFT adapter or, if all the weights train, a model of the base's kind.
class FinetuningRun : public Run {
 public:
  /// Locks the folder, reads the data and loads the model, or takes up the saved run. It also sets deterministic mode.
  FinetuningRun(RunSettings settings, const RunOptions& options);

  const FinetuningInputs& inputs() const { return inputs_; }

 private:
  FinetuningInputs read_inputs(bool resume);
  Model load() const;
  bool result_needs_masters() const final;
  void write_result(const NamedTensors& checkpoint) const final;

  FinetuningInputs inputs_;
};

}  // namespace pb::lm
