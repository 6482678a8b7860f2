// How much of the held-out data is also trained on. Internal.
#pragma once

#include <pullback/lm/dataset.h>

namespace pb::lm::detail {

/// The share of the examples of `part` that `all` has too.
double shared_examples(const Dataset& part, const Dataset& all);

/// The same for two `TextDataset`s, wherever their rows are cut: the share of passages from all over `part` that occur
/// anywhere in `all`.
double shared_text(const Dataset& part, const Dataset& all);

}  // namespace pb::lm::detail
