#include <pullback/check/gradcheck.h>
#include <pullback/nn/ttt_layer.h>
#include <pullback/pullback.h>

#include <cmath>

#include "testing.h"

namespace pb {
namespace {

using testing::identical;
using testing::relative_error;

constexpr Index width = 8, heads = 2, size = 4;

const std::array variants{TttLayerOptions{.head_size = size, .chunk_size = 4},
                          TttLayerOptions{.head_size = size,
                                          .inter_multi = 2,
                                          .base_lr = 0.5,
                                          .bias = true,
                                          .gate = true,
                                          .chunk_size = 3,
                                          .muon_steps = 1},
                          TttLayerOptions{.head_size = size, .chunk_size = 4, .causal = false}};

std::vector<Tensor> all_of(const TttLayer::Result& r) { return {r.y, r.state.w0, r.state.w1, r.state.w2}; }

/// The layer from basic ops. Heads are [N, H, tokens, channels].
std::vector<Tensor> plain_layer(const TttLayerOptions& o, const NamedTensors& p, const Tensor& x,
                                const Tensor& context) {
  const Index n = x.size(0), length = x.size(1);
  const auto project = [&](const Tensor& h, const std::string& name) {
    const Tensor y = matmul(h, transpose(p.at(name + ".weight")));
    return p.contains(name + ".bias") ? y + p.at(name + ".bias") : y;
  };
  const auto part = [&](const Tensor& flat, Index which, Index channels) {
    const Tensor cut = slice(flat, 2, which * heads * channels, (which + 1) * heads * channels);
    return transpose(reshape(cut, {n, flat.size(1), heads, channels}), 1, 2);
  };
  const auto length_of = [](const Tensor& t, const Axes& axes) { return sqrt(sum(square(t), axes, true)); };
  const auto unit = [&](const Tensor& t) { return t / (length_of(t, -1) + 1e-5); };
  using Pairs = std::array<Tensor, 5>;  // k, v and the three rates
  const auto pairs = [&](const Tensor& k, const Tensor& v, const Tensor& logits) {
    const Tensor lr = softplus(logits + std::log(std::expm1(o.base_lr)));
    return Pairs{unit(k), v, part(lr, 0, 1), part(lr, 1, 1), part(lr, 2, 1)};
  };

  const std::array first{p.at("w0"), p.at("w1"), p.at("w2")};
  std::array w = first;
  const auto learn = [&](const Pairs& from) {
    const auto& [k, v, lr0, lr1, lr2] = from;
    const Tensor a = matmul(k, w[0]), b = matmul(k, w[2]), c = matmul(v, transpose(w[1]));
    const Tensor slope = sigmoid(a) * (1 + a * (1 - sigmoid(a)));
    const std::array updates{matmul(transpose(k), lr0 * c * b * slope), matmul(transpose(lr1 * silu(a) * b), v),
                             matmul(transpose(k), lr2 * c * silu(a))};
    for (std::size_t i = 0; i < 3; ++i) {
      Tensor step = updates[i] / (length_of(updates[i], {2, 3}) + 1e-7);
      for (Index j = 0; j < o.muon_steps; ++j) {
        const Tensor s = matmul(step, transpose(step));
        step = 3.4445 * step + matmul(2.0315 * matmul(s, s) - 4.775 * s, step);
      }
      w[i] = (w[i] + step) * stop_gradient(length_of(first[i], -2)) / (length_of(w[i] + step, -2) + 1e-5);
    }
  };
  const auto ask = [&](const Tensor& q) { return matmul(silu(matmul(q, w[0])) * matmul(q, w[2]), w[1]); };

  const Tensor qkv = silu(project(x, "qkv")), q = unit(part(qkv, 0, size)), given = part(silu(context), 0, size);
  const Pairs own = pairs(part(qkv, 1, size), part(qkv, 2, size), project(x, "lr"));
  Pairs next = pairs(given, given, project(context, "ctx_lr"));
  std::vector<Tensor> answers;
  if (o.causal) {
    learn(next);
    for (Index start = 0; start < length; start += o.chunk_size) {
      const auto chunk = [&](const Tensor& t) { return slice(t, 2, start, std::min(start + o.chunk_size, length)); };
      answers.push_back(ask(chunk(q)));
      std::ranges::transform(own, next.begin(), chunk);
      learn(next);
    }
  } else {
    for (std::size_t i = 0; i < next.size(); ++i) next[i] = concat({next[i], own[i]}, 2);
    learn(next);
    answers.push_back(ask(q));
  }
  const Tensor mixed = concat(answers, 2);
  const Tensor normed = mixed * rsqrt(mean(square(mixed), -1, true) + 1e-5) * p.at("norm.weight");
  const Tensor merged = reshape(transpose(normed, 1, 2), x.shape());
  std::vector results{project(o.gate ? merged * silu(project(x, "gate")) : merged, "out")};
  for (const Tensor& last : w) results.push_back(reshape(last, {n * heads, last.size(2), last.size(3)}));
  return results;
}

DEVICE_TEST_CASE("TttLayer: it has the output, the state and the gradients of plain ops") {
  const TensorOptions options{device == Device::cpu ? DType::fp64 : DType::fp32, device};
  for (const TttLayerOptions& variant : variants) {
    const TttLayer layer(width, options, variant);
    const NamedTensors weights = layer.parameters();
    CHECK(weights.size() == (variant.gate ? 14 : 10));
    assign(weights.at("norm.weight"), uniform({size}, options, 0.5, 2));
    NamedTensors inputs = weights;
    // A rate's bias scales all of an update almost alike, which the update ignores. Gradcheck covers what is left.
    std::erase_if(inputs, [](const auto& entry) { return entry.first.ends_with("lr.bias"); });
    const Tensor x = inputs["x"] = normal({3, 11, width}, options, 0, 3).set_wants_grad();
    const Tensor context = inputs["context"] = normal({3, 5, width}, options, 0, 3).set_wants_grad();
    const Report report = compare([&] { return all_of(layer(x, context)); },
                                  [&] { return plain_layer(variant, weights, x, context); }, inputs);
    CHECK_MESSAGE(report.passed(), report.failures());
    CHECK(report.count(Status::pass) > std::ssize(inputs));
  }
}

TEST_CASE("TttLayer: each variant passes gradcheck, from its own weights and from a given state") {
  for (const TttLayerOptions& variant : variants) {
    const TttLayer layer(width, {DType::fp64}, variant);
    NamedTensors inputs = layer.parameters();
    const auto input = [&](const char* name, const Shape& shape) {
      return inputs[name] = normal(shape, {DType::fp64}).set_wants_grad();
    };
    const Index hidden = size * variant.inter_multi;
    const Tensor x = input("x", {2, 8, width}), context = input("context", {2, 3, width});
    const TttWeights state{input("s0", {4, size, hidden}), input("s1", {4, hidden, size}),
                           input("s2", {4, size, hidden})};
    const Report report = gradcheck(
        [&] {
          std::vector<Tensor> results = all_of(layer(x, context));
          results.push_back(layer(x, {}, state).y);
          return results;
        },
        inputs);
    CHECK_MESSAGE(report.passed(), report.failures());
    CHECK(report.count(Status::pass) >= std::ssize(inputs));
  }
}

DEVICE_TEST_CASE("TttLayer: a causal token sees only earlier chunks, and a bidirectional one sees all") {
  const TensorOptions options{DType::fp32, device};
  for (const TttLayerOptions& variant : {variants[0], variants[2]}) {
    const TttLayer layer(width, options, variant);
    const Tensor x = normal({2, 12, width}, options), context = normal({2, 5, width}, options);
    const Tensor before = layer(x, context).y;
    assign(x.narrowed(0, 0, 1).narrowed(1, 5, 1), normal({1, 1, width}, options));
    const Tensor after = layer(x, context).y, alone = layer(x).y;
    for (Index t = 0; t < 12; ++t) {
      CAPTURE(t);
      const auto at = [t](const Tensor& y, Index n) { return y.narrowed(0, n, 1).narrowed(1, t, 1); };
      CHECK(identical(at(after, 0), at(before, 0)) == (variant.causal && t < 8 && t != 5));
      CHECK(identical(at(after, 1), at(before, 1)));
      CHECK_FALSE(identical(at(after, 0), at(alone, 0)));
    }
  }
}

DEVICE_TEST_CASE("TttLayer: a state continues its sequences") {
  const TensorOptions options{DType::fp32, device};
  const TttLayer layer(width, options, variants[0]);
  const Tensor x = normal({3, 15, width}, options), context = normal({3, 5, width}, options);
  const TttLayer::Result whole = layer(x, context), first = layer(x.narrowed(1, 0, 8), context);
  const TttLayer::Result second = layer(x.narrowed(1, 8, 7), {}, first.state);
  // Not closer, since the second call takes its column norms afresh.
  CHECK_LE(relative_error(concat({first.y, second.y}, 1), whole.y), 1e-3);
  for (std::size_t i = 1; i < 4; ++i) CHECK_LE(relative_error(all_of(second)[i], all_of(whole)[i]), 1e-4);
  CHECK_GT(relative_error(layer(x.narrowed(1, 8, 7)).y, second.y), 0.1);
}

DEVICE_TEST_CASE("TttLayer: packed sequences give what they give alone") {
  const TensorOptions options{DType::fp32, device};
  const Tensor offsets = tensor(std::vector{0, 7, 17}, {3}, device), x = normal({1, 17, width}, options);
  for (const TttLayerOptions& variant : variants) {
    const TttLayer layer(width, options, variant);
    const Tensor context = variant.causal ? normal({1, 5, width}, options) : Tensor();
    const auto packed = all_of(layer(x, context, {}, offsets));
    const auto first = all_of(layer(slice(x, 1, 0, 7), context)), second = all_of(layer(slice(x, 1, 7, 17), context));
    for (int i = 0; i < 4; ++i)
      CHECK_LE(relative_error(packed[i], concat({first[i], second[i]}, i == 0 ? 1 : 0)), 1e-4);
    CHECK_ERROR(layer(concat({x, x}, 0), {}, {}, offsets), "cu_seqlens needs one row");
    if (!variant.causal) CHECK_ERROR(layer(x, x, {}, offsets), "cannot take both");
  }
}

DEVICE_TEST_CASE("TttLayer: NaN in the padding of x and of the cotangent reaches no result") {
  const TensorOptions options{DType::fp32, device};
  const Tensor offsets = tensor(std::vector{0, 7, 7, 13}, {4}, device);
  const Tensor real = normal({1, 13, width}, options), cotangent = normal({1, 13, width}, options);
  for (const TttLayerOptions& variant : variants) {
    const TttLayer layer(width, options, variant);
    const auto results = [&](double padding) {
      const Tensor x = pad(real, 1, 0, 4, padding).set_wants_grad();
      Tape tape;
      const Tensor y = layer(x, {}, {}, offsets).y;
      const Gradients gradients = tape.backward({{y, pad(cotangent, 1, 0, 4, padding)}});
      std::vector<Tensor> all{y.detached(), gradients[x]};
      for (const auto& [name, parameter] : layer.parameters()) {
        if (!name.starts_with("ctx_lr")) all.push_back(gradients[parameter]);
      }
      return all;
    };
    const std::vector<Tensor> clean = results(1), poisoned = results(NAN);
    for (std::size_t i = 0; i < clean.size(); ++i) CHECK_LE(relative_error(poisoned[i], clean[i]), 1e-6);
    for (int i = 0; i < 2; ++i) CHECK(max(abs(poisoned[i].narrowed(1, 13, 4))).item() == 0);
    CHECK_ERROR(layer(real, {}, {}, offsets.narrowed(0, 0, 0)), "cu_seqlens must be N + 1 offsets");
  }
}

DEVICE_TEST_CASE("TttLayer: every parameter gets a finite gradient, with tokens of zeros too") {
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    for (const bool causal : {true, false}) {
      const TensorOptions options{dtype, device};
      const TttLayer layer(128, options, {.gate = true, .causal = causal});
      const auto tokens = [&](Index count) { return pad(normal({2, count, 128}, options), 1, 0, 2).set_wants_grad(); };
      NamedTensors inputs = layer.parameters();
      const Tensor x = inputs["x"] = tokens(70), context = inputs["context"] = tokens(9);
      Tape tape;
      const Tensor y = layer(x, context).y;
      const Gradients gradients = tape.backward({{y, normal(y.shape(), options)}});
      for (const auto& [name, input] : inputs) {
        INFO(name);
        REQUIRE(gradients.contains(input));
        const double squares = sum(square(gradients[input])).item();
        CHECK((std::isfinite(squares) && squares > 0));
      }
    }
  }
}

DEVICE_TEST_CASE("TttLayer: with a base_lr of 0 nothing is learnt") {
  const TensorOptions options{DType::fp32, device};
  const TttLayer layer(width, options, {.head_size = size, .base_lr = 0, .chunk_size = 4});
  Tape tape;
  const TttLayer::Result result = layer(normal({2, 9, width}, options));
  const Gradients gradients = tape.backward(sum(result.y));
  CHECK_LE(relative_error(result.state.w1, layer.initial_state(2).w1), 1e-4);
  CHECK(max(abs(gradients[layer.parameters().at("lr.weight")])).item() == 0);
}

TEST_CASE("TttLayer: senseless settings and inputs are refused") {
  CHECK_ERROR(TttLayer(100), "width", "head_size (64)", "100");
  CHECK_ERROR(TttLayer(8, {}, {.head_size = 0}), "head_size");
  CHECK_ERROR(TttLayer(64, {}, {.inter_multi = 0}), "inter_multi");
  CHECK_ERROR(TttLayer(64, {}, {.base_lr = -1}), "base_lr");
  CHECK_ERROR(TttLayer(64, {}, {.chunk_size = 0}), "chunk_size");
  CHECK_ERROR(TttLayer(64, {}, {.muon_steps = 6}), "muon_steps");
  const TttLayer layer(width, {}, variants[0]);
  const Tensor x = normal({2, 5, width});
  CHECK_ERROR(layer(normal({5, width})), "x must have shape [N, L, 8]");
  CHECK_ERROR(layer(x, normal({3, 5, width})), "context must have shape [2, T, 8]");
  CHECK_ERROR(layer(x, {}, {.w0 = layer.initial_state(2).w0}), "state needs all");
  CHECK_ERROR(layer(x, {}, layer.initial_state(3)), "w0 must have shape");
  CHECK_ERROR(TttLayer(width, {}, {.head_size = size, .context = false})(x, x), "no context");
}

}  // namespace
}  // namespace pb
