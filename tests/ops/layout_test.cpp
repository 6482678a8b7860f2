#include <pullback/autograd/observer.h>
#include <pullback/check/draw.h>
#include <pullback/nn/communicator.h>
#include <pullback/pullback.h>

#include "testing.h"

using namespace pb;
using Values = std::vector<double>;

DEVICE_TEST_CASE("views, concat, split and pad put each element in its place") {
  const Tensor x = reshape(tensor({0, 1, 2, 3, 4, 5}, device), {2, -1});
  CHECK(transpose(x).to_vector() == Values{0, 3, 1, 4, 2, 5});
  CHECK(text(permute(unsqueeze(x, -1), {1, 2, 0})) == "int32[3, 1, 2]");
  CHECK(squeeze(slice(x, 0, -1, 99), 0).to_vector() == Values{3, 4, 5});
  CHECK(slice(x, 1, 0, 3, 2).to_vector() == Values{0, 2, 3, 5});
  CHECK(broadcast_to(slice(x, 1, 1, 2), {2, 2}).to_vector() == Values{1, 1, 4, 4});
  CHECK(pad(x, 1, 1, 0, 9).to_vector() == Values{9, 0, 1, 2, 9, 3, 4, 5});

  const std::vector<Tensor> parts = split(x, {1, 2}, 1);
  CHECK(&parts[1].storage() == &x.storage());
  CHECK(concat({parts[1], parts[0]}, 1).to_vector() == Values{1, 2, 0, 4, 5, 3});
  CHECK_ERROR(squeeze(x, 0), "squeeze", "must have size 1");
  CHECK_ERROR(transpose(x, 0, 2), "transpose: axis 2");
}

DEVICE_TEST_CASE("elementwise results keep a permuted layout that their operands share") {
  const auto channels_last = [&] { return permute(normal({3, 5, 7, 12}, {.device = device}), {0, 3, 1, 2}); };
  const Tensor x = channels_last(), z = channels_last(), scale = normal({12, 1, 1}, {.device = device});
  using Function = Tensor (*)(const Tensor&, const Tensor&, const Tensor&);
  const std::vector<Function> functions{
      [](const Tensor& a, const Tensor& b, const Tensor& c) { return relu(c * a + b); },
      [](const Tensor& a, const Tensor& b, const Tensor& c) { return where(a < b, clamp(a, 0, 1), c); },
      [](const Tensor& a, const Tensor& b, const Tensor& c) { return to(a - broadcast_to(c, b.shape()), DType::bf16); },
      [](const Tensor& a, const Tensor& /*b*/, const Tensor& /*c*/) { return a > 0; }};
  for (const Function f : functions) {
    const Tensor y = f(x, z, scale);
    CHECK(y.strides() == x.strides());
    CHECK(y.to_vector() == f(clone(x), clone(z), scale).to_vector());
  }
  CHECK(clone(x).is_dense());
  CHECK((x + clone(z)).is_dense());
  CHECK(relu(slice(x, 1, 0, 8)).is_dense());
  CHECK((x + transpose(clone(transpose(z)))).is_dense());
}

DEVICE_TEST_CASE("cotangents keep a permuted layout through a residual block, and a leaf's gradient is dense") {
  struct Spy : Observer {
    void before(const OpEvent& event) override {
      if (event.pass != Pass::vjp || event.op.def().name != std::string_view("tanh")) return;
      strides = event.op.fields().back()->grad.strides();
    }
    Shape strides;
  } spy;
  const Tensor leaf = permute(normal({3, 5, 7, 12}, {.device = device}), {0, 3, 1, 2});
  const Tensor cotangent = normal(leaf.shape(), leaf.options());
  const auto gradient = [&](const Tensor& x) {
    const ObserverScope watching(spy);
    Tape tape;
    const Tensor h = tanh(x.set_wants_grad());
    return tape.backward({{relu(h + square(h)), cotangent}})[x];
  };
  const Tensor expected = gradient(clone(leaf)), got = gradient(leaf);
  CHECK(spy.strides == leaf.strides());
  CHECK(got.is_dense());
  CHECK(got.to_vector() == expected.to_vector());
}

TEST_CASE("in fp32 and fp64, dense inputs give every op dense outputs, unless they are views") {
  const Registry registry = builtin_ops();
  for (const OpDef* op : registry.ops()) {
    for (const Sample& sample : samples_of(*op).all) {
      if (sample.kind != Sample::Kind::test) continue;
      for (const DType dtype : {DType::fp32, DType::fp64}) {
        const Case subject = draw_case(*op, sample, {dtype}, 0);
        const AnyOp made = subject.make_op(dtype);
        for (const auto& [name, input] : subject.inputs) made.set(name, input.copy({subject.input_dtype(name, dtype)}));
        call(made);
        for (const FieldRef& field : made.fields()) {
          if (field.def->role != Role::output || field.def->has(Flag::view_of) || !field->defined()) continue;
          CHECK_MESSAGE(field->is_dense(), text(op->name, ' ', sample.spec, ": ", field.name()));
        }
      }
    }
  }
}

DEVICE_TEST_CASE("a cast from bf16 is row-major, so a host can read a convolution's result in place") {
  const TensorOptions bf16{DType::bf16, device};
  const Tensor images = permute(normal({2, 5, 7, 8}, bf16), {0, 3, 1, 2});
  for (const Tensor& y : {images, conv2d(images, normal({8, 8, 3, 3}, bf16))}) {
    for (const DType dtype : {DType::fp32, DType::uint8}) CHECK(to(y, dtype).is_dense());
    CHECK(to(y, DType::fp32).to_vector() == y.to_vector());
  }
}

DEVICE_TEST_CASE("a broadcast between ranks takes a weight that was computed from a transposed one") {
  const Tensor weight = 2 * transpose(reshape(tensor({0.F, 1.F, 2.F, 3.F, 4.F, 5.F}, device), {2, 3}));
  REQUIRE(!weight.is_dense());
  Communicator().broadcast(weight);
  CHECK(weight.to_vector() == Values{0, 6, 2, 8, 4, 10});
}
