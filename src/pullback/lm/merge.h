// Folding an adapter into its base.
#pragma once

#include <pullback/lm/model.h>

namespace pb::lm {

struct MergeResult {
  Quant base = Quant::none;           ///< The weights that the adapter was added to,
  std::optional<Quant> trained_on{};  ///< and those that it was trained on, if it tells.
};

/// Writes the model as a folder of the base's kind, with each adapted weight W replaced by W + scale B A, summed in
/// fp32. W is the original weight, whatever the adapter was trained on, unless the source asks for NF4 or the folder
/// has nothing else: then it is the decoded NF4, and the sum is not quantised again. `dtype` is by default bf16 if the
/// base is, and else fp32. `out` must be new or empty, and is left so on failure. One tensor at a time is in memory, on
/// the CPU. `stop` is asked before each, and true makes it fail.
MergeResult merge(const ModelSource& source, const std::filesystem::path& out, std::optional<DType> dtype = {},
                  const std::function<bool()>& stop = {});

class ModelFolder;

/// Writes a dense decoder that was loaded from `base` as a folder of the same kind, over any that is there. The
/// weights are bf16 if the decoder's are, and else fp32. A `chat_template` takes the place of the base's.
void save_model(const std::filesystem::path& out, const Decoder& decoder, const ModelFolder& base,
                const std::optional<std::string>& chat_template = {});

namespace detail {
/// The same from tensors that are named as the decoder's parameters, with no other file.
void save_weights(const std::filesystem::path& out, const NamedTensors& weights, const ModelFolder& base, DType dtype);
}  // namespace detail

}  // namespace pb::lm
