// A tokenizer for a model that lacks some of its tokens. Internal.
#pragma once

#include <pullback/lm/tokenizer.h>

namespace pb::lm {

/// Gemma 3's text-only models have the tokenizer of the multimodal ones, and no row for its <image_soft_token>. So
/// markers other than EOS may lie past `vocabulary`, and only a text that holds one is refused. Any other token there
/// is an `InputError`.
std::shared_ptr<const Tokenizer> fit_tokenizer(std::shared_ptr<const Tokenizer> tokenizer, Index vocabulary);

}  // namespace pb::lm
