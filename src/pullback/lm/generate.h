// Sampling text from a model.
#pragma once

#include <pullback/lm/model.h>

namespace pb::lm {

struct SamplingOptions {
  Index max_tokens = 256;
  double temperature = 0.8;  ///< Logits are divided by it; 0 takes the likeliest token.
  double top_p = 0.95;       ///< Draw among the fewest likeliest tokens that reach this probability.
  std::uint64_t seed = 0;
};

/// Options that are out of range are an `InputError`.
void check(const SamplingOptions& options);

/// The token that `uniform`, in [0, 1), picks. Of equal logits, the lower token counts as the likelier.
Token sample(std::span<const double> logits, const SamplingOptions& options, double uniform);

/// Continues `prompt`, or starts a document if it is empty, until an end-of-text token or one of the model's
/// `stop_tokens`, which is left out. `on_token` sees each token as it is drawn.
std::vector<Token> generate(const Model& model, std::span<const Token> prompt, const SamplingOptions& options = {},
                            const std::function<void(Token)>& on_token = {});

}  // namespace pb::lm
