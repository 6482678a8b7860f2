// Folding an adapter into its base.
#pragma once

#include <pullback/lm/model.h>

namespace pb::lm {

/// Writes the model as a folder of the base's kind, with each adapted weight W replaced by W + scale B A, summed in
/// fp32. Where the base is quantised, W is the decoded NF4, and the sum is not quantised again. `out` must be new or
/// empty, and is left so on failure. One tensor at a time is in memory, on the CPU. `stop` is asked before each,
/// and true makes it fail.
void merge(const ModelSource& source, const std::filesystem::path& out, DType dtype = DType::bf16,
           const std::function<bool()>& stop = {});

class ModelFolder;

/// Writes a dense decoder that was loaded from `base` as a folder of the same kind, over any that is there. The
/// weights are bf16 if the decoder's are, and else fp32. A `chat_template` takes the place of the base's.
void save_model(const std::filesystem::path& out, const Decoder& decoder, const ModelFolder& base,
                const std::optional<std::string>& chat_template = {});

namespace detail {
/// Throws what `save_model` would of the base's files beside the weights, so that a run can fail before it trains.
void check_small_files(const ModelFolder& base, const std::optional<std::string>& chat_template);
}  // namespace detail

}  // namespace pb::lm
