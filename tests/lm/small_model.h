#pragma once

#include <pullback/core/generator.h>
#include <pullback/lm/model.h>

namespace pb::testing {

/// Small enough for finite differences, and with grouped heads.
inline const lm::DecoderConfig small_config{.vocabulary = 11,
                                            .width = 8,
                                            .ffn = 12,
                                            .heads = 4,
                                            .kv_heads = 2,
                                            .head_size = 4,
                                            .layers = {"attention", "attention"}};

/// Its weights are far larger than a new model's, so that every part shows in the results.
template <class Config>
lm::Decoder lively_decoder(const Config& config, TensorOptions options) {
  seed(1);
  lm::Decoder decoder(config, options);
  for (const auto& [name, parameter] : decoder.parameters()) {
    if (name.ends_with("dt_bias") || name.ends_with("conv1d.weight") || parameter.rank() == 3)
      continue;  // they start large
    std::vector<double> values = parameter.to_vector();
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = parameter.rank() == 2 ? 16 * values[i] : 1 + 0.125 * static_cast<double>(i % 5);
    }
    assign(parameter, tensor(values, parameter.shape()));
  }
  return decoder;
}

inline lm::Model small_byte_model(TensorOptions options) {
  lm::DecoderConfig config = small_config;
  config.vocabulary = 300;
  return {lively_decoder(config, options), std::make_shared<lm::ByteTokenizer>()};
}

}  // namespace pb::testing
