// The short way to describe a decoder, which the presets use: one set of sizes, and the name of each layer's mixer.
#pragma once

#include <pullback/lm/model/description.h>

namespace pb::lm {

struct DecoderConfig {
  Index vocabulary = 0;
  Index width = 0;
  Index ffn = 0;  ///< The inner width of each layer's MLP.
  Index heads = 0, kv_heads = 0, head_size = 0;
  std::vector<std::string> layers;  ///< Each layer's token mixer: see `mixer_names`.
  /// The length of the training rows, or 0. It is also the `window` of the `attention` and `mla` layers, so that longer
  /// texts meet only distances that the model knows.
  Index context = 0;
  bool tied = true;
  double norm_eps = 1e-6;
  double rope_theta = 10000;
  std::optional<RopeScaling> rope_scaling{};
  bool qkv_bias = false, output_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
  /// By default these follow from the sizes above. In `mla`, `nsa` and `ttt`, the members from `heads` on always do.
  std::optional<MlaConfig> mla{};
  std::optional<KdaConfig> kda{};
  std::optional<NsaConfig> nsa{};
  std::optional<TttConfig> ttt{};

  /// For reading only: it is the description that is checked and stored.
  void settings(const auto& f) {
    f("vocabulary", vocabulary), f("width", width), f("ffn", ffn), f("layers", layers), f("context", context);
    f("heads", heads), f("kv_heads", kv_heads), f("head_size", head_size), f("tied", tied), f("norm_eps", norm_eps);
    f("rope_theta", rope_theta), f("rope_scaling", rope_scaling), f("qk_norm", qk_norm);
    f("qkv_bias", qkv_bias), f("output_bias", output_bias), f("mlp_bias", mlp_bias);
    f("mla", mla), f("kda", kda), f("nsa", nsa), f("ttt", ttt);
  }
};

/// An unknown mixer is an `InputError` that lists the known ones. The result has not been checked.
Description describe(const DecoderConfig& config);

std::vector<std::string> mixer_names();
/// The names in a list such as "mla,attention".
std::vector<std::string> parse_layers(std::string_view list);

}  // namespace pb::lm
