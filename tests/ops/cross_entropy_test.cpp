#include <pullback/autograd/tape.h>
#include <pullback/core/graph.h>
#include <pullback/ops/cross_entropy.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/random.h>

#include <cmath>

#include "testing.h"

using namespace pb;
using testing::relative_error;

DEVICE_TEST_CASE("cross_entropy is the mean over the rows that count") {
  const float log3 = std::log(3.0F);
  const Tensor logits = tensor(std::array{0.0F, log3, NAN, 1.0F, 5.0F, 5.0F}, {3, 2}, device).set_wants_grad();
  Tape tape;
  const Tensor loss = cross_entropy(logits, tensor({0, -100, 1}, device));
  CHECK(loss.item() == doctest::Approx((std::log(4) + std::log(2)) / 2).epsilon(1e-6));
  const Tensor expected = tensor(std::array{-0.375, 0.375, 0.0, 0.0, 0.25, -0.25}, {3, 2});
  CHECK(relative_error(tape.backward(loss)[logits], expected) < 1e-6);
}

DEVICE_TEST_CASE("cross_entropy is finite at logits of 1e4 and -inf") {
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    const Tensor logits = tensor({-HUGE_VAL, 1e4, -1e4, 1e4}).copy({dtype, device}).set_wants_grad();
    const auto target = [&](double index) { return full({}, index, {DType::int32, device}); };
    CHECK(cross_entropy(logits, target(1)).item() == doctest::Approx(std::log(2)).epsilon(1e-6));
    Tape tape;
    const Tensor loss = cross_entropy(logits, target(2));
    CHECK(loss.dtype() == DType::fp32);
    CHECK(loss.item() == doctest::Approx(2 * logits.to_vector()[1] + std::log(2)).epsilon(1e-6));
    CHECK(relative_error(tape.backward(loss)[logits], tensor({0.0, 0.5, -1.0, 0.5})) < 1e-6);
  }
}

DEVICE_TEST_CASE("with every target ignored, the loss and its gradients are zero") {
  const Tensor x = ones({2, 8}, {DType::bf16, device}).set_wants_grad(), weight = x.copy().set_wants_grad();
  const Tensor targets = tensor({0, 0}, device);
  Tape tape;
  const Tensor plain = cross_entropy(x, targets, 0), fused = linear_cross_entropy(x, weight, targets, 0);
  const Tensor one = ones({}, plain.options());
  const Gradients gradients = tape.backward({{plain, one}, {fused, one}});
  for (const Tensor& result : {plain, fused, gradients[x], gradients[weight]})
    CHECK(result.to_vector() == std::vector(result.numel(), 0.0));
}

DEVICE_TEST_CASE("a target out of range is an error that leaves the device usable") {
  const Tensor x = ones({2, 4}, {DType::fp32, device}).set_wants_grad(), weight = ones({4, 4}, x.options());
  const auto step = [&](bool fused, int target) {
    const Tensor targets = tensor({0, target}, device);
    Tape tape;
    const Tensor loss = fused ? linear_cross_entropy(x, weight, targets) : cross_entropy(x, targets);
    tape.backward(loss);
    return loss.item();
  };
  for (const bool fused : {false, true}) {
    CHECK_ERROR(step(fused, 4), "cross_entropy", "targets holds 4", "[0, 4)");
    CHECK_ERROR(step(fused, INT32_MIN), "cross_entropy", "targets holds -2147483648");
    CHECK(step(fused, 3) == doctest::Approx(std::log(4)));
  }
}

// The CPU takes these rows in two chunks; the op's large samples do that for the GPU.
TEST_CASE("linear_cross_entropy over several chunks equals linear, then cross_entropy") {
  const Index rows = 600, classes = 60001;
  const Tensor x = normal({rows, 4}).set_wants_grad(), weight = normal({classes, 4}).set_wants_grad();
  std::vector<int> values(rows);
  for (int i = 0; i < rows; ++i) values[i] = i % 7 == 0 ? -100 : 100 * i;
  const Tensor targets = tensor(values, {rows});
  const auto run = [&](bool fused) {
    Tape tape;
    const Tensor loss = fused ? linear_cross_entropy(x, weight, targets) : cross_entropy(linear(x, weight), targets);
    const Gradients gradients = tape.backward({{loss, full({}, -2.5)}});
    return std::array{loss, gradients[x], gradients[weight]};
  };
  const auto got = run(true), expected = run(false);
  for (std::size_t i = 0; i < got.size(); ++i) CHECK(relative_error(got[i], expected[i]) < 1e-5);
}

GPU_TEST_CASE("one graph of linear_cross_entropy serves any number of rows that count") {
  const TensorOptions bf16{DType::bf16, Device::cuda};
  const Tensor x = normal({700, 264}, bf16).set_wants_grad(),
               weight = normal({5003, 264}, bf16, 0, 0.1).set_wants_grad();
  const Tensor targets = zeros({700}, {DType::int32, Device::cuda});
  const auto step = [&](const Tensor& input, const Tensor& table) {
    Tape tape;
    const Tensor loss = linear_cross_entropy(input, table, targets);
    const Gradients gradients = tape.backward(loss);
    return std::array{loss.detached(), gradients[input], gradients[table]};
  };
  std::array got = step(x, weight);
  const Graph graph([&] { got = step(x, weight); });
  const auto widened = [](const Tensor& t) { return t.detached().copy(t.options(DType::fp32)).set_wants_grad(); };
  for (const int period : {1, 100, 2}) {
    std::vector<int> values(700);
    for (int i = 0; i < 700; ++i) values[i] = i % period == 0 ? 7 * i : -100;
    assign(targets, tensor(values, {700}, Device::cuda));
    graph.replay();
    const std::array expected = step(widened(x), widened(weight));
    for (std::size_t i = 0; i < got.size(); ++i) CHECK(relative_error(got[i], expected[i]) < (i == 0 ? 1e-5 : 1e-2));
  }
}

DEVICE_TEST_CASE("linear_cross_entropy prepares only the gradients that are wanted") {
  const Tensor x = ones({2, 8}, {DType::fp32, device}).set_wants_grad(), weight = ones({4096, 8}, x.options());
  const Tensor targets = tensor({0, 1}, device);
  const Tape tape;
  const Index before = memory_stats(device).live;
  const Tensor loss = linear_cross_entropy(x, weight, targets);
  CHECK(memory_stats(device).live - before < weight.bytes() / 8);
}

DEVICE_TEST_CASE("cross_entropy weighs classes, smooths labels and gives each row's loss") {
  const double log3 = std::log(3), quarter = std::log(4), rest = quarter - log3;  // -log p of the first row
  const Tensor logits = tensor(std::array{0.0, log3, double{NAN}, 1.0}, {2, 2}).copy({DType::fp32, device});
  const Tensor targets = tensor({0, -100}, device), weight = tensor({2.0F, 6.0F}, device);
  const auto near = [&](const CrossEntropyOptions& options, const Tensor& expected) {
    return relative_error(cross_entropy(logits, targets, options), expected) < 1e-6;
  };
  CHECK(near({.reduction = LossReduction::none}, tensor({quarter, 0.0})));
  CHECK(near({.weight = weight, .reduction = LossReduction::sum}, full({}, 2 * quarter)));
  CHECK(near({.weight = weight}, full({}, quarter)));
  CHECK(near({.weight = weight, .label_smoothing = 0.5}, full({}, (quarter + (2 * quarter + 6 * rest) / 4) / 2)));
}

TEST_CASE("the passes of cross_entropy that are made of ops equal its CPU kernels") {
  const Tensor logits = normal({2, 3, 5}, {DType::fp64}).set_wants_grad(), weight = uniform({5}, {DType::fp64}, 1, 3);
  const Tensor targets = tensor(std::array{4, -100, 0, 2, 2, 1}, {2, 3});
  for (const LossReduction reduction : {LossReduction::mean, LossReduction::sum, LossReduction::none}) {
    Tape tape;
    ops::CrossEntropy op = call(ops::CrossEntropy{logits, targets, -100, weight, 0.2, reduction});
    const Tensor loss = op.loss, cotangent = normal(loss.shape(), loss.options());
    const Tensor gradient = tape.backward({{loss, cotangent}})[logits];
    op.forward();
    op.loss.grad = cotangent;
    op.vjp();
    CHECK(relative_error(op.loss, loss) < 1e-14);
    CHECK(relative_error(op.logits.grad, gradient) < 1e-14);
  }
}
