#include <pullback/autograd/observer.h>
#include <pullback/autograd/tape.h>
#include <pullback/autograd/unfused.h>
#include <pullback/core/graph.h>
#include <pullback/nn/optimizer.h>
#include <pullback/nn/projection.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/concat.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/random.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/swiglu.h>

#include "testing.h"

using namespace pb;
using testing::identical;
using testing::relative_error;

namespace {

/// 24 outputs from 40 inputs, with a bias.
Projection small_layer(bool quantized, TensorOptions options) {
  const Tensor weight = normal({24, 40}, options), bias = normal({24}, options);
  return quantized ? Projection(nf4_quantize(weight), options.dtype, bias) : Projection(weight, bias);
}

std::string names(const NamedTensors& tensors) {
  std::vector<std::string> all;
  for (const auto& [name, tensor] : tensors) all.push_back(tensor.wants_grad() ? name + '*' : name);
  return comma_separated(all);
}

/// A bf16 layer with 40 inputs. `traits` has "q" for NF4, "b" for a bias, "l" for an adapter, "s" for another scale of
/// that, "d" for its dropout, "o" for an odd rank and "h" for a high one.
Child<Projection> layer_with(std::string_view traits, Index outputs, Device device) {
  const auto has = [&](char trait) { return traits.find(trait) != std::string_view::npos; };
  const TensorOptions options{DType::bf16, device};
  const Tensor weight = normal({outputs, 40}, options), bias = has('b') ? normal({outputs}, options) : Tensor();
  Projection layer = has('q') ? Projection(nf4_quantize(weight), options.dtype, bias) : Projection(weight, bias);
  if (has('l')) {
    layer.add_lora(has('o') ? 3 : has('h') ? 64 : 8, has('s') ? 0.5 : 2, has('d') ? 0.4 : 0);
    assign(layer.lora().b, normal(layer.lora().b.shape(), options));
  }
  return {"layer", std::make_shared<Projection>(layer)};
}

struct StackCounter : Observer {
  void before(const OpEvent& event) override {
    if (event.pass == Pass::forward && std::string_view(event.op.def().name) == "stacked_linear") ++calls;
  }
  int calls = 0;
};

/// Holds the result of `f`, and the gradients of x and the layers, to those of `parts` with fusions off. Returns how
/// often `f` called `stacked_linear`.
int check_against_parts(const Tensor& x, const std::vector<Child<Projection>>& layers, const std::function<Tensor()>& f,
                        const std::function<Tensor()>& parts) {
  const auto results = [&](const std::function<Tensor()>& forward) {
    seed(5);
    Tape tape;
    const Tensor y = forward();
    const Gradients gradients = tape.backward({{y, normal(y.shape(), y.options())}});
    std::vector<Tensor> all{y};
    if (x.wants_grad()) all.push_back(gradients[x]);
    for (const Child<Projection>& layer : layers) {
      for (const auto& [name, parameter] : layer->parameters()) {
        if (parameter.wants_grad()) all.push_back(gradients[parameter]);
      }
    }
    CHECK_EQ(gradients.size(), all.size() - 1);
    return all;
  };
  StackCounter counter;
  const std::vector<Tensor> got = results([&] {
    const ObserverScope scope(counter);
    return f();
  });
  const Unfused unfused;
  const std::vector<Tensor> expected = results(parts);
  for (std::size_t i = 0; i < got.size(); ++i) CHECK_MESSAGE(relative_error(got[i], expected[i]) < 2e-2, "result ", i);
  return counter.calls;
}

}  // namespace

TEST_CASE("a projection keeps the tensors that it is given, and an adapter freezes them") {
  const Tensor weight = normal({24, 40}), bias = normal({24});
  Projection dense(weight, bias);
  CHECK(dense.state().at("weight").is(weight));
  CHECK_EQ(names(dense.state()), "bias*, weight*");
  dense.add_lora(4, 2);
  CHECK_EQ(names(dense.state()), "bias, lora_A.weight*, lora_B.weight*, weight");

  const Nf4Tensor nf4 = nf4_quantize(weight);
  Projection quantized(nf4, DType::bf16);
  quantized.add_lora(4, 2);
  CHECK(quantized.state().at("weight").is(nf4.packed));
  CHECK_EQ(names(quantized.state()), "lora_A.weight*, lora_B.weight*, weight, weight.absmax");
  CHECK_EQ(quantized.parameter_count(), 4 * (24 + 40));
  CHECK_EQ(quantized.lora().a.dtype(), DType::bf16);
}

TEST_CASE("a projection refuses tensors and adapters that do not fit") {
  CHECK_ERROR(Projection(normal({4})), "float matrix");
  CHECK_ERROR(Projection(normal({4, 8}), normal({8})), "bias must be fp32[4]");
  Nf4Tensor nf4 = nf4_quantize(normal({4, 8}));
  CHECK_ERROR(Projection(nf4, DType::bf16, normal({4})), "bias must be bf16[4]");
  CHECK_ERROR(Projection(nf4, DType::int32), "float dtype");
  nf4.shape = {4, 9};
  CHECK_ERROR(Projection(nf4, DType::fp32), "packed must be uint8[18]");

  Projection layer(normal({4, 8}));
  CHECK_ERROR(layer.add_lora(0, 1), "rank");
  CHECK_ERROR(layer.add_lora(2, 1, -0.1), "dropout");
  CHECK_EQ(names(layer.state()), "weight*");
  layer.add_lora(2, 1);
  CHECK_ERROR(layer.add_lora(2, 1), "already");
}

DEVICE_TEST_CASE("a new adapter changes nothing, and a trained one equals the merged weight") {
  const TensorOptions options{DType::fp32, device};
  for (const bool quantized : {false, true}) {
    Projection layer = small_layer(quantized, options);
    const Tensor x = normal({15, 40}, options), weight = layer.decoded_weight(), base = linear(x, weight, layer.bias());
    CHECK(relative_error(layer(x), base) < 1e-6);
    layer.add_lora(8, 0.7);
    CHECK(relative_error(layer(x), base) < 1e-6);
    const auto [low, high] = std::ranges::minmax(layer.lora().a.to_vector());
    CHECK(std::max(-low, high) <= 0.15812);  // 40^-1/2
    CHECK(std::min(-low, high) > 0.14);

    Sgd optimizer(layer.parameters(), {.lr = 0.1});
    for (int step = 0; step < 2; ++step) {
      Tape tape;
      optimizer.step(tape.backward(sum(layer(x))));
    }
    CHECK(relative_error(layer(x), base) > 0.1);
    CHECK(relative_error(layer(x), linear(x, layer.merged_weight(), layer.bias())) < 1e-5);
    CHECK(identical(layer.decoded_weight(), weight));
  }
}

DEVICE_TEST_CASE("a projection's dropout reaches only the adapter, and only in training") {
  const TensorOptions options{DType::fp32, device};
  for (const bool quantized : {false, true}) {
    Projection layer = small_layer(quantized, options);
    layer.add_lora(3, 0.7, 0.4);
    const Lora& lora = layer.lora();
    assign(lora.b, normal(lora.b.shape(), options));
    const Tensor x = normal({3, 11, 40}, options).set_wants_grad(), g = normal({3, 11, 24}, options);
    const Tensor weight = layer.decoded_weight();
    const auto results = [&](const std::function<Tensor()>& f) {
      seed(5);
      Tape tape;
      const Tensor y = f();
      const Gradients gradients = tape.backward(sum(y * g));
      return std::array{y, gradients[x], gradients[lora.a], gradients[lora.b]};
    };
    const auto expected = results(
        [&] { return linear(x, weight, layer.bias()) + 0.7 * linear(linear(dropout(x, 0.4), lora.a), lora.b); });
    const auto got = results([&] { return layer(x); });
    const auto recomputed = results([&] { return recompute([&] { return layer(x); }); });
    for (std::size_t i = 0; i < got.size(); ++i) {
      CHECK(relative_error(got[i], expected[i]) < 1e-5);
      CHECK(identical(recomputed[i], got[i]));
    }
    layer.set_training(false);
    CHECK(relative_error(layer(x), linear(x, layer.merged_weight(), layer.bias())) < 1e-5);
  }
}

DEVICE_TEST_CASE("a tape over many NF4 projections keeps no decoded weight, and gives the base no gradient") {
  constexpr Index depth = 12, width = 256, rows = 4, rank = 2, fp32_bytes = 4;
  const TensorOptions options{DType::fp32, device};
  std::vector<Projection> layers;
  for (Index i = 0; i < depth; ++i) {
    layers.emplace_back(nf4_quantize(normal({width, width}, options, 0, 0.06)), DType::fp32, zeros({width}, options));
    layers.back().add_lora(rank, 1);
  }
  const Tensor x = normal({rows, width}, options);
  const auto forward = [&] {
    Tensor h = x;
    for (const Projection& layer : layers) h = layer(h);
    return sum(h);
  };
  const Index before = memory_stats(device).live;
  const auto added = [&] { return memory_stats(device).live - before; };
  constexpr Index decoded = width * width * fp32_bytes, activation = rows * width * fp32_bytes;

  SUBCASE("with whole adapters") {
    reset_peak_memory(device);
    Tape tape;
    const Tensor loss = forward();
    CHECK(added() >= (depth - 1) * activation);
    CHECK(added() < decoded / 2);
    const Gradients gradients = tape.backward(loss);
    CHECK_EQ(gradients.size(), 2 * depth);
    CHECK(added() < decoded / 2);
    // On the GPU, the peak also counts a workspace whose size cuBLASLt chooses.
    if (device == Device::cpu) CHECK(memory_stats(device).peak - before < 2 * decoded);
  }
  SUBCASE("with A frozen, it keeps no x either") {
    for (const Projection& layer : layers) layer.lora().a.set_wants_grad(false);
    Tape tape;
    const Tensor loss = forward();
    CHECK(added() < 3 * activation);
    CHECK_EQ(tape.backward(loss).size(), depth);
  }
}

DEVICE_TEST_CASE("project_together equals its projections, whether or not they can be stacked") {
  struct Case {
    const char *first, *second;
    Index rows;
    int stacked_calls;  // on the GPU
  };
  for (const Case& c :
       {Case{"b", "b", 70, 1}, Case{"qbl", "qbl", 70, 1}, Case{"l", "l", 70, 1}, Case{"qb", "qb", 70, 1},
        Case{"ql", "q", 70, 1}, Case{"", "lsd", 70, 1}, Case{"ql", "l", 70, 0}, Case{"l", "ls", 70, 0},
        Case{"l", "ld", 70, 0}, Case{"b", "", 70, 0}, Case{"qld", "qld", 70, 1}, Case{"qlo", "qlo", 70, 1},
        Case{"qlhd", "qlod", 70, 1}, Case{"", "", 1, 0}, Case{"l", "l", 1, 0}, Case{"ql", "ql", 1, 1}}) {
    for (const bool x_trains : {true, false}) {
      INFO(text(c.first, " and ", c.second, " on ", c.rows, x_trains ? " rows" : " frozen rows"));
      const std::vector layers{layer_with(c.first, 24, device), layer_with(c.second, 8, device)};
      const Tensor x = normal({1, c.rows, 40}, {DType::bf16, device}).set_wants_grad(x_trains);
      const int calls = check_against_parts(
          x, layers, [&] { return project_together(x, layers); },
          [&] { return concat({layers[0](x), layers[1](x)}, -1); });
      CHECK_EQ(calls, device == Device::cuda ? c.stacked_calls : 0);
    }
  }
}

DEVICE_TEST_CASE("project_qkv equals its projections and split_rope") {
  for (const auto& [traits, fuses] : {std::pair{"", true}, {"qbl", true}, {"l", true}, {"qld", false}}) {
    INFO(std::string(traits));
    const std::vector layers{layer_with(traits, 32, device), layer_with(traits, 16, device),
                             layer_with(traits, 16, device)};
    const Tensor x = normal({2, 35, 40}, {DType::bf16, device}).set_wants_grad();
    const RopeTables tables{normal({35, 8}, {DType::fp32, device}), normal({35, 8}, {DType::fp32, device})};
    const auto joined = [](const SplitRopeResult& heads) { return concat({heads.q, heads.k, heads.v}, 2); };
    const int calls = check_against_parts(
        x, layers, [&] { return joined(project_qkv(x, layers, 2, 1, tables, {})); },
        [&] { return joined(split_rope(project_together(x, layers), 2, 1, tables)); });
    CHECK_EQ(calls, device == Device::cuda && !fuses ? 1 : 0);
  }
}

DEVICE_TEST_CASE("a projection takes the residual only if it adds it") {
  for (const auto& [traits, takes] : {std::pair{"b", true}, {"ql", true}, {"ld", true}, {"q", false}}) {
    INFO(std::string(traits));
    const Child<Projection> layer = layer_with(traits, 40, device);
    const Tensor x = normal({2, 35, 40}, {DType::bf16, device}).set_wants_grad();
    const auto offer = [&] {
      Tensor residual = x;
      const Tensor y = layer(x, &residual);
      CHECK_EQ(!residual.defined(), takes && device == Device::cuda);
      return residual.defined() ? residual + y : y;
    };
    check_against_parts(x, {layer}, offer, [&] { return x + layer(x); });
  }
}

DEVICE_TEST_CASE("project_swiglu equals its three projections and swiglu") {
  struct Case {
    const char *traits, *down_traits;
    Index rows;
    int stacked_calls;
  };
  for (const Case& c : {Case{"b", "b", 70, 1}, Case{"qb", "qb", 70, 1}, Case{"ql", "ql", 70, 1},
                        Case{"bl", "bl", 70, 1}, Case{"qld", "qld", 70, 1}, Case{"ql", "qlod", 70, 2},
                        Case{"q", "qlh", 70, 1}, Case{"qlhd", "q", 70, 1}, Case{"q", "", 1, 2}, Case{"l", "l", 1, 0}}) {
    for (const bool x_trains : {true, false}) {
      INFO(text(c.traits, " and ", c.down_traits, " on ", c.rows, x_trains ? " rows" : " frozen rows"));
      const Child<Projection> gate = layer_with(c.traits, 40, device), up = layer_with(c.traits, 40, device);
      const Child<Projection> down = layer_with(c.down_traits, 24, device);
      const Tensor x = normal({c.rows, 40}, {DType::bf16, device}).set_wants_grad(x_trains);
      const int calls = check_against_parts(
          x, {gate, up, down}, [&] { return project_swiglu(x, gate, up, down); },
          [&] {
            const Tensor gates = gate(x);
            return down(swiglu(gates, up(x)));
          });
      CHECK_EQ(calls, device == Device::cuda ? c.stacked_calls : 0);
    }
  }
}

DEVICE_TEST_CASE("project_swiglu takes GeGLU, and gate and up as one projection") {
  for (const char* traits : {"", "l", "ql", "qld"}) {
    INFO(traits);
    const Child<Projection> both = layer_with(traits, 80, device), down = layer_with(traits, 24, device);
    const Tensor x = normal({70, 40}, {DType::bf16, device}).set_wants_grad();
    const int calls = check_against_parts(
        x, {both, down}, [&] { return project_swiglu(x, {both}, down, GluActivation::gelu_tanh); },
        [&] {
          const std::vector<Tensor> halves = split(both(x), {40, 40}, -1);
          return down(swiglu(halves[0], halves[1], GluActivation::gelu_tanh));
        });
    CHECK_EQ(calls, device == Device::cuda ? 1 : 0);
  }
}

GPU_TEST_CASE("fused dropout repeats for a seed, in recomputation and in a graph, with new masks at each step") {
  for (const char* traits : {"qlod", "qlhd"}) {
    INFO(traits);
    const Child<Projection> gate = layer_with(traits, 40, Device::cuda), up = layer_with(traits, 40, Device::cuda);
    const Child<Projection> down = layer_with(traits, 24, Device::cuda);
    const Tensor x = normal({70, 40}, {DType::bf16, Device::cuda}).set_wants_grad(), g = normal({70, 24}, x.options());
    const auto step = [&](bool recomputes) {
      const auto mlp = [&] { return project_swiglu(x, gate, up, down); };
      Tape tape;
      const Tensor y = recomputes ? recompute(mlp) : mlp();
      const Gradients gradients = tape.backward({{y, g}});
      return std::vector{y.detached(), gradients[x], gradients[up->lora().a], gradients[down->lora().a]};
    };
    seed(3);
    const std::array expected{step(false), step(false)};
    CHECK(relative_error(expected[0][0], expected[1][0]) > 0.1);
    std::vector<Tensor> replayed;
    const Graph graph([&] { replayed = step(true); });
    seed(3);
    for (const std::vector<Tensor>& results : expected) {
      graph.replay();
      for (std::size_t i = 0; i < results.size(); ++i) CHECK(identical(replayed[i], results[i]));
    }
  }
}

DEVICE_TEST_CASE("stacked adapters that are equal still drop different inputs") {
  const Child<Projection> layer = layer_with("qld", 24, device);
  const Tensor y = project_together(normal({70, 40}, {DType::bf16, device}), {layer, layer});
  CHECK(relative_error(y.narrowed(1, 0, 24), y.narrowed(1, 24, 24)) > 0.1);
}

DEVICE_TEST_CASE("project_together takes strided and misaligned tensors") {
  const TensorOptions options{DType::bf16, device};
  const auto layer = [&](const Tensor& weight) {
    const Tensor bias = normal({weight.size(0) + 1}, options).narrowed(0, 1, weight.size(0));
    return Child("layer", std::make_shared<Projection>(weight, bias));
  };
  const std::vector layers{layer(normal({40, 24}, options).transposed()),
                           layer(normal({321}, options).view({8, 40}, {40, 1}, 1))};
  const Tensor x = normal({70, 41}, options).narrowed(1, 1, 40).set_wants_grad();
  const int calls = check_against_parts(
      x, layers, [&] { return project_together(x, layers); }, [&] { return concat({layers[0](x), layers[1](x)}, -1); });
  CHECK_EQ(calls, device == Device::cuda ? 1 : 0);
}

DEVICE_TEST_CASE("project_together and project_swiglu name what does not fit") {
  const Child<Projection> layer = layer_with("ql", 24, device);
  const Tensor x = normal({70, 40}, {DType::bf16, device}), wider = normal({70, 48}, x.options());
  CHECK_ERROR(project_together(x, {}), "no projections");
  CHECK_ERROR(project_together(x, {layer, Child<Projection>()}), "projection 1 is absent");
  CHECK_ERROR(project_together(wider, {layer, layer}), "projection 0 has 40 inputs, but x is bf16[70, 48]");
  CHECK_ERROR(project_together(Tensor(), {layer}), "projection 0 has 40 inputs");
  CHECK_ERROR(project_swiglu(x, layer, layer, {}), "absent");
  CHECK_ERROR(project_swiglu(wider, layer, layer, layer), "have 40 and 40 inputs, but x is bf16[70, 48]");
  CHECK_ERROR(project_swiglu(x, layer, layer, layer), "have 24 and 24 outputs, but down has 40 inputs");
  CHECK_ERROR(project_swiglu(x, {layer}, layer, GluActivation::silu), "have 24 outputs, but down has 40 inputs");
  CHECK_ERROR(project_swiglu(x, {layer, layer, layer}, layer, GluActivation::silu), "one projection or two, got 3");
  CHECK_ERROR(layer(wider), "nf4_linear");
}
