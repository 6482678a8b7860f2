#include "testing.h"
#include "toy_ops.h"

using namespace toy;

namespace {

using Wrap = std::function<Tensor(std::function<Tensor()>)>;

struct Result {
  std::vector<Tensor> gradients;
  Index kept_bytes;
  std::uint64_t draws;
};

/// Four residual LoRA layers with dropout, on a frozen input and a frozen base.
Result run_model(Device device, TapeOptions options, const Wrap& layer, const Wrap& pair) {
  seed(3);
  const TensorOptions bf16{DType::bf16, device};
  const Tensor input = normal({64, 32}, bf16), base = normal({32, 32}, bf16, 0, 0.2);
  const Tensor gain = ones({32}, bf16).set_wants_grad(), a = normal({4, 32}, bf16, 0, 0.2).set_wants_grad(),
               b = normal({32, 4}, bf16, 0, 0.2).set_wants_grad();
  const auto apply = [&](const Tensor& h) {
    return layer([&, h] {
      const Tensor n = rms_norm(h, gain);
      return h + swiglu(linear(n, base), linear(dropout(linear(reshape(n, {-1, 32}), a), 0.25), b));
    });
  };

  const Index before = memory_stats(device).live;
  Tape tape(options);
  Tensor h = input;
  for (int i = 0; i < 2; ++i) h = pair([&, h] { return apply(apply(h)); });
  const Tensor loss = mean(square(h));
  const Index kept = memory_stats(device).live - before;
  const Gradients gradients = tape.backward(loss);
  return {{gradients[gain], gradients[a], gradients[b]}, kept, generator().draws};
}

}  // namespace

DEVICE_TEST_CASE("recomputation keeps less, and changes no bit of any gradient") {
  const Wrap plain = [](const std::function<Tensor()>& f) { return f(); };
  const Wrap again = [](const std::function<Tensor()>& f) { return recompute(f); };
  const Result expected = run_model(device, {}, plain, plain);
  const auto same_but_smaller = [&](const Result& got, double share) {
    for (std::size_t i = 0; i < got.gradients.size(); ++i)
      CHECK(testing::identical(got.gradients[i], expected.gradients[i]));
    CHECK(got.draws == expected.draws);
    CHECK(static_cast<double>(got.kept_bytes) < share * static_cast<double>(expected.kept_bytes));
  };
  same_but_smaller(run_model(device, {}, again, plain), 0.3);
  same_but_smaller(run_model(device, {}, again, again), 0.2);
  same_but_smaller(run_model(device, {.recompute_cheap = true}, plain, plain), 0.8);
  same_but_smaller(run_model(device, {.recompute_cheap = true}, again, plain), 0.3);
}

TEST_CASE("a block may have several outputs, some unused, and may pass an input through") {
  const Tensor x = leaf({2}), w = leaf({3}), unused = leaf({4});
  Tape tape;
  const Tensor h = x * x;
  const std::vector<Tensor> outputs = recompute_all([=] { return std::vector{h * w, h * unused, h}; });
  recompute([=] { return exp(unused); });
  const Gradients gradients = tape.backward(outputs[0] + outputs[2]);
  CHECK(gradients[x].item() == 16);
  CHECK(gradients[w].item() == 4);
  CHECK(!gradients.contains(unused));
}

TEST_CASE("a block that would not repeat itself is an error") {
  const Tensor x = leaf({2}), shift = ones({1});
  {
    Tape tape;
    const Tensor y = recompute([=] { return x * exp(shift); });
    fill(shift, 2);
    CHECK_ERROR(tape.backward(y), "backward: exp (recompute_test.cpp:", "must read x again, but fill (");
  }
  Tape tape;
  bool first = true;
  const Tensor y = recompute([&] { return std::exchange(first, false) ? exp(x) : log(x); });
  CHECK_ERROR(tape.backward(y), "recompute (recompute_test.cpp:", "other ops");
}

TEST_CASE("a block whose constants or attributes change before backward is an error") {
  const Tensor x = leaf({2}), table = tensor({2.0F, 3.0F});
  Tensor factor;
  double number = 0;
  const auto backward_after = [&](const std::function<void()>& change) {
    factor = table.narrowed(0, 0, 1);
    Tape tape;
    const Tensor y = recompute([&] { return x * factor * number; });
    change();
    tape.backward(y);
  };
  backward_after([] {});
  CHECK_ERROR(backward_after([&] { factor = table.narrowed(0, 1, 1); }), "on other tensors");
  CHECK_ERROR(backward_after([&] { factor = ones({1}); }), "on other tensors");
  CHECK_ERROR(backward_after([&] { number = 5; }), "other ops");
}

TEST_CASE("a cheap output is not recomputed from an input that has changed") {
  const Tensor x = ones({1, 2}), gain = leaf({1, 2}), w = ones({3, 2}).set_wants_grad();
  Tape tape({.recompute_cheap = true});
  const Tensor loss = sum(linear(rms_norm(x, gain), w));
  fill(x, 5);
  CHECK_ERROR(tape.backward(loss), "rms_norm", "saved x, but fill");
}
