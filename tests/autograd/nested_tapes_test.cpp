// Higher derivatives. Each op's own are checked with its samples.
#include <pullback/check/gradcheck.h>

#include <cmath>

#include "testing.h"
#include "toy_ops.h"

using namespace toy;
using Values = std::vector<double>;

namespace {

/// The derivative of `order` of an elementwise function.
Tensor derivative(const std::function<Tensor(const Tensor&)>& f, const Tensor& x, int order) {
  if (order == 0) return f(x);
  Tape tape;
  return tape.gradients(sum(derivative(f, x, order - 1)), {x})[0];
}

Tensor fourth_power(const Tensor& x) { return x * x * x * x; }

}  // namespace

DEVICE_TEST_CASE("nested tapes give derivatives of every order") {
  const Tensor x = leaf({2, -1}, device);
  const Values expected[] = {{16, 1}, {32, -4}, {48, 12}, {48, -24}, {24, 24}, {0, 0}, {0, 0}};
  for (int order = 0; order < 7; ++order) CHECK(derivative(fourth_power, x, order).to_vector() == expected[order]);
  const auto cube = [](const Tensor& v) { return call(Cube{v}).y; };
  CHECK(derivative(cube, x, 2).to_vector() == Values{12, -6});
}

TEST_CASE("an outer tape differentiates an inner tape's results and gradients, unless they are stopped") {
  const Tensor w = leaf({3}), x = leaf({2});
  const auto outer_gradient = [&](const std::function<Tensor(const Tensor&, const Tensor&)>& loss) {
    Tape outer;
    const Tensor h = w * w;
    Tape inner;
    const Tensor y = sum(h * x * x);
    const Gradients gradients = inner.backward(y);
    CHECK(gradients[w].item() == 24);  // through h, which came before the inner tape
    CHECK_ERROR(gradients[x].reshaped({1, 1}), "gradient would be lost");
    return outer.backward(sum(loss(y, gradients[x])))[w].item();
  };
  CHECK(outer_gradient([](const Tensor& y, const Tensor& slope) { return y + slope * slope; }) == 24 + 2 * 36 * 24);
  CHECK(outer_gradient([](const Tensor& y, const Tensor& slope) { return y + stop_gradient(slope); }) == 24);

  Tape later;
  Tensor hidden;
  {
    const Untaped untaped;
    Tape inner;
    hidden = inner.backward(sum(w * w * x))[x];
  }
  CHECK(later.backward(sum(w * hidden))[w].item() == 9);
}

TEST_CASE("steps of gradient descent can be differentiated, at a cost in line with their number") {
  struct Counter : Observer {
    void before(const OpEvent& /*event*/) override { ++calls; }
    Index calls = 0;
  };
  const auto calls_for = [](int steps) {
    const Tensor start = leaf({1}), rate = leaf({0.25});
    Counter counter;
    const ObserverScope observed(counter);
    Tape outer;
    Tensor w = start;
    for (int step = 0; step < steps; ++step) {
      Tape inner;
      w = w - rate * inner.gradients(w * w, {w})[0];
    }
    const Gradients gradients = outer.backward(w);  // w = start (1 - 2 rate)^steps
    CHECK(gradients[start].item() == std::pow(0.5, steps));
    CHECK(gradients[rate].item() == -2 * steps * std::pow(0.5, steps - 1));
    return counter.calls;
  };
  CHECK(calls_for(20) <= 2 * calls_for(10) + 2);
}

TEST_CASE("gradients gives zeros for what is not reached, and runs no VJP that its inputs do not need") {
  const Tensor w = leaf({3}), x = leaf({2}), unused = leaf({1, 1});
  const auto replaced = replace_kernel<ops::Sum>(Device::cpu, Pass::vjp, [](ops::Sum& /*op*/) { fail("not needed"); });
  const Tape outer;
  Tape inner;
  const std::vector<Tensor> gradients = inner.gradients(sum(w) * x, {x, unused});
  CHECK(gradients[0].item() == 3);
  CHECK(gradients[1].to_vector() == Values{0, 0});
}

TEST_CASE("an op with no higher derivatives is named, but only if they are asked for") {
  const Tensor a = leaf({3}), b = leaf({2});
  for (const bool stopped : {true, false}) {
    Tape outer;
    Tape inner;
    const Tensor y = sum(call(SumAndProduct{a, b}).product), slope = inner.gradients(y, {a})[0];
    CHECK(slope.item() == 2);
    if (stopped) {
      CHECK(outer.backward(y * stop_gradient(slope))[b].item() == 6);
    } else {
      CHECK_ERROR(outer.gradients(slope, {b}), "sum_and_product (nested_tapes_test.cpp:", "no higher derivatives");
    }
  }
}

TEST_CASE("a VJP that would lose a history is not taken for one made of ops") {
  const Tensor x = leaf({1, 2});
  Tape outer;
  Tape inner;
  const Tensor slope = inner.backward(sum(square(call(Normalize{x}).y)))[x];
  CHECK_ERROR(outer.backward(sum(slope)), "normalize", "no higher derivatives");
}

TEST_CASE("errors say what a higher derivative lacks") {
  const Tensor x = ones({2, 3}).set_wants_grad(), w = ones({4, 3});
  Tape outer;
  const Tensor loss = linear_cross_entropy(x, w, arange(2));
  CHECK_ERROR(Tape().gradients(loss, {w}), "gradients", "fp32[4, 3]", "set_wants_grad");
  CHECK_ERROR(outer.backward(sum(Tape().gradients(loss, {x})[0])), "needs x", "begin the inner tape before");
}

TEST_CASE("tapes that overlap may be used in either order") {
  const Tensor x = leaf({3});
  Tape first;
  const Tensor a = x * x;
  Tape second;
  const Tensor b = x * x * x;
  CHECK(first.backward(a)[x].item() == 6);
  CHECK(second.backward(b)[x].item() == 27);
}

TEST_CASE("a tape that takes the place of an unused one keeps nothing of it") {
  const Tensor x = leaf({3});
  const Index before = memory_stats(Device::cpu).live;
  auto tape = std::make_unique<Tape>();
  const double value = exp(exp(x)).item();
  CHECK(memory_stats(Device::cpu).live > before);
  tape = std::make_unique<Tape>();
  CHECK(memory_stats(Device::cpu).live == before);
  CHECK(tape->backward(exp(exp(x)))[x].item() == doctest::Approx(value * std::exp(3)));
}

TEST_CASE("nested tapes work with recomputation") {
  const Tensor w = leaf({3}), x = leaf({2});
  const auto slope_at = [&](const Tensor& point) {
    Tape inner;
    return inner.gradients(recompute([=] { return w * fourth_power(point); }), {point})[0];
  };
  Tape outer({.recompute_cheap = true});
  SUBCASE("a block on an inner tape") { CHECK(outer.backward(slope_at(x))[x].item() == 144); }
  SUBCASE("a tape inside a block") {
    const Gradients gradients = outer.backward(recompute([&] { return slope_at(x * 1); }));
    CHECK(gradients[x].item() == 144);
    CHECK(gradients[w].item() == 32);
  }
  SUBCASE("a leaf that a block makes") {
    CHECK(outer.backward(recompute([&] { return slope_at(x.detached().set_wants_grad()); }))[w].item() == 32);
  }
  SUBCASE("a block before an inner tape") {
    const Tensor h = recompute([&] { return x * x; });
    CHECK_ERROR(Tape().gradients(h * x, {x}), "recomputed block that began before it");
    CHECK(outer.backward(slope_at(h))[x].item() == 36 * 16 * 4);
  }
  SUBCASE("a cheap op before an inner tape") {
    const Tensor y = square(swiglu(x, w));
    const double gate = 2 / (1 + std::exp(-2));
    CHECK(outer.backward(Tape().gradients(y, {w})[0])[w].item() == doctest::Approx(2 * gate * gate));
  }
}

DEVICE_TEST_CASE("a gradient penalty through a small transformer matches fp64") {
  seed(3);
  const std::vector<Tensor> wide{normal({2, 9, 16}, {DType::fp64}), normal({48, 16}, {DType::fp64}) / 4,
                                 normal({16}, {DType::fp64})};
  const auto penalty = [](const std::vector<Tensor>& in) {
    seed(4);
    Tape inner;
    const std::vector<Tensor> qkv = split(reshape(linear(rms_norm(in[0], in[2]), in[1]), {2, 9, 6, 8}), {4, 1, 1}, 2);
    const Tensor o = attention(qkv[0], qkv[1], qkv[2], {.causal = true, .dropout = 0.25});
    const Tensor y = sum(max(log_softmax(swiglu(o, gelu(o))), -1));
    return mean(square(inner.gradients(y, {in[0]})[0]));
  };
  if (device == Device::cpu) CHECK_EQ(gradcheck(penalty, wide).failures(), std::string());

  const auto gradients_in = [&](TensorOptions options) {
    std::vector<Tensor> inputs = wide;
    for (Tensor& input : inputs) input = input.copy(options).set_wants_grad();
    Tape outer;
    return outer.gradients(penalty(inputs), inputs);
  };
  const std::vector<Tensor> expected = gradients_in({DType::fp64}), got = gradients_in({DType::fp32, device});
  for (std::size_t i = 0; i < got.size(); ++i) CHECK(testing::relative_error(got[i], expected[i]) < 1e-4);
}

DEVICE_TEST_CASE("second derivatives in bf16 are summed in fp32") {
  const Tensor x = ones({257, 1}, {DType::bf16, device}).set_wants_grad();
  const Tensor w = ones({1, 1}, x.options()).set_wants_grad();
  Tape outer;
  const Tensor slope = Tape().gradients(sum(linear(x, transpose(w))), {x})[0];
  CHECK(slope.dtype() == DType::fp32);
  CHECK(outer.backward(sum(slope))[w].item() == 257);
}
