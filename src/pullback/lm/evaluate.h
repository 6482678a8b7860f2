// Scoring a model on a data set.
#pragma once

#include <pullback/lm/dataset.h>
#include <pullback/lm/decoder.h>

namespace pb::lm {

struct Evaluation {
  double loss = 0;  ///< The mean over the trained tokens, in nats; 0 if there are none.
  Index tokens = 0;
};

/// Gets one loss for each trained token of an example.
using ExampleCallback = std::function<void(const Example& example, const std::vector<double>& token_losses)>;

/// Scores up to `batch` examples of about the same length at a time. `on_example` gets them in their own order.
Evaluation evaluate(const Decoder& model, const Dataset& data, Index batch, const ExampleCallback& on_example = {});

}  // namespace pb::lm
