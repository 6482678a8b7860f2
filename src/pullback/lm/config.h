// The sizes of a decoder.
#pragma once

#include <pullback/core/dtype.h>

#include <vector>

namespace pb::lm {

struct DecoderConfig {
  Index vocabulary = 0;
  Index width = 0;
  Index ffn = 0;  ///< The inner width of each layer's MLP.
  Index heads = 0, kv_heads = 0, head_size = 0;
  std::vector<std::string> layers;  ///< Each layer's token mixer: see `mixer_names`.
  /// The length of the training rows. Attention looks back no further, so longer texts meet only distances that the
  /// model knows. 0 for no limit.
  Index context = 0;
  bool tied = true;  ///< The output head is the embedding.
  double norm_eps = 1e-6;
  double rope_theta = 10000;
};

}  // namespace pb::lm
