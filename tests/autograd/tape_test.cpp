#include <pthread.h>

#include <thread>

#include "testing.h"
#include "toy_ops.h"

using namespace toy;
using Values = std::vector<double>;

DEVICE_TEST_CASE("contributions add up, and no VJP overwrites a cotangent that another still needs") {
  const Tensor a = leaf({1, 2}, device), b = leaf({3, 4}, device), seed = tensor({1.0F, 10.0F}, device);
  Tape tape;
  const Tensor y = scale_(a * a, 2) + scale_(clone(b), 3) + a;
  const Gradients gradients = tape.backward({{y, seed}});
  CHECK(gradients[a].to_vector() == Values{5, 90});
  CHECK(gradients[b].to_vector() == Values{3, 30});
  CHECK(seed.to_vector() == Values{1, 10});
}

DEVICE_TEST_CASE("a VJP takes its cotangent's buffer only from a sole owner") {
  const Tensor x = leaf({1, 2}, device);
  const auto reuses = [&](bool keep_seed) {
    Tape tape;
    std::vector<Seed> seeds{{scale_(clone(x), 3), ones({2}, x.options())}};
    const void* address = seeds[0].cotangent.address();
    const Tensor kept = keep_seed ? seeds[0].cotangent.detached() : Tensor();
    const Tensor gradient = tape.backward(std::move(seeds))[x];
    CHECK(gradient.to_vector() == Values{3, 3});
    return gradient.address() == address;
  };
  CHECK(reuses(false));
  CHECK(!reuses(true));

  Tape tape;  // the cotangent of a sum is one expanded element
  CHECK(tape.backward(sum(scale_(clone(x), 3)))[x].to_vector() == Values{3, 3});
}

DEVICE_TEST_CASE("gradients are dense, at least fp32 and unshared") {
  const Tensor a = ones({3}, {DType::bf16, device}).set_wants_grad(), b = leaf({1, 2, 3}, device),
               c = leaf({1, 2, 3}, device);
  Tape tape;
  const Gradients gradients = tape.backward(sum(a + b + c));
  CHECK(gradients[a].dtype() == DType::fp32);
  fill(gradients[b], 7);
  CHECK(gradients[c].to_vector() == Values{1, 1, 1});
}

DEVICE_TEST_CASE("bf16 contributions are summed in fp32, within a tape and across tapes") {
  const Tensor x = ones({9}, {DType::bf16, device}).set_wants_grad();
  Gradients total;
  for (int batch = 0; batch < 3; ++batch) {
    Tape tape;
    const Tensor h = x * 1;
    Tensor y = h;
    for (int i = 1; i < 384; ++i) y = y + h + x;  // a bf16 running sum would stop at 256
    tape.backward(sum(y), total);
  }
  CHECK(total[x].to_vector() == Values(9, 3 * (384 + 383)));
}

DEVICE_TEST_CASE("backward starts from several outputs, and returns a watched intermediate's gradient") {
  const Tensor x = leaf({1, 2}, device), one = ones({2}, x.options());
  Tape tape;
  const Tensor h = x * 3, y = h * h;
  tape.watch(h);
  const Gradients gradients = tape.backward({{y, one}, {h, one}, {x, one}});
  CHECK(gradients[h].to_vector() == Values{7, 13});
  CHECK(gradients[x].to_vector() == Values{22, 40});
}

TEST_CASE("stop_gradient, Untaped, frozen tensors and finished tapes all give constants") {
  const Tensor x = leaf({3}), frozen = leaf({2}).set_wants_grad(false);
  Tensor earlier, unrecorded;
  {
    const Tape tape;
    earlier = x * x;
  }
  Tape tape;
  {
    const Untaped untaped;
    unrecorded = x * x;
  }
  const Gradients gradients = tape.backward(x * stop_gradient(x) + x * frozen + earlier + unrecorded);
  CHECK(gradients[x].item() == 5);
  CHECK(gradients.size() == 1);
}

TEST_CASE("an unreached tensor can be told from one whose gradient is zero") {
  const Tensor zeroed = leaf({1}), unreached = leaf({1});
  Tape tape;
  exp(unreached);
  const Gradients gradients = tape.backward(zeroed * 0);
  CHECK(gradients[zeroed].item() == 0);
  CHECK(!gradients.contains(unreached));
  CHECK_ERROR(gradients[unreached], "does not depend on it");
}

TEST_CASE("a tape is used once, and only for its own results") {
  const Tensor x = leaf({1, 2});
  const Tensor untaped = sum(x);
  Tensor dead;
  {
    const Tape tape;
    dead = sum(x);
  }
  Tape tape;
  const Tensor loss = sum(x * x);
  CHECK_ERROR(tape.backward(dead), "another tape");
  CHECK_ERROR(tape.backward(untaped), "outside this tape");
  CHECK_ERROR(tape.backward(x * x), "one element");
  CHECK_ERROR(tape.backward({{loss, ones({2})}}), "cotangent", "shape []");
  {
    const Untaped suspended;
    Tape inner;
    CHECK_ERROR(inner.backward(loss), "another tape");
    CHECK_ERROR(loss * 2, "multiply: a was computed on an enclosing tape");
  }
  CHECK(tape.backward(loss)[x].to_vector() == Values{2, 4});
  CHECK_ERROR(tape.backward(loss), "has been used");
}

TEST_CASE("nothing that would lose a gradient passes in silence") {
  const Tensor w = leaf({1, 2}), buffer = zeros({2});
  Tape tape;
  const Tensor h = w * 2;
  for (const Tensor& tracked : {w, h}) {
    CHECK_ERROR(tracked.reshaped({2, 1}), "gradient would be lost");
    CHECK_ERROR(tracked.dense(), "gradient would be lost");
    CHECK_ERROR(tracked.copy(), "gradient would be lost");
    CHECK_ERROR(assign(buffer, tracked), "assign", "gradient would be lost");
  }
  assign(buffer, h.detached());
  CHECK(buffer.to_vector() == h.to_vector());
}

DEVICE_TEST_CASE("the gradient of a bf16 leaf is not rounded on its way through a product or a view") {
  const Tensor x = ones({257, 1}, {DType::bf16, device}), w = ones({1, 1}, x.options()).set_wants_grad();
  const std::function<Tensor()> spellings[] = {
      [&] { return matmul(x, w); }, [&] { return matmul(x, transpose(w)); }, [&] { return x * reshape(w, {1}); },
      [&] { return linear(x, slice(w, 0, 0, 1)); }, [&] { return linear(x, split(w, {1, 0}, 0)[0]); }};
  for (const auto& product : spellings) {
    Tape tape;
    CHECK(tape.backward(sum(product()))[w].item() == 257);
  }
}

TEST_CASE("tapes may end in any order, and on any thread") {
  const Tensor x = leaf({3});
  auto tape = std::make_unique<Tape>();
  tape = std::make_unique<Tape>();
  CHECK(tape->backward(x * x)[x].item() == 6);
  tape = std::make_unique<Tape>();
  std::jthread([&] { tape.reset(); }).join();
  CHECK((x * x).item() == 9);
}

TEST_CASE("overwriting a saved tensor is an error that names the reader and the writer") {
  const auto backward_after = [](const std::function<void(const Tensor&)>& write) {
    const Tensor x = leaf({1, 2}), w = leaf({3, 4});
    Tape tape;
    const Tensor loss = sum(rms_norm(x, w));
    write(w);
    tape.backward(loss);
  };
  const std::string reader = "backward: rms_norm (tape_test.cpp:";
  CHECK_ERROR(backward_after([](const Tensor& w) { fill(w.detached().narrowed(0, 1, 1), 0); }), reader,
              "saved weight, but fill (tape_test.cpp:");
  CHECK_ERROR(backward_after([](const Tensor& w) { call(Increment{w}); }), reader, "but increment (");
  CHECK_ERROR(backward_after([](const Tensor& w) { *w.mutable_data<float>() = 0; }), reader, "but mutable_data (");
  CHECK_ERROR(backward_after([](const Tensor& w) { scale_(stop_gradient(w), 2); }), reader, "but scale_ (");
}

DEVICE_TEST_CASE("an in-place op is differentiable, and each misuse is an error") {
  const Tensor x = leaf({1, 2, 3, 4}, device);
  Tape tape;
  CHECK_ERROR(scale_(x, 2), "scale_: cannot work in place on x");
  CHECK_ERROR(scale_(slice(reshape(x, {2, 2}), 0, 0, 1), 2), "or a view of one");
  CHECK_ERROR(scale_(broadcast_to(sum(x), {3}), 2), "overlap");
  CHECK(x.to_vector() == Values{1, 2, 3, 4});

  const Tensor h = x * 5, view = reshape(h, {2, 2});
  CHECK(scale_(view, 2).is(view));
  CHECK_ERROR(sum(h), "sum: x was overwritten by scale_ (tape_test.cpp:");
  CHECK(tape.backward(sum(view))[x].to_vector() == Values(4, 10));
}

TEST_CASE("a throw in a VJP leaks nothing") {
  const Tensor x = leaf({1, 2});
  const Index before = memory_stats(Device::cpu).live;
  const auto replaced = replace_kernel<ops::Exp>(Device::cpu, Pass::vjp, [](ops::Exp& /*op*/) { fail("broken"); });
  Tape tape;
  CHECK_ERROR(tape.backward(sum(tanh(exp(tanh(x))))), "backward: exp", "broken");
  CHECK(memory_stats(Device::cpu).live == before);
}

TEST_CASE("a chain of a million ops is differentiated, or dropped, on a 256 KiB stack") {
  const auto chains = [](void* result) -> void* {
    const Tensor x = leaf({1});
    for (const bool differentiate : {true, false}) {
      Tape tape;
      Tensor y = x;
      for (int i = 0; i < 1'000'000; ++i) y = relu(y);
      if (differentiate) *static_cast<double*>(result) = tape.backward(y)[x].item();
    }
    return nullptr;
  };
  const Index before = memory_stats(Device::cpu).live;
  double gradient = 0;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  REQUIRE(pthread_attr_setstacksize(&attributes, 256 << 10) == 0);
  pthread_t thread{};
  REQUIRE(pthread_create(&thread, &attributes, chains, &gradient) == 0);
  pthread_join(thread, nullptr);
  pthread_attr_destroy(&attributes);
  CHECK(gradient == 1);
  CHECK(memory_stats(Device::cpu).live == before);
}
