// The rotary positions of a config.json, as transformers reads them.
#include <pullback/lm/families/family.h>

#include <algorithm>
#include <cmath>

namespace pb::lm {
namespace {

constexpr const char *partial_key = "partial_rotary_factor", *original_key = "original_max_position_embeddings";

Index read_original_context(const JsonFields& config, const JsonFields& rope) {
  if (config.has(original_key)) return size_in(config, original_key);
  return rope.has(original_key) ? size_in(rope, original_key) : size_in(config, "max_position_embeddings");
}

RopeScaling read_llama3(const JsonFields& rope, Index original_context) {
  const RopeScaling scaling{positive_in(rope, "factor"), positive_in(rope, "low_freq_factor"),
                            positive_in(rope, "high_freq_factor"), original_context};
  rope.expect(scaling.high_turns > scaling.low_turns, "high_freq_factor", "it must be above low_freq_factor");
  return scaling;
}

Yarn read_yarn(const JsonFields& rope, Index original_context) {
  Yarn yarn{.factor = rope.number("factor"),
            .original_context = original_context,
            .beta_fast = positive_in(rope, "beta_fast", 32),
            .beta_slow = positive_in(rope, "beta_slow", 1),
            .mscale = rope.number("mscale", 0),
            .mscale_all_dim = rope.number("mscale_all_dim", 0),
            .truncate = with_defaults(rope, {{"truncate", true}}).flag("truncate")};
  if (rope.has("attention_factor")) yarn.gain = positive_in(rope, "attention_factor");
  return yarn;
}

LongRope read_long_rope(const JsonFields& config, const JsonFields& rope, Index pairs) {
  const auto factors = [&](const char* key) {
    std::vector<double> all = rope.numbers(key);
    rope.expect(std::ssize(all) == pairs && std::ranges::min(all) > 0, key,
                text("it must list ", pairs, " positive numbers"));
    return all;
  };
  for (const char* key : {"short_mscale", "long_mscale"}) rope.expect(!rope.has(key), key, "it is not supported");
  const Index original = read_original_context(config, rope);
  const auto length = static_cast<double>(original);
  const double stretch =
      rope.has("factor") ? positive_in(rope, "factor") : positive_in(config, "max_position_embeddings") / length;
  const double gain = stretch > 1 ? std::sqrt(1 + std::log(stretch) / std::log(length)) : 1;
  return {factors("short_factor"), factors("long_factor"), original, positive_in(rope, "attention_factor", gain)};
}

Rope read_rope_object(const JsonFields& config, const JsonFields& rope, Index head_size, double theta,
                      bool may_be_partial) {
  config.expect(!config.flag("rope_interleaved"), "rope_interleaved", "these models pair channel i with i + d/2");
  const std::string key = rope.has("type") && !rope.has("rope_type") ? "type" : "rope_type";
  const std::string type = rope.string(key, "default");
  Rope read{.theta = positive_in(rope, "rope_theta", theta)};

  const JsonFields& place = rope.has(partial_key) ? rope : config;
  const double share = place.number(partial_key, 1);
  place.expect(share >= 0 && share <= 1, partial_key, "it must be from 0 to 1");
  const auto channels = static_cast<Index>(share * static_cast<double>(head_size));
  if (type == "proportional") {
    read.turning_pairs = channels / 2;
  } else if (share != 1) {
    place.expect(may_be_partial, partial_key, "this family rotates whole heads");
    place.expect(channels > 0 && channels % 2 == 0, partial_key,
                 text("it must give an even number of channels, not ", channels));
    read.channels = channels;
  }

  if (type == "linear") {
    read.linear_factor = positive_in(rope, "factor");
  } else if (type == "proportional") {
    read.linear_factor = positive_in(rope, "factor", 1);
  } else if (type == "llama3") {
    read.scaling = read_llama3(rope, read_original_context(config, rope));
  } else if (type == "yarn") {
    read.yarn = read_yarn(rope, read_original_context(config, rope));
  } else if (type == "longrope") {
    read.long_rope = read_long_rope(config, rope, channels / 2);
  } else {
    rope.expect(type == "default" && (rope.has(key) || !rope.has("factor")), key,
                "the supported types are default, linear, llama3, longrope, proportional and yarn");
  }
  return read;
}

}  // namespace

Rope read_rope(const JsonFields& config, Index head_size, bool may_be_partial) {
  // As in transformers, rope_scaling takes the place of all of rope_parameters.
  const JsonFields parameters = config.object("rope_parameters");
  const JsonFields rope = config.is_set("rope_scaling") ? config.object("rope_scaling") : parameters;
  for (const char* type : {"full_attention", "sliding_attention"}) {
    rope.expect(!rope.has(type), type, "this family has no settings for each type of layer");
  }
  Rope read =
      read_rope_object(config, rope, head_size, positive_in(config, "rope_theta", Rope().theta), may_be_partial);
  parameters.expect(parameters.number("rope_theta", read.theta) == read.theta, "rope_theta",
                    text("rope_scaling replaces it with ", read.theta, "; keep only one of the two objects"));
  return read;
}

Rope read_layer_rope(const JsonFields& config, const JsonFields& rope, Index head_size, double theta) {
  JsonFields shared = config;
  shared.erase(original_key);  // which transformers heeds only where all layers have one RoPE
  return read_rope_object(shared, rope, head_size, theta, false);
}

}  // namespace pb::lm
