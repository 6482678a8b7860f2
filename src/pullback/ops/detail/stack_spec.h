// The words of a sample of an op that takes a stack of linear layers. Internal.
#pragma once

#include <pullback/core/samples.h>

namespace pb::detail {

struct StackSpec {
  std::string rows;
  Index k;
  std::vector<Index> outputs, ranks{};
  Index block_size = 0;  ///< 0 for dense weights.
  bool biased = false, gated = false;
  double dropout = 0;
  bool mlp = false;

  /// The same layers as an MLP.
  std::string mlp_words() const {
    StackSpec spec = *this;
    spec.mlp = true;
    return spec.words() + " mlp=true";
  }

  std::string words() const {
    return text("M=", rows, " X=", gated ? 2 * k : k, gated ? " gated=true" : "", layer_words());
  }

  /// Those of the layers alone, after a space.
  std::string layer_words() const {
    std::string all;
    const auto list = [&](const char* name, const auto& item) {
      for (std::size_t i = 0; i < outputs.size(); ++i) all += (i == 0 ? text(' ', name, '=') : ",") + text(item(i));
    };
    const auto inputs = [&](std::size_t i) {
      return mlp && i + 1 == outputs.size() ? outputs[0] / (i == 1 ? 2 : 1) : k;
    };
    list("out_features", [&](std::size_t i) { return outputs[i]; });
    if (biased) list("biases", [&](std::size_t i) { return outputs[i]; });
    if (block_size == 0) {
      list("weights", [&](std::size_t i) { return text(outputs[i], 'x', inputs(i)); });
    } else {
      list("packed", [&](std::size_t i) { return ceil_div(outputs[i] * inputs(i), 2); });
      list("absmax", [&](std::size_t i) { return ceil_div(outputs[i] * inputs(i), block_size); });
      all += text(" block_size=", block_size);
    }
    if (ranks.empty()) return all;
    list("lora_a", [&](std::size_t i) { return text(ranks[i], 'x', inputs(i)); });
    list("lora_b", [&](std::size_t i) { return text(outputs[i], 'x', ranks[i]); });
    if (dropout > 0) all += text(" lora_dropout=", dropout);
    for (std::size_t i = 0, keys = 0; dropout > 0 && i < ranks.size(); ++i) {
      if (ranks[i] > 0) all += keys++ == 0 ? " keys=2" : ",2";
    }
    return all + " lora_scale=0.3";
  }
};

}  // namespace pb::detail
