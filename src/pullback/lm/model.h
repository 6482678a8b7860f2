// A language model, and loading one.
#pragma once

#include <pullback/lm/decoder.h>
#include <pullback/lm/tokenizer.h>

namespace pb::lm {

/// How the weights of a decoder's projections are held.
enum class Quant : std::uint8_t { none, nf4 };
constexpr auto names_of(Quant /*tag*/) { return std::array{"none", "nf4"}; }

/// A decoder with the tokenizer that gives its tokens their meaning. Its vocabulary may be the larger of the two.
struct Model {
  Decoder decoder;
  std::shared_ptr<const Tokenizer> tokenizer;
  std::vector<Token> stop_tokens{};  ///< They end generation, as the tokenizer's end-of-text token does.
};

/// Where a model comes from.
struct ModelSource {
  /// A folder of transformers, a hub name that is in the Hugging Face cache, or a folder that `train` wrote.
  std::filesystem::path model;
  std::optional<std::filesystem::path> adapter{};  ///< A folder of PEFT's.
  /// By default what the adapter tells of its base, and else none. A folder that is quantised already is used as it is.
  std::optional<Quant> quant{};
};

/// Checks the names and shapes of all the tensors, then uploads and quantises them one at a time. With an adapter,
/// only its own tensors want gradients; its dropout is off until `set_training`. What cannot be run exactly is an
/// `InputError` that names the file and the cause.
Model load_model(const ModelSource& source, TensorOptions options);

}  // namespace pb::lm
