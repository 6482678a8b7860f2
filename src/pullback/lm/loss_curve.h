// A picture of a run.
#pragma once

#include <pullback/lm/trainer.h>

namespace pb::lm {

/// An SVG plot of the loss against the step, with the validation loss marked at the last step. `title` may be any
/// bytes.
std::string loss_curve(std::string_view title, std::span<const StepRecord> log, std::optional<double> val_loss = {});

}  // namespace pb::lm
