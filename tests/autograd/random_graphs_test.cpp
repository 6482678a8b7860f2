// Random graphs of ops on random strides, against finite differences.
#include <pullback/check/gradcheck.h>
#include <pullback/pullback.h>

#include <numeric>
#include <random>

#include "testing.h"

using namespace pb;

namespace {

constexpr Index most_elements = 96;

/// Every choice follows from the seed and the shapes, so the same seed builds the same graph again.
class RandomGraph {
 public:
  explicit RandomGraph(std::uint64_t seed) : random_(seed) {}

  /// Each has its axes in any order in memory, with gaps and an offset. The first wants a gradient, and a third of the
  /// others are frozen.
  std::vector<Tensor> leaves() {
    std::vector<Tensor> all;
    for (Index count = 1 + below(4); std::ssize(all) < count;) {
      Shape shape;
      for (Index rank = below(4); shape.rank() < rank;) shape = shape + Shape{1 + below(3)};
      Shape strides = shape;
      Index extent = 1 + below(2);
      for (const Index axis : order(shape.rank())) {
        strides[static_cast<int>(axis)] = extent;
        extent = extent * shape[static_cast<int>(axis)] + below(3);
      }
      const Index offset = below(4);
      std::vector<double> memory(offset + extent);
      for (double& value : memory) value = static_cast<double>(below(1 << 20)) / (1 << 19) - 1;
      const bool wanted = below(3) > 0 || all.empty();
      all.push_back(tensor(memory, {offset + extent}).view(shape, strides, offset).set_wants_grad(wanted));
    }
    return all;
  }

  /// The last value, and some others. Any value may feed several ops, or none.
  std::vector<Tensor> outputs(const std::vector<Tensor>& leaves) {
    values_ = leaves;
    std::vector<Tensor> kept;
    for (Index steps = 4 + below(12); steps > 0; --steps) {
      const Tensor x = below(2) == 0 ? values_.back() : any_value();
      const Tensor y = x.rank() > 0 && below(3) > 0 ? along_axis(x, static_cast<int>(below(x.rank()))) : whole(x);
      values_.push_back(y.numel() > most_elements || y.rank() > 4 ? mean(y, 0) : y);
      if (steps == 1 || below(3) == 0) kept.push_back(values_.back());
    }
    return kept;
  }

 private:
  Index below(Index count) { return static_cast<Index>(random_() % static_cast<std::uint64_t>(count)); }
  Tensor any_value() { return values_[below(std::ssize(values_))]; }

  Shape order(int rank) {
    Shape axes;
    for (int axis = 0; axis < rank; ++axis) {
      axes = axes + Shape{axis};
      std::swap(axes[axis], axes[static_cast<int>(below(axis + 1))]);
    }
    return axes;
  }

  /// Another value, cut and summed until it broadcasts to `shape`.
  Tensor partner(const Shape& shape) {
    Tensor other = any_value();
    while (other.rank() > shape.rank()) other = sum(other, 0);
    for (int axis = -other.rank(); axis < 0; ++axis) {
      if (other.size(axis) > shape[axis]) other = slice(other, axis, 1, 1 + shape[axis]);
      if (other.size(axis) < shape[axis]) other = mean(other, axis, true);
    }
    return other;
  }

  Tensor whole(const Tensor& x) {
    switch (below(12)) {
      case 0: return x + partner(x.shape());
      case 1: return partner(x.shape()) - x;
      case 2: return sin(x * partner(x.shape()));
      case 3: return x / (square(partner(x.shape())) + 1);
      case 4: return tanh(x) * x;
      case 5: return permute(x, order(x.rank()));
      case 6: return reshape(x, {x.numel()});
      case 7: return broadcast_to(x, Shape{2} + x.shape());
      case 8: return unsqueeze(x, below(x.rank() + 1));
      case 9: return mean(x);
      case 10: return stop_gradient(partner(x.shape())) * sigmoid(x);
      default: return recompute([x, other = partner(x.shape())] { return cos(x + other); });
    }
  }

  Tensor along_axis(const Tensor& x, int axis) {
    const Index size = x.size(axis), cut = below(size);
    switch (below(11)) {
      case 0: return slice(x, axis, cut, size, 1 + below(2));
      case 1: return transpose(x, axis, -1);
      case 2: return sum(x, axis, below(2) == 0);
      case 3: return max(x, axis, below(2) == 0);
      case 4: return softmax(x, axis);
      case 5: return cumsum(x, axis);
      case 6: return pad(x, axis, cut, 1, 0.5);
      case 7: return split(x, {cut, size - cut}, axis)[1];
      case 8: return concat({x, broadcast_to(partner(x.shape()), x.shape()), slice(x, axis, 0, cut)}, axis);
      default: {
        const Tensor a = x.rank() > 1 ? transpose(x, axis, -1) : unsqueeze(x, 0);
        const Shape shape = a.shape().slice(static_cast<int>(below(a.rank() - 1)), a.rank() - 2) + Shape{size, 1 + cut};
        return sin(matmul(a, broadcast_to(partner(shape), shape)));
      }
    }
  }

  std::mt19937_64 random_;
  std::vector<Tensor> values_;
};

}  // namespace

TEST_CASE("random graphs of ops on random strides agree with finite differences") {
  constexpr std::uint64_t graphs = testing::sanitized ? 100 : 500;
  for (std::uint64_t seed = 0; seed < graphs; ++seed) {
    CAPTURE(seed);
    RandomGraph graph(seed);
    const std::vector<Tensor> leaves = graph.leaves();
    const auto f = [&](const std::vector<Tensor>& inputs) { return RandomGraph(graph).outputs(inputs); };
    Report report;
    REQUIRE_NOTHROW(report = gradcheck(f, leaves, seed));
    REQUIRE_MESSAGE(report.passed(), report.failures());
  }
}
