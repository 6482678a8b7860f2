#pragma once

#include <pullback/lm/decoder.h>
#include <pullback/lm/tokenizer.h>

namespace pb::lm {

/// A decoder with the tokenizer that gives its tokens their meaning. Its vocabulary may be the larger of the two.
struct Model {
  Decoder decoder;
  std::shared_ptr<const Tokenizer> tokenizer;
};

}  // namespace pb::lm
