#include <pullback/ops/gather.h>

#include <cmath>

namespace pb {
namespace ops {

Lookup Lookup::along(Index axis, const Tensor& x, const Tensor& index) {
  const int at = axis_index(axis, x.rank());
  Shape expected = x.shape();
  if (index.rank() == x.rank()) expected[at] = index.size(at);
  require(index.shape() == expected, "index must have the sizes of x (", x, ") off axis ", axis, ", got ", index);
  return {.length = x.size(at), .picks = index.size(at), .inner = x.shape().slice(at + 1, x.rank()).numel()};
}

void Gather::samples(Samples& s) {
  const auto below = [](Index length) { return [length](Draw& d) { d.integers("index", 0, length); }; };
  s.test("x=4x7 S=4x1", below(7));
  s.test("x=2x3x5 S=2x9x5 axis=1", below(3));
  s.test("x=2x3 S=300x3 axis=0", below(2));
  s.test("x=2x3 S=2x0");
  s.large("x=300x1001 S=300x700", below(1001));
  s.refuses("x=2x3 S=3x3", "index must have");
  s.refuses("x=2x3 S=2x1", "index holds 3", [](Draw& d) { d.values("index", {0, 3}); });
  s.refuses("x=2x3 S=2x1", "index holds -1", [](Draw& d) { d.values("index", {-1, 0}); });
}

Lookup IndexSelect::lookup() const {
  const Shape after = x.shape().slice(axis_index(axis, x.rank()) + 1, x.rank());
  return {.length = x.size(axis), .picks = index.numel(), .width = after.numel()};
}

Tensor IndexSelect::ids() const {
  return index.expanded({x.shape().slice(0, axis_index(axis, x.rank())).numel(), index.numel()}).dense();
}

void IndexSelect::shapes(Dims& d) const { (d.axes("R") = x.shape())[axis_index(axis, x.rank())] = d["K"]; }

void IndexSelect::samples(Samples& s) {
  const auto below = [](Index length) { return [length](Draw& d) { d.integers("index", 0, length); }; };
  s.test("S=5x8 K=9", below(5));
  s.test("S=2x6x3 K=4 axis=1", below(6));
  s.test("S=3x4 K=70 axis=-1", below(4));
  s.test("S=2x3 K=0");
  s.large("S=7x1001x72 K=700 axis=1", below(1001));
  s.refuses("S=2x3 K=1 axis=2", "axis");
  s.refuses("S=2x3 K=2", "index holds 2", [](Draw& d) { d.values("index", {0, 2}); });
  s.refuses("S=2x3 K=2 axis=1", "index holds -1", [](Draw& d) { d.values("index", {-1, 0}); });
}

void Embedding::samples(Samples& s) {
  s.fill([](Draw& d) { d.integers("ids", 0, d.size("V")); });
  // Half of the tokens are among 6 ids, and the rest spread ever more thinly, as in text.
  const auto skewed = [](Draw& d) {
    const auto count = static_cast<double>(d.size("V"));
    d.map("ids", [count](Index /*i*/, double id) { return std::floor(count * std::pow(id / count, 13)); });
  };
  s.test("V=5 D=3 N=2x4");
  s.test("V=40 D=8 N=17");
  s.test("V=3 D=12 N=300");
  s.test("V=1 D=1 N=");
  s.test("V=4 D=8 N=0");
  s.large("V=50304 D=72 N=16385", skewed);
  s.refuses("V=4 D=8 N=2", "ids holds 4", [](Draw& d) { d.values("ids", {0, 4}); });
  s.refuses("V=4 D=3 N=2", "ids holds -1", [](Draw& d) { d.values("ids", {-1, 0}); });
  s.bench("embedding", "V=50304 D=768 N=16384", skewed);
}

}  // namespace ops

Tensor gather(const Tensor& x, Axis axis, const Tensor& index, Location where) {
  return call(ops::Gather{.x = x, .axis = axis, .index = index}, where).y;
}

Tensor index_select(const Tensor& x, Axis axis, const Tensor& index, Location where) {
  return call(ops::IndexSelect{.x = x, .axis = axis, .index = index}, where).y;
}

Tensor embedding(const Tensor& weight, const Tensor& ids, Location where) {
  return call(ops::Embedding{.weight = weight, .ids = ids}, where).y;
}

}  // namespace pb
