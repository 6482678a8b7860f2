#include <pullback/lm/model/description_json.h>
#include <pullback/ops/cross_entropy.h>
#include <pullback/ops/random.h>

#include "lm/model/mixer_checks.h"
#include "lm/tiny_qwen2.h"

namespace pb::lm {
namespace {

using namespace testing;
using nlohmann::json;

Gradients gradients_from(const std::function<Tensor()>& loss) {
  Tape tape;
  return tape.backward(loss());
}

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

/// Between them its layers have each setting that Phi, Gemma and Qwen3.5 add to Llama.
Description ornate() {
  const NormConfig centered{.eps = 1e-2, .zero_centered = true};
  const AttentionConfig giver{.heads = 2,
                              .kv_heads = 1,
                              .head_size = 4,
                              .window = 3,
                              .rope = Rope{.linear_factor = 2, .turning_pairs = 1},
                              .qk_norm = true,
                              .scale = 0.7,
                              .value_norm = true,
                              .keys_as_values = true};
  const AttentionConfig taker{.heads = 3,
                              .kv_heads = 1,
                              .head_size = 4,
                              .rope = Rope{.channels = 2},
                              .qk_norm = true,
                              .output_gate = true,
                              .kv_source = 0};
  const AttentionConfig fused{.heads = 2,
                              .kv_heads = 2,
                              .head_size = 2,
                              .rope = Rope{.long_rope = LongRope{{2}, {5}, 64, 1.2}},
                              .fused_qkv = true};
  return {.vocabulary = 11,
          .width = 4,
          .layers = {{giver, MlpConfig{.inner_width = 3, .activation = GluActivation::gelu_tanh}, centered, true, true},
                     {GdnConfig{1, 2, 3, 2, 3}, MlpConfig{.inner_width = 3, .fused_gate_up = true}, centered},
                     {taker, MlpConfig{2}, {1e-2}},
                     {fused, MlpConfig{2}, {1e-2}}},
          .last_norm = centered,
          .embedding_scale = 1.5,
          .logit_cap = 2,
          .per_layer_embedding = PerLayerEmbeddingConfig{11, 2}};
}

DEVICE_TEST_CASE("shared keys, gates and per-layer embeddings take a KV cache, a packing and recomputation") {
  const Decoder model = lively_decoder(ornate(), {DType::fp32, device});
  const Tensor ids = some_ids(9, device);
  check_decoder_cache(model, ids, {2, 1, 5, 1}, 1e-4);
  check_packing(model, ids, {0, 2, 8}, 1e-4);
  const Gradients kept = gradients_from([&] { return model.loss(ids, ids); });
  const Gradients again = gradients_from([&] { return model.loss(ids, ids, {.recompute = true}); });
  for (const auto& [name, weight] : model.parameters()) {
    CHECK_MESSAGE(relative_error(again[weight], kept[weight]) < 1e-4, name);
  }
}

TEST_CASE("a decoder with shared keys, gates and per-layer embeddings passes gradcheck, and comes back from its JSON") {
  const Decoder model = lively_decoder(ornate(), {DType::fp64});
  const Tensor ids = some_ids(5);
  check_passed(gradcheck([&] { return model.loss(ids, ids); }, model.parameters()), std::ssize(model.parameters()));
  const Description read = description_from({to_json(ornate()).dump(), "file"});
  CHECK(identical(lively_decoder(read, {DType::fp64}).loss(ids, ids), model.loss(ids, ids)));

  Description wrong = ornate();
  wrong.layers[2].attention().kv_source = 1;
  CHECK_ERROR(check(wrong), "layers.2.attention.kv_source must be an earlier attention layer");
  wrong = ornate();
  wrong.layers[3].attention().head_size = 4;
  CHECK_ERROR(check(wrong), "needs 2 factors in each list");
}

DEVICE_TEST_CASE("LongRoPE follows the longest sequence, in a packed row and as a KV cache grows") {
  Description description = ornate();
  description.layers[3].attention().rope = Rope{.long_rope = LongRope{{1}, {9}, 4}};
  const Decoder model = lively_decoder(description, {DType::fp32, device});
  const Tensor ids = some_ids(9, device);
  const auto first = [&](Index count) { return model(ids.narrowed(1, 0, count)); };
  CHECK(relative_error(first(5).narrowed(1, 0, 4), first(4)) > 1e-3);
  check_packing(model, ids, {0, 4, 8}, 1e-4);
  const Tensor packed = model(ids, {.packing = packing_of({0, 5, 9}, 9, device)});
  CHECK(relative_error(packed.narrowed(1, 0, 5), first(5)) < 1e-4);

  Cache cache;
  for (const Index count : {3, 1, 2, 1}) {
    const Index start = cache.length;
    const Tensor part = model(ids.narrowed(1, start, count), {.cache = &cache});
    CHECK(relative_error(part, first(start + count).narrowed(1, start, count)) < 1e-4);
  }
}

DEVICE_TEST_CASE("the fused loss is that of the capped logits, also with trained rows, and 0 with no targets") {
  const Decoder model = lively_decoder(ornate(), {DType::fp32, device});
  const Tensor hidden = normal({1, 5, 4}, model.options(), 0, 3).set_wants_grad();
  const Tensor weight = normal({11, 4}, model.options());
  const Tensor targets = tensor(std::vector{3, no_target, 0, 10, 3}, {1, 5}, device);
  for (const bool trains_rows : {false, true}) {
    TokenTable head(weight.copy());
    if (trains_rows) head.train_rows({3, 7});
    const auto plain = [&] { return cross_entropy(head.logits(hidden, 2), targets); };
    const auto fused = [&] { return head.loss(hidden, targets, no_target, 2); };
    CHECK(relative_error(fused(), plain()) < 1e-5);
    const Gradients expected = gradients_from(plain), got = gradients_from(fused);
    for (const Tensor& x : {hidden, trains_rows ? head.rows() : head.parameters().at("weight")})
      CHECK(relative_error(got[x], expected[x]) < 1e-5);
  }
  CHECK(model.loss(some_ids(2, device), tensor(std::vector{no_target, no_target}, {1, 2}, device)).item() == 0);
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
