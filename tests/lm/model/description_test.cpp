#include <pullback/lm/model/description_json.h>

#include "lm/model/mixer_checks.h"
#include "lm/tiny_qwen2.h"

namespace pb::lm {
namespace {

using namespace testing;
using nlohmann::json;

/// Its three layers have no size in common.
Description uneven() {
  const Rope stretched{.theta = 50, .scaling = RopeScaling{4, 1, 3, 16}};
  return {.vocabulary = 11,
          .width = 8,
          .layers = {{AttentionConfig{4, 2, 4, 3, stretched, true}, MlpConfig{12, true}, {1e-2}},
                     {AttentionConfig{.heads = 3, .kv_heads = 1, .head_size = 6, .qk_norm = true}, MlpConfig{5}},
                     {KdaConfig{1, 2, 5, 3, -5}, MlpConfig{7}, {1e-3}}},
          .last_norm = {0.5},
          .tied = false,
          .context = 64};
}

DEVICE_TEST_CASE("layers that differ take a KV cache, a packing and recomputation") {
  const Decoder model = lively_decoder(uneven(), {DType::fp32, device});
  CHECK(model.parameters().at("model.layers.1.self_attn.k_proj.weight").shape() == Shape{6, 8});
  CHECK(model.parameters().at("model.layers.2.mlp.up_proj.weight").shape() == Shape{7, 8});
  check_decoder_cache(model, some_ids(9, device), {2, 1, 5, 1}, 1e-5);
  check_packing(model, some_ids(9, device), {0, 2, 8}, 1e-5);
  check_recomputation(model, some_ids(9, device));
}

TEST_CASE("a layer's window limits what it sees, and the training length does not") {
  const auto sees_first_token = [](Index window, Index context) {
    Description description = uneven();
    description.layers.resize(1);
    description.layers[0].attention().window = window;
    description.context = context;
    const Decoder model = lively_decoder(description, {});
    const auto last = [&](int first) { return model(tensor(std::vector{first, 2, 3, 4}, {1, 4})).narrowed(1, 3, 1); };
    return !identical(last(0), last(1));
  };
  CHECK(sees_first_token(0, 2));
  CHECK(sees_first_token(4, 2));
  CHECK_FALSE(sees_first_token(3, 64));
}

TEST_CASE("a description comes back from its JSON, and what is unknown or out of range there is refused") {
  const std::string written = to_json(uneven()).dump();
  const Description read = description_from({written, "file"});
  CHECK(to_json(read).dump() == written);
  CHECK(read.context == 64);
  CHECK(identical(lively_decoder(read, {})(some_ids(9)), lively_decoder(uneven(), {})(some_ids(9))));

  for (const auto& [path, value, words] : std::vector<std::tuple<const char*, json, const char*>>{
           {"/layers/1/mixer/sinks", true, "layers.1.mixer.sinks is true, but this version of pullback does not know"},
           {"/layers/1/feed_forward/kind", "experts", "layers.1.feed_forward.kind is \"experts\""},
           {"/layers/0/mixer/heads", "4", "it must be a whole number"},
           {"/layers/0/mixer/rope/theta", 0, "layers.0.attention.rope.theta must be above 0, got 0"},
           {"/layers/2/mixer/key_size", 257, "layers.2.kda.key_size must be at most 256, got 257"},
           {"/layers/2", 7, "a list of objects"},
           {"/layers", json::array(), "the number of layers must be at least 1"}}) {
    json changed = json::parse(written);
    changed[json::json_pointer(path)] = value;
    CHECK_ERROR(description_from({changed.dump(), "file"}), words);
  }
}

}  // namespace
}  // namespace pb::lm
