// A picture of a run.
#pragma once

#include <pullback/lm/trainer.h>

namespace pb::lm {

/// The score on the held-out data, once `step` updates were made.
struct Validation {
  Index step = 0;
  double loss = 0;
  Index tokens = 0;
};

/// An SVG plot of the loss against the step, with a mark for each validation. `title` may be any bytes.
std::string loss_curve(std::string_view title, std::span<const StepRecord> log, std::vector<Validation> marks = {});

}  // namespace pb::lm
