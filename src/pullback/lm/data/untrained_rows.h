// Finding the tokens that a model's pretraining never met. Internal.
#pragma once

#include <pullback/lm/dataset.h>
#include <pullback/lm/hub/model_folder.h>

namespace pb::lm {

/// Those of `tokens` whose rows in `table`, a dense bf16 or fp32 matrix on the CPU, were never trained. Unused rows
/// of a head all get the same gradient, and so end up nearly equal. Those of an embedding decay to zero, and rows that
/// were added later are often the mean of the rest. The time is linear in the size of the table.
std::vector<Index> untrained_rows(const Tensor& table, const std::vector<Index>& tokens);

/// In order, the tokens of `data` whose rows in the model's embedding, or for those that are trained in its head, are
/// so.
std::vector<Index> untrained_tokens(const ModelFolder& model, const Dataset& data);

}  // namespace pb::lm
