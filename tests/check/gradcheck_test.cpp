#include <pullback/autograd/dispatch.h>
#include <pullback/autograd/stop_gradient.h>
#include <pullback/check/check.h>
#include <pullback/check/gradcheck.h>
#include <pullback/core/generator.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/norm.h>
#include <pullback/ops/random.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/unary.h>

#include <cmath>

#include "testing.h"

using namespace pb;

namespace {

Tensor noise(const Shape& shape, TensorOptions options = {DType::fp64}) {
  seed(static_cast<std::uint64_t>(shape.numel()));
  return normal(shape, options);
}

/// y = x * stop_gradient(x), fused.
struct HalfSquare {
  In<"N"> x;
  Out<"N"> y{};
  Aux<"N", held> factor{};
  PB_OP("half_square", x, y, factor);

  void forward() {
    if (!factor.given()) assign(factor, x);
    assign(y, x * factor);
  }
  void vjp() { x.grad = y.grad * factor; }
  static void samples(Samples& s) { s.test("N=5"); }
};

/// The same VJP, with nothing held: what plain finite differences make of it.
struct Unheld {
  In<"N", saved> x;
  Out<"N"> y{};
  PB_OP("unheld", x, y);

  void forward() { assign(y, x * x); }
  void vjp() { x.grad = y.grad * x; }
  static void samples(Samples& s) { s.test("N=5"); }
};

struct Composed {
  In<"N"> x;
  Out<"N"> y{};
  PB_OP("composed", x, y);

  void compose() { y = x * stop_gradient(exp(x)) + call(HalfSquare{.x = x}).y; }
  static void samples(Samples& s) { s.test("N=9"); }
};

/// Needs as many offsets as x has elements, and does not check that there are.
struct Careless {
  In<"N"> x;
  In<"M", constant> offsets;
  Out<"N"> y{};
  PB_OP("careless", x, offsets, y);

  void cpu() {
    for (Index i = 0; i < x.numel(); ++i) y.data<double>()[i] = i < offsets.numel() ? x.data<double>()[i] : NAN;
  }
  void vjp() { x.grad = y.grad; }
  static void samples(Samples& s) { s.test("N=4 M=4"); }
};

struct Unchecked {
  In<"N"> x;
  Out<"N"> y{};
  PB_OP("unchecked", x, y);

  void compose() { y = x * 2; }
  static void samples(Samples& s) {
    s.no_gradcheck("it says so");
    s.test("N=4");
  }
};

/// y = x^2, with a VJP that is right but hides how it varies with x.
struct HiddenCurvature {
  In<"N", saved> x;
  Out<"N"> y{};
  PB_OP("hidden_curvature", x, y);

  void forward() { assign(y, x * x); }
  void vjp() { x.grad = 2 * x.detached() * y.grad; }
  static void samples(Samples& s) { s.test("N=4"); }
};

bool mentions(const Report& report, const std::string& words) {
  return report.failures().find(words) != std::string::npos;
}

}  // namespace

TEST_CASE("gradcheck holds stop-gradient values and random numbers, inside ops too") {
  CHECK(mentions(check_op(op_def<Unheld>(), {.device = Device::cpu}), "gradcheck"));
  for (const OpDef* op : {&op_def<HalfSquare>(), &op_def<Composed>()}) {
    const Report report = check_op(*op, {.device = Device::cpu});
    CHECK_EQ(report.failures(), std::string());
    CHECK(std::ranges::count(report.findings, Check::gradcheck, &Finding::check) == 1);
    CHECK(report.count(Status::skip) == 0);
  }
  const auto f = [](const Tensor& x) { return dropout(x * stop_gradient(x), 0.5) + stop_gradient(tanh(x)) * x; };
  CHECK(gradcheck(f, {noise({7})}).passed());
}

TEST_CASE("a wrong second derivative is found") {
  const Report report = check_op(op_def<HiddenCurvature>(), {.device = Device::cpu});
  CHECK(report.count(Status::fail) == 1);
  CHECK(mentions(report, "hidden_curvature: second_order"));
  CHECK(mentions(report, "in.x: relative error"));
}

TEST_CASE("an op that cannot be gradchecked is skipped with its reason") {
  const Report report = check_op(op_def<Unchecked>(), {.device = Device::cpu});
  const auto found = std::ranges::find(report.findings, Check::gradcheck, &Finding::check);
  REQUIRE((found != report.findings.end()));
  CHECK(found->status == Status::skip);
  CHECK(found->detail == "it says so");
}

TEST_CASE("a shape that an op accepts but cannot handle is found") {
  CHECK(mentions(check_op(op_def<Careless>(), {.device = Device::cpu}), "the op accepted offsets[3], x[4]"));
}

TEST_CASE("gradcheck takes tensors one by one, as a list, or captured, and leaves them as they were") {
  const Tensor a = noise({3, 4}), b = noise({4, 2}), before = a.copy();
  const auto one_by_one = [](const Tensor& x, const Tensor& y) { return tanh(matmul(x, y)); };
  const auto as_list = [](const std::vector<Tensor>& in) { return std::vector{in[0] * 2, exp(in[1])}; };
  CHECK(gradcheck(one_by_one, {a, b}).count(Status::pass) == 2);
  CHECK(gradcheck(as_list, {a, b}).count(Status::pass) == 2);
  CHECK(testing::identical(a, before));
  CHECK(!a.wants_grad());

  b.set_wants_grad();
  const Report report = gradcheck([&] { return matmul(a, b); }, NamedTensors{{"input", a}, {"weight", b}});
  CHECK(report.passed());
  REQUIRE(report.findings.size() == 1);
  CHECK(report.findings[0].tensor == "grad.weight");
  CHECK(b.wants_grad());

  const auto identity = [](const Tensor& x) { return x; };
  CHECK_ERROR(gradcheck(identity, {ones({2})}), "input 0 must be fp64 on the CPU");
  CHECK_ERROR(gradcheck(identity, {a, b}), "takes 1 tensors", "2 inputs");
}

TEST_CASE("gradcheck notices a gradient that never reaches the tape") {
  const auto detached = [](const Tensor& x) { return x.detached().copy(); };
  CHECK(mentions(gradcheck(detached, {noise({3})}), "is 0, but finite differences"));
}

TEST_CASE("gradcheck passes kinks, and gradients that vanish") {
  const Tensor near_zero = noise({1000});
  fill(near_zero.narrowed(0, 5, 1), 1e-7);
  const auto kinked = [](const Tensor& x) { return relu(x); };
  const auto flat = [](const Tensor& x) { return exp(x) * exp(-x); };
  CHECK_EQ(gradcheck(kinked, {near_zero}).failures(), std::string());
  CHECK_EQ(gradcheck(flat, {noise({50})}).failures(), std::string());
}

TEST_CASE("gradcheck names one wrong element among 30,000, in few runs") {
  int runs = 0;
  const auto f = [&](const Tensor& x) { return ++runs, call(HalfSquare{.x = x}).y; };
  const Tensor x = noise({30'000});
  CHECK(gradcheck(f, {x}).passed());
  CHECK(runs <= 12);
  const auto wrong = replace_kernel<HalfSquare>(Device::cpu, Pass::vjp, [](HalfSquare& op) {
    op.vjp();
    op.x.grad.data<double>()[12'345] += 0.01;
  });
  CHECK(mentions(gradcheck(f, {x}), "worst element [12345]"));
  CHECK(runs < 250);
}

DEVICE_TEST_CASE("compare holds a fused op to its plain form") {
  const auto fused = [](const Tensor& x, const Tensor& w) { return rms_norm(x, w, 0.1); };
  const auto plain = [](double eps) {
    return [eps](const Tensor& x, const Tensor& w) { return x * rsqrt(mean(x * x, -1, true) + eps) * w; };
  };
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    const CheckedInputs inputs{noise({9, 64}, {dtype, device}), noise({64}, {dtype, device})};
    const Report report = compare(fused, plain(0.1), inputs);
    CHECK_EQ(report.failures(), std::string());
    CHECK(report.count(Status::pass) == 3);
    CHECK(compare(fused, plain(0.3), inputs).count(Status::fail) == 3);
    CHECK(compare(fused, plain(0.3), inputs, {.tolerance = 0.5}).passed());

    const auto cut = [&](const Tensor& x, const Tensor& w) { return fused(x, stop_gradient(w)); };
    const Report lost = compare(cut, plain(0.1), inputs);
    CHECK(lost.count(Status::fail) == 1);
    CHECK(mentions(lost, "grad.1"));
  }
}
