// Small ops that each use one feature of the op table.
#pragma once

#include <pullback/autograd/dispatch.h>
#include <pullback/pullback.h>

namespace toy {

using namespace pb;

inline Tensor leaf(std::initializer_list<float> values, Device device = Device::cpu) {
  return tensor(values, device).set_wants_grad();
}

/// x *= factor, in place each way.
struct ScaleInPlace {
  In<"*S"> x;
  double factor = 2;
  Out<"*S", reused<"x">> y{};
  PB_OP("scale_", x, factor, y);

  void forward() { assign(y, x * factor); }
  void vjp() {
    x.grad = y.take_grad();
    assign(x.grad, x.grad * factor);
  }
  static void samples(Samples& s) { s.test("S=3"); }
};

inline Tensor scale_(const Tensor& x, double factor, Location where = {}) {
  return call(ScaleInPlace{x, factor}, where).y;
}

/// x += 1, as an optimiser would do it.
struct Increment {
  In<"*S", mutated> x;
  PB_OP("increment", x);

  void cpu() {
    for (Index i = 0; i < x.numel(); ++i) x.data<double>()[i] += 1;
  }
  static void samples(Samples& s) { s.test("S=3"); }
};

/// sum = a + b and product = a b, in fp64 loops alone.
struct SumAndProduct {
  In<"N", saved_for<"b">> a;
  In<"N", saved_for<"a">> b;
  Out<"N"> sum{}, product{};
  PB_OP("sum_and_product", a, b, sum, product);

  void cpu() {
    for (Index i = 0; i < a.numel(); ++i) {
      sum.row(0)[i] = a.row(0)[i] + b.row(0)[i];
      product.row(0)[i] = a.row(0)[i] * b.row(0)[i];
    }
  }
  void cpu_vjp() {
    for (Index i = 0; i < a.numel(); ++i) {
      if (a.wants_grad()) a.grad.row(0)[i] = sum.grad.row(0)[i] + product.grad.row(0)[i] * b.row(0)[i];
      if (b.wants_grad()) b.grad.row(0)[i] = sum.grad.row(0)[i] + product.grad.row(0)[i] * a.row(0)[i];
    }
  }
  static void samples(Samples& s) { s.test("N=3"); }
};

/// y = x^3, with no kernel and no VJP of its own.
struct Cube {
  In<"*S"> x;
  Out<"*S"> y{};
  PB_OP("cube", x, y);

  void compose() { y = x * x * x; }
  static void samples(Samples& s) { s.test("S=3"); }
};

/// y = x / peak, where peak = max(x) is held. The slope is kept only if it will be needed.
struct Normalize {
  In<"N"> x;
  Out<"N"> y{};
  Aux<"", held> peak{};
  Aux<"", optional> slope{};
  PB_OP("normalize", x, y, peak, slope);

  void forward() {
    if (!peak.given()) assign(peak, max(x));
    assign(y, x / peak);
    if (x.wants_grad()) slope = 1 / peak;
  }
  void vjp() { x.grad = y.grad * slope; }
  static void samples(Samples& s) { s.test("N=3"); }
};

/// y = x mask, and a constant copy of x.
struct Masked {
  In<"*S"> x;
  In<"*S", constant> mask;
  Out<"*S"> y{};
  Out<"*S", constant> copy{};
  PB_OP("masked", x, mask, y, copy);

  void compose() { y = x * mask, copy = x * 1; }
  static void samples(Samples& s) { s.test("S=3"); }
};

/// y = dropout(x) gain, where gain = 2 x is held.
struct Noisy {
  In<"*S"> x;
  Out<"*S"> y{};
  Out<"*S", held> gain{};
  PB_OP("noisy", x, y, gain);

  void compose() {
    if (!gain.given()) gain = x * 2;
    y = dropout(x, 0.5) * gain;
  }
  static void samples(Samples& s) { s.test("S=3"); }
};

/// x += reversed(u), in a loop that would read its own writes if the two shared memory. It wrongly saves x, too.
struct AddReversed {
  In<"N", saved> x;
  In<"N", constant> u;
  Out<"N", reused<"x">> y{};
  PB_OP("add_reversed_", x, u, y);

  void cpu() {
    for (Index i = 0; i < x.numel(); ++i) y.row(0)[i] += u.row(0)[x.numel() - 1 - i];
  }
  void vjp() { x.grad = y.grad; }
  static void samples(Samples& s) { s.test("N=3"); }
};

}  // namespace toy
