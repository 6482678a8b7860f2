// No layer is left out of training or saving in silence.
#include <pullback/nn/accumulator.h>
#include <pullback/nn/layers.h>
#include <pullback/nn/optimizer.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/reduce.h>

#include "testing.h"

using namespace pb;

namespace {

struct Net : Module {  // NOLINT(bugprone-exception-escape): as Child's assignment
  Child<Linear> up = child("up", Linear(2, 2));
  Tensor gain = parameter("gain", ones({1})), seen = buffer("seen", zeros({1}));
  Tensor operator()(const Tensor& x) const { return up(x) * gain; }
};

template <class Forgotten>
struct Forgetful : Module {
  Child<Linear> first = child("first", Linear(2, 2));
  Forgotten second;

  Forgetful() : second(make()) {}
  explicit Forgetful(Forgotten given) : second(std::move(given)) {}
  static Forgotten make() {
    if constexpr (std::is_same_v<Forgotten, Linear>)
      return {2, 2};
    else
      return {};
  }
  Tensor operator()(const Tensor& x) const { return second(first(x)); }
};

void train(Optimizer&& optimizer, const std::function<Tensor(const Tensor&)>& model) {
  Tape tape;
  optimizer.step(tape.backward(sum(model(ones({1, 2})))));
}

}  // namespace

TEST_CASE("a module's parameters, buffers and children cannot be replaced") {
  Net net, other;
  const Tensor old = net.up->weight;
  CHECK_ERROR(net.up->weight = zeros({2, 2}), "cannot replace weight", "assign(weight, values)");
  CHECK_ERROR(net.up->weight = other.up->weight, "cannot replace weight", "to tie it");
  CHECK_ERROR(net.up->weight = Linear(2, 2).weight, "cannot replace weight");
  CHECK_ERROR(net.up->bias = {}, "cannot replace bias");
  CHECK_ERROR(net.gain = ones({1}), "cannot replace gain");
  CHECK_ERROR(net.seen = net.seen + 1, "cannot replace seen");
  CHECK_ERROR(net.up = other.up, "cannot replace the child up");
  CHECK(net.up->weight.is(old));
  CHECK(net.parameters().at("up.weight").is(old));

  Net copy = net;
  CHECK_ERROR(copy.gain = ones({1}), "cannot replace gain");
  CHECK_ERROR(copy.up = other.up, "cannot replace the child up");
  Linear plain(2, 2, {}, {.bias = false});
  CHECK_ERROR(plain.bias = zeros({2}), "made without");
}

TEST_CASE("whole modules, and copies of their handles, are assigned freely") {
  Net net, other;
  Tensor gain = net.gain, weight = Linear(2, 2).weight;
  gain = gain * 2;
  weight = weight * 2;
  Child<Linear> up = net.up;
  up = other.up;

  net = other;
  CHECK(net.parameters().at("gain").is(other.gain));
  CHECK_ERROR(net.gain = gain, "cannot replace gain");
  net = Net();
  std::swap(net, other);
  *net.up = Linear(2, 2, {}, {.bias = false});
  CHECK(net.parameters().at("up.weight").is(net.up->weight));
  std::vector<Net> all(3);
  all.erase(all.begin());
  all.insert(all.begin(), net);
  CHECK(all[0].gain.is(net.gain));
  train(Sgd(net.parameters()), net);
}

TEST_CASE("a layer that is made from another's tensor is tied to it") {
  struct Tied : Module {
    Child<Embedding> table = child("table", Embedding(ones({2, 2})));
    Child<Linear> head = child("head", Linear(table->weight));
  } const tied;
  CHECK(tied.state().size() == 1);
  train(Sgd(tied.parameters(), {.lr = 1}), [&](const Tensor& /*x*/) { return tied.head(tied.table(tensor({0}))); });
  CHECK(tied.state().at("table.weight").to_vector() == std::vector<double>{-2, -2, 0, 0});
}

TEST_CASE("training refuses a module that is a member but no child") {
  const Forgetful<Linear> flat;
  flat.second.copy_from(flat.second.parameters());
  CHECK_ERROR(train(Sgd(flat.parameters()), flat), "no optimizer has", "Child");
  const Forgetful<Net> nested;
  CHECK_ERROR(train(AdamW(nested.parameters()), nested), "no optimizer has");
  const Forgetful<Linear> given(Linear(2, 2));
  CHECK_ERROR(train(Sgd(given.parameters()), given), "no optimizer has");

  Net replaced;
  Sgd stale(replaced.parameters());
  replaced = Net();
  CHECK_ERROR(train(std::move(stale), replaced), "no optimizer has");

  Accumulator sums(flat.parameters());
  sums.begin(1);
  Tape tape;
  CHECK_ERROR(sums.add(tape, sum(flat(ones({1, 2}))), 1), "no optimizer has");
}

TEST_CASE("an optimizer may train a part of a model, or one of several") {
  const Net net;
  const Tensor before = net.up->weight.copy();
  train(Sgd(net.up->parameters()), net);
  CHECK(!testing::identical(net.up->weight, before));
  CHECK(net.gain.item() == 1);

  const Linear backbone(2, 2), head(2, 2), critic(2, 2);
  const Sgd of_critic({{"w", critic.weight}});
  train(Sgd(head.parameters()), [&](const Tensor& x) { return critic(head(backbone(x))); });
  const Forgetful<Linear> fixed;
  fixed.second.set_frozen();
  train(Sgd(fixed.parameters()), fixed);
}

DEVICE_TEST_CASE("an accumulator takes up a parameter that is unfrozen later") {
  const Tensor a = ones({1}, {.device = device}).set_wants_grad(), b = full({1}, 3, a.options());
  Accumulator sums({{"a", a}, {"b", b}});
  for (const bool thawed : {false, true}) {
    b.set_wants_grad(thawed);
    sums.begin(1);
    Tape tape;
    sums.add(tape, sum(a * b), 1);
    const Gradients& gradients = sums.finish();
    CHECK(gradients[a].item() == 3);
    CHECK((gradients.contains(b) ? gradients[b].item() : 0) == (thawed ? 1 : 0));
  }
}
