#include "testing.h"
#include "toy_ops.h"

using namespace toy;
using Values = std::vector<double>;

TEST_CASE("infer gives shapes and dtypes from placeholders, on a device that need not exist") {
  const auto blank = [](const Shape& shape) { return Tensor::placeholder(shape, {DType::bf16, Device::cuda}); };
  ops::Matmul product{.a = blank({5, 1, 2, 3}), .b = blank({4, 3, 7}), .widen = true};
  infer(op_ref(product));
  CHECK(text(product.y) == "fp32[5, 4, 2, 7]");
  CHECK(product.y.is_placeholder());

  ops::Split pieces{.x = blank({2, 5}), .sizes = {1, 4}, .axis = 1};
  infer(op_ref(pieces));
  CHECK(text(pieces.parts.at(1)) == "bf16[2, 4]");
}

TEST_CASE("forward and vjp need no tape, and a missing cotangent counts as zero") {
  SumAndProduct op{leaf({2, 3}), leaf({5, 7})};
  const Saved saved = forward(op_ref(op));
  CHECK(op.product.dtype() == DType::fp32);
  CHECK(op.product.to_vector() == Values{10, 21});
  CHECK(vjp(saved, {{"sum", ones({2})}, {"product", ones({2})}}).at("a").to_vector() == Values{6, 8});
  CHECK(vjp(saved, {{"product", ones({2})}}).at("b").to_vector() == Values{2, 3});
  CHECK_ERROR(vjp(saved, {{"sum", ones({3})}}), "cotangent of sum_and_product's sum", "[2]");
  CHECK_ERROR(vjp(saved, {{"total", ones({2})}}), "no differentiable output \"total\"");
}

TEST_CASE("what is saved depends on the gradients wanted") {
  SumAndProduct op{leaf({2, 3}), tensor({5.0F, 7.0F})};
  const Saved saved = forward(op_ref(op));
  CHECK(saved.op.field(0).is_placeholder());
  CHECK(!saved.op.field(1).is_placeholder());
  const NamedTensors gradients = vjp(saved, {{"product", ones({2})}});
  CHECK(gradients.size() == 1);
  CHECK(gradients.at("a").to_vector() == Values{5, 7});

  Normalize frozen{tensor({1.0F, 4.0F})}, trained{leaf({1, 4})};
  CHECK(!forward(op_ref(frozen)).op.tensors(Role::aux).contains("slope"));
  CHECK(forward(op_ref(trained)).op.tensors(Role::aux).contains("slope"));
}

TEST_CASE("a held field is computed only if it was not given") {
  const Tensor x = tensor({1.0F, 4.0F});
  CHECK(call(Normalize{.x = x}).y.to_vector() == Values{0.25, 1});
  CHECK(call(Normalize{.x = x, .peak = full({}, 2)}).y.to_vector() == Values{0.5, 2});
  CHECK_ERROR(call(Normalize{.x = x, .peak = ones({2})}), "normalize: peak must have shape");
}

DEVICE_TEST_CASE("compose can be a whole op, on the tape and off it") {
  const Tensor x = leaf({2, -3}, device);
  Tape tape;
  CHECK(tape.backward(sum(call(Cube{x}).y))[x].to_vector() == Values{12, 27});

  Cube op{x};
  const Saved saved = forward(op_ref(op));
  CHECK(op.y.to_vector() == Values{8, -27});
  CHECK(vjp(saved, {{"y", full({2}, 2, x.options())}}).at("x").to_vector() == Values{24, 54});
}

TEST_CASE("no gradient flows through the constant fields of a composed op") {
  const Tensor w = leaf({3});
  Tape tape;
  const Masked op = call(Masked{w, w});
  CHECK(tape.backward(op.y + op.copy)[w].item() == 3);
}

TEST_CASE("a composed op keeps its held values and its random numbers in backward") {
  const Tensor x = ones({64}).set_wants_grad();
  Tape tape;
  const Tensor y = call(Noisy{x}).y;  // 4 x or 0, with the gain held at 2
  CHECK(tape.backward(sum(y))[x].to_vector() == y.to_vector());
  CHECK(max(y).item() == 4);
}

TEST_CASE("an in-place op never sees its own writes, and cannot save what it overwrites") {
  const Tensor x = tensor({1.0, 2.0});
  CHECK(call(AddReversed{x, x}).y.to_vector() == Values{3, 3});
  Tape tape;
  const Tensor y = call(AddReversed{clone(leaf({1, 2})), ones({2})}).y;
  CHECK_ERROR(tape.backward(sum(y)), "saved x, but add_reversed_");
}

GPU_TEST_CASE("an op with no kernel for the GPU is an error there") {
  const Tensor x = ones({2}, {.device = Device::cuda});
  CHECK_ERROR(call(SumAndProduct{x, x}), "sum_and_product: no kernel", "cuda");
}

TEST_CASE("a kernel can be replaced for a scope") {
  const Tensor x = ones({1});
  {
    const auto replaced = replace_kernel<SumAndProduct>(Device::cpu, Pass::forward, [](SumAndProduct& op) {
      op.cpu();
      op.sum.row(0)[0] += 10;
    });
    CHECK(call(SumAndProduct{x, x}).sum.item() == 12);
  }
  CHECK(call(SumAndProduct{x, x}).sum.item() == 2);
}

TEST_CASE("a VJP that gives a wrong shape, a wrong dtype or nothing is an error") {
  const auto backward_with = [](const Tensor& gradient) {
    const auto replaced =
        replace_kernel<SumAndProduct>(Device::cpu, Pass::vjp, [&](SumAndProduct& op) { op.a.grad = gradient; });
    Tape tape;
    tape.backward(sum(call(SumAndProduct{leaf({1, 2}), ones({2})}).sum));
  };
  CHECK_ERROR(backward_with(ones({3})),
              "backward: sum_and_product (dispatch_test.cpp:", "gradient of a must have shape [2]");
  CHECK_ERROR(backward_with(ones({2}, {DType::bf16})), "gradient of a must be fp32");
  CHECK_ERROR(backward_with({}), "no gradient for a");
}

TEST_CASE("a mutated input is written back through its strides and its dtype") {
  const Tensor x = zeros({2, 2}, {DType::bf16});
  call(Increment{x.narrowed(1, 1, 1)});
  CHECK(x.to_vector() == Values{0, 1, 0, 1});
  CHECK_ERROR(call(Increment{zeros({1}).expanded({2})}), "increment: cannot overwrite x");
}

TEST_CASE("an observer sees each forward, VJP and finished leaf, under its name") {
  struct Log : Observer {
    std::vector<std::string> lines;
    void after(const OpEvent& e) override {
      if (e.depth == 0) lines.push_back(text(e.pass, ' ', e.op.def().name, ' ', e.scope));
    }
    void gradient_ready(const Tensor& leaf, const Tensor& gradient) override {
      lines.push_back(text("ready ", leaf.item(), ' ', (gradient * 1).item()));
    }
  } log;
  const Tensor a = leaf({0}), b = leaf({5});
  const ObserverScope observing(log);
  Tape tape;
  const Tensor h = exp(a);
  Tensor y;
  {
    const NameScope layers("layers"), third("3");
    y = h * b;
  }
  tape.backward(y);
  CHECK(log.lines == std::vector<std::string>{"forward exp ", "forward multiply layers.3", "vjp multiply layers.3",
                                              "ready 5 1", "vjp exp ", "ready 0 5"});
}

DEVICE_TEST_CASE("debug mode names the first op to make a NaN") {
  const Tensor x = leaf({0, 1}, device);
  set_debug_mode(true);
  CHECK_ERROR(exp(log(x - 1)), "log: y holds NaN", "dispatch_test.cpp:");
  {
    const NameScope scope("head");
    Tape tape;
    CHECK_ERROR(tape.backward(sum(sqrt(x) * 0)), "backward: sqrt", "gradient of x in head holds NaN");
  }
  set_debug_mode(false);
}
