#include <pullback/autograd/tape.h>
#include <pullback/check/gradcheck.h>
#include <pullback/lm/generate.h>
#include <pullback/lm/model/presets.h>
#include <pullback/nn/accumulator.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/concat.h>
#include <pullback/ops/cross_entropy.h>
#include <pullback/ops/gather.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/random.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/softmax.h>
#include <pullback/ops/unary.h>
#include <pullback/ops/view.h>

#include <cmath>

#include "lm/small_model.h"
#include "testing.h"

using namespace pb;
using namespace pb::lm;
using testing::lively_decoder;
using testing::relative_error;
using testing::small_config;

namespace {

Tensor some_ids(Device device) { return tensor(std::vector{1, 4, 4, 9, 0, 3, 10, 1, 1, 7}, {2, 5}, device); }
Tensor some_targets(Device device) {
  return tensor(std::vector{4, 4, 9, 0, 2, no_target, no_target, 1, no_target, 5}, {2, 5}, device);
}

Gradients gradients_of(const std::function<Tensor()>& loss) {
  Tape tape;
  return tape.backward(loss());
}

/// The same model from unfused ops, with the weights found by name.
Tensor plain_logits(const DecoderConfig& c, const NamedTensors& weights, const Tensor& ids) {
  const TensorOptions options = weights.begin()->second.options();
  const Index b = ids.size(0), t = ids.size(1), half = c.head_size / 2;
  std::vector<double> angles, mask;
  for (Index i = 0; i < t * half; ++i) {
    const Index position = i / half, pair = i % half;
    angles.push_back(static_cast<double>(position) *
                     std::pow(c.rope_theta, -static_cast<double>(pair) / static_cast<double>(half)));
  }
  for (Index i = 0; i < t * t; ++i) mask.push_back(i % t > i / t ? -1e30 : 0);
  const Tensor angle = tensor(angles, {t, half}).copy(options), future = tensor(mask, {t, t}).copy(options);

  const auto weight = [&](const std::string& name) { return weights.at(name + ".weight"); };
  const auto norm = [&](const Tensor& x, const std::string& name) {
    return x * rsqrt(mean(x * x, -1, true) + c.norm_eps) * weight(name);
  };
  const auto project = [&](const Tensor& x, const std::string& name) { return matmul(x, transpose(weight(name))); };
  const auto heads = [&](const Tensor& x) {  // [B, kv_heads, group or 1, T, head_size]
    return permute(reshape(x, {b, t, c.kv_heads, -1, c.head_size}), {0, 2, 3, 1, 4});
  };
  const auto turn = [&](const Tensor& x) {
    const Tensor low = slice(x, -1, 0, half), high = slice(x, -1, half, 2 * half);
    return concat({low * cos(angle) - high * sin(angle), high * cos(angle) + low * sin(angle)}, -1);
  };

  Tensor h = embedding(weight("model.embed_tokens"), ids);
  for (std::size_t i = 0; i < c.layers.size(); ++i) {
    const std::string at = text("model.layers.", i, '.');
    Tensor n = norm(h, at + "input_layernorm");
    const Tensor q = turn(heads(project(n, at + "self_attn.q_proj")));
    const Tensor k = turn(heads(project(n, at + "self_attn.k_proj"))), v = heads(project(n, at + "self_attn.v_proj"));
    const Tensor mixed = matmul(softmax(matmul(q, transpose(k)) / std::sqrt(c.head_size) + future), v);
    h = h + project(reshape(permute(mixed, {0, 3, 1, 2, 4}), {b, t, -1}), at + "self_attn.o_proj");
    n = norm(h, at + "post_attention_layernorm");
    h = h + project(silu(project(n, at + "mlp.gate_proj")) * project(n, at + "mlp.up_proj"), at + "mlp.down_proj");
  }
  return project(norm(h, "model.norm"), c.tied ? "model.embed_tokens" : "lm_head");
}

}  // namespace

TEST_CASE("the whole decoder passes gradcheck, with each mixer") {
  for (const std::string& mixer : mixer_names()) {
    DecoderConfig config = small_config;
    config.layers = {mixer, mixer};
    const Decoder model = lively_decoder(config, {DType::fp64});
    const Tensor ids = some_ids(Device::cpu), targets = some_targets(Device::cpu);
    for (const bool again : {false, true}) {
      const Report report =
          gradcheck([&] { return model.loss(ids, targets, {.recompute = again}); }, model.parameters());
      CHECK_MESSAGE(report.passed(), report.failures());
      CHECK(report.count(Status::pass) >= std::ssize(model.parameters()));
    }
  }
}

DEVICE_TEST_CASE("the decoder's fused ops give every parameter the gradient of the plain ones") {
  for (const bool tied : {true, false}) {
    DecoderConfig config = small_config;
    config.tied = tied;
    const Decoder model = lively_decoder(config, {DType::fp32, device});
    NamedTensors plain = model.parameters();
    for (auto& [name, weight] : plain) weight = weight.copy({DType::fp64}).set_wants_grad();
    const Tensor ids = some_ids(device), cpu_ids = some_ids(Device::cpu);
    CHECK(relative_error(model.logits(model(ids)), plain_logits(config, plain, cpu_ids)) < 1e-4);

    const Gradients got = gradients_of([&] { return model.loss(ids, some_targets(device)); });
    const Gradients expected =
        gradients_of([&] { return cross_entropy(plain_logits(config, plain, cpu_ids), some_targets(Device::cpu)); });
    CHECK(got.size() == (tied ? 20 : 21));
    for (const auto& [name, weight] : model.parameters()) {
      CHECK(relative_error(got[weight], expected[plain.at(name)]) < 1e-4);
    }
  }
}

DEVICE_TEST_CASE("a tied weight gets the sum of its two gradients, in fp32") {
  DecoderConfig config = small_config;
  config.tied = false;
  const Decoder tied = lively_decoder(small_config, {DType::bf16, device}), apart(config, {DType::bf16, device});
  const Tensor table = tied.parameters().at("model.embed_tokens.weight");
  const NamedTensors weights = apart.parameters();
  for (const auto& [name, weight] : weights)
    assign(weight, name == "lm_head.weight" ? table : tied.parameters().at(name));

  const Gradients one = gradients_of([&] { return tied.loss(some_ids(device), some_targets(device)); });
  const Gradients two = gradients_of([&] { return apart.loss(some_ids(device), some_targets(device)); });
  CHECK(one[table].dtype() == DType::fp32);
  CHECK(relative_error(one[table], two[weights.at("lm_head.weight")] + two[weights.at("model.embed_tokens.weight")]) <
        1e-6);
}

DEVICE_TEST_CASE("recomputing the layers changes no gradient, with frozen weights too") {
  const Decoder model = lively_decoder(small_config, {DType::fp32, device});
  const auto run = [&](bool again) {
    return gradients_of([&] { return model.loss(some_ids(device), some_targets(device), {.recompute = again}); });
  };
  for (const char* frozen : {"nothing", "model.embed_tokens", "model.layers.0.mlp"}) {
    for (const auto& [name, weight] : model.parameters()) {
      if (name.starts_with(frozen)) weight.set_wants_grad(false);
    }
    const Gradients kept = run(false), recomputed = run(true);
    CHECK(recomputed.size() == kept.size());
    for (const auto& [name, weight] : model.parameters()) {
      if (weight.wants_grad()) CHECK(relative_error(recomputed[weight], kept[weight]) < 1e-6);
    }
  }
}

DEVICE_TEST_CASE("a recomputed layer keeps one tensor") {
  const Tensor ids = randint({8, 64}, 0, small_config.vocabulary, device);
  const auto kept_by = [&](std::size_t depth) {
    DecoderConfig config = small_config;
    config.layers.resize(depth, "attention");
    const Decoder model(config, {DType::fp32, device});
    model(ids);  // makes the rotary tables
    const Index before = memory_stats(device).live;
    const Tape tape;
    model(ids, {.recompute = true});
    return memory_stats(device).live - before;
  };
  CHECK(kept_by(5) - kept_by(2) == 3 * ids.numel() * small_config.width * 4);
}

DEVICE_TEST_CASE("a recomputed block with a frozen input, low-rank weights and dropout keeps its gradients") {
  const TensorOptions options{DType::fp32, device};
  const Linear base(8, 8, options), down(8, 2, options), up(2, 8, options);
  base.set_frozen();
  const Tensor x = normal({6, 8}, options);
  const auto block = [&] { return base(x) + up(down(dropout(x, 0.5))); };
  seed(2);
  const Gradients kept = gradients_of([&] { return sum(square(block())); });
  seed(2);
  const Gradients recomputed = gradients_of([&] { return sum(square(recompute(block))); });
  CHECK(recomputed.size() == 4);
  for (const Tensor& weight : {down.weight, up.weight}) CHECK(testing::identical(recomputed[weight], kept[weight]));
}

DEVICE_TEST_CASE("micro-batches with unequal counts give the gradient of one large batch") {
  const Decoder model = lively_decoder(small_config, {DType::fp32, device});
  const Tensor ids = some_ids(device), targets = some_targets(device);
  Accumulator total(model.parameters());
  total.begin(7);
  for (const auto& [row, count] : {std::pair{0, 5}, {1, 2}}) {
    Tape tape;
    total.add(tape, model.loss(ids.narrowed(0, row, 1), targets.narrowed(0, row, 1)), count);
  }
  const Gradients& sums = total.finish();
  const Gradients whole = gradients_of([&] { return model.loss(ids, targets); });
  CHECK(relative_error(total.loss(), model.loss(ids, targets)) < 1e-6);
  for (const auto& [name, weight] : model.parameters()) {
    CHECK(relative_error(sums[weight], whole[weight]) < 1e-5);
  }
  Tape tape;
  total.begin(0);
  CHECK_ERROR(total.add(tape, model.loss(ids, targets), 1), "1 items, but 0 are left");
}

DEVICE_TEST_CASE("a cache gives the states of the full forward") {
  DecoderConfig config = small_config;
  config.head_size = 64;
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    for (const Index context : {0, 2}) {
      config.context = context;
      const Decoder model = lively_decoder(config, {dtype, device});
      const Tensor ids = some_ids(device), whole = model(ids);
      Cache cache;
      for (const Index count : {1, 1, 2, 1}) {
        const Index start = cache.length;
        const Tensor part = model(ids.narrowed(1, start, count), {.cache = &cache});
        CHECK(relative_error(part, whole.narrowed(1, start, count)) < (dtype == DType::bf16 ? 2e-2 : 1e-5));
      }
      CHECK_ERROR(model(ids.narrowed(0, 0, 1), {.cache = &cache}), "the cache holds 2 rows");
    }
  }
}

DEVICE_TEST_CASE("greedy generation takes the likeliest token of the full forward") {
  const Model model = testing::small_byte_model({DType::fp32, device});
  std::vector<Token> ids = model.tokenizer->encode("abc");
  const std::vector<Token> drawn = generate(model, ids, {.max_tokens = 12, .temperature = 0});
  REQUIRE(drawn.size() == 12);
  for (const Token token : drawn) {
    const Tensor logits = model.decoder.logits(model.decoder(tensor(ids, {1, std::ssize(ids)}, device)));
    const std::vector<double> last = logits.narrowed(1, std::ssize(ids) - 1, 1).narrowed(2, 0, 259).to_vector();
    CHECK(token == std::ranges::max_element(last) - last.begin());
    ids.push_back(token);
  }

  const auto hot = [&](std::uint64_t seed) { return generate(model, {}, {40, 5, 1, seed}); };
  const std::vector<Token> first = hot(1);
  CHECK(first == hot(1));
  CHECK(first != hot(2));
  CHECK(std::ranges::all_of(first, [](Token token) { return token < 259; }));
}

TEST_CASE("sampling follows temperature and top-p") {
  const std::vector logits{std::log(0.1), std::log(0.6), std::log(0.3)};
  const auto counts = [&](double temperature, double top_p) {
    std::vector seen(3, 0);
    for (int i = 0; i < 460; ++i) ++seen[sample(logits, {.temperature = temperature, .top_p = top_p}, (i + 0.5) / 460)];
    return seen;
  };
  CHECK(counts(1, 1) == std::vector{46, 276, 138});
  CHECK(counts(0.5, 1) == std::vector{10, 360, 90});
  CHECK(counts(1, 0.7) == std::vector{0, 307, 153});
  CHECK(counts(1, 0.01) == std::vector{0, 460, 0});
  CHECK(counts(0, 1) == std::vector{0, 460, 0});
  CHECK_ERROR(counts(-1, 1), "temperature");
  CHECK_ERROR(counts(1, 0), "top-p");
  CHECK_ERROR(sample(std::vector<double>{1, NAN}, {}, 0), "not finite");
}

TEST_CASE("sizes and names that make no decoder are refused") {
  DecoderConfig config = small_config;
  config.layers[1] = "mamba";
  CHECK_ERROR(Decoder(config, {}), "mamba", "attention");
  config = small_config;
  config.kv_heads = 3;
  CHECK_ERROR(Decoder(config, {}), "decoder.layers.0.attention.heads (4) must be a multiple of kv_heads");
  CHECK_ERROR(preset("huge"), "huge", "tiny, llama-124m");
}
