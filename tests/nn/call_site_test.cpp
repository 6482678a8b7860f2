// An error inside a layer names its caller's line.
#include <pullback/autograd/tape.h>
#include <pullback/nn/ttt_layer.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/reduce.h>

#include <set>

#include "testing.h"

using namespace pb;

namespace {

std::string line(int number) { return text("call_site_test.cpp:", number); }

#define CHECK_NAMES_THIS_LINE(expression) CHECK_ERROR(expression, "\n  called at " + line(__LINE__))

/// The places that ops name, forward and backward.
struct Places : Observer {
  void before(const OpEvent& event) override {
    if (event.depth == 0) seen.insert(to_string(event.where));
  }
  std::set<std::string> seen;
};

struct Own : Module {
  static constexpr int first_line = __LINE__ + 2;
  Tensor operator()(const auto& x) const {
    const Tensor h = layer(x);
    return matmul(h, x);
  }
  Child<Linear> layer = child("layer", Linear(4, 3));
};

template <class M>
Child<M> as_child(M module) {
  return {"child", std::make_shared<M>(std::move(module))};
}

}  // namespace

TEST_CASE("an error in a layer names the line that called it") {
  const Tensor x = ones({1, 2, 5}), ids = zeros({2}, {DType::int64});
  const Child<Projection> projection = as_child(Projection(ones({4, 4})));
  CHECK_NAMES_THIS_LINE(Linear(4, 3)(x));
  CHECK_NAMES_THIS_LINE(as_child(Linear(4, 3))(x));
  CHECK_NAMES_THIS_LINE(Conv2d(4, 3, 1)(x));
  CHECK_NAMES_THIS_LINE(Conv1d(4, 3, 1)(x));
  CHECK_NAMES_THIS_LINE(Conv1d(4, 3, 1)(ids));
  CHECK_NAMES_THIS_LINE(ConvTranspose2d(4, 3, 1)(x));
  CHECK_NAMES_THIS_LINE(BatchNorm(4)(x));
  CHECK_NAMES_THIS_LINE(GroupNorm(2, 4)(x));
  CHECK_NAMES_THIS_LINE(Dropout(0.5)(ids));
  CHECK_NAMES_THIS_LINE(Embedding(4, 3)(x));
  CHECK_NAMES_THIS_LINE(RmsNorm(4)(x));
  CHECK_NAMES_THIS_LINE(LayerNorm(4)(x));
  CHECK_NAMES_THIS_LINE(projection(x));
  CHECK_NAMES_THIS_LINE(project_together(x, {projection}));
  CHECK_NAMES_THIS_LINE(project_swiglu(x, projection, projection, projection));
  CHECK_NAMES_THIS_LINE(as_child(TttLayer(4, {}, {.head_size = 4}))(x, x));
  CHECK_NAMES_THIS_LINE(Linear(4, 3, {}, {.deviation = -1}));
  CHECK_NAMES_THIS_LINE(BatchNorm(4, {}, {.momentum = 2}));
  CHECK_NAMES_THIS_LINE(GroupNorm(3, 4));
  CHECK_NAMES_THIS_LINE(Dropout(2));
}

TEST_CASE("the ops of a user's own module keep their lines") {
  const Child<Own> own = as_child(Own());
  CHECK_ERROR(own(ones({2, 5})), "linear:", line(Own::first_line));
  CHECK_ERROR(own(ones({2, 4})), "matmul:", line(Own::first_line + 1));
}

TEST_CASE("backward and observers name the line that called a layer") {
  const Child<TttLayer> layer = as_child(TttLayer(4, {}, {.head_size = 4}));
  const Tensor x = ones({1, 2, 4});
  Places places;
  const ObserverScope observing(places);
  Tape tape;
  const auto [loss, place] = std::pair(sum(layer(x).y), line(__LINE__));
  CHECK_EQ(comma_separated(places.seen), place);
  fill(layer->parameters().at("out.weight"), 1);
  CHECK_ERROR(tape.backward(loss), "linear (" + place + ") saved weight");
}
