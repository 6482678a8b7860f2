// Test-time training on the CPU. With s = silu(A), and l0, l1 and l2 scaling the rows of tokens:
//
//   apply:    A = Q W0    B = Q W2    O = (s B) W1
//   update:   A = K W0    B = K W2    C = V W1^T    P = C B s'    H = s B    R = C s
//             U0 = K^T (l0 P)    U1 = (l1 H)^T V    U2 = K^T (l2 R)
//
// The forward keeps nothing. The VJP finds every state again, and then undoes the steps, last first.
#include <pullback/backends/cpu/logistic.h>
#include <pullback/backends/cpu/offsets.h>
#include <pullback/backends/newton_schulz.h>
#include <pullback/backends/ttt_schedule.h>

namespace pb::ops {
namespace {

using Span = TttSchedule::Span;
using Pairs = TttSchedule::Pairs;

/// One sequence of one batch row. It adds to the gradients, since sequences share some.
template <class T>
class Learner {
 public:
  Learner(const Ttt& op, Index row, Index sequence = 0, Span span = {})
      : op_(op),
        schedule_(op, span),
        row_(row),
        last_row_(sequence * op.q.size(0) + row),
        targets_{&op.n0, &op.n1, &op.n2} {}

  void find_targets() const {
    const Weights w = read(op_.w0, op_.w1, op_.w2, row_);
    for (int i = 0; i < 3; ++i) {
      if (!targets_[i]->given()) target(i) = column_norms(w[i]);
    }
  }

  void forward() const {
    Weights w = read(op_.w0, op_.w1, op_.w2, row_);
    for (Index state = 0; state <= schedule_.updates(); ++state) {
      if (schedule_.is_seen(state)) apply(w, schedule_.chunk(state - schedule_.first_seen()));
      if (state < schedule_.updates()) w = updated(w, schedule_.pairs(state));
    }
    matrix(op_.w0_out, last_row_) = w[0];
    matrix(op_.w1_out, last_row_) = w[1];
    matrix(op_.w2_out, last_row_) = w[2];
  }

  void backward() const {
    std::vector<Weights> states{read(op_.w0, op_.w1, op_.w2, row_)};
    for (Index i = 0; i < schedule_.updates(); ++i) states.push_back(updated(states.back(), schedule_.pairs(i)));
    Weights g = read(op_.w0_out.grad, op_.w1_out.grad, op_.w2_out.grad, last_row_);
    for (Index state = schedule_.updates(); state >= 0; --state) {
      if (state < schedule_.updates()) update_vjp(g, states[state], schedule_.pairs(state));
      if (schedule_.is_seen(state)) apply_vjp(g, states[state], schedule_.chunk(state - schedule_.first_seen()));
    }
    add_to(op_.w0.grad, g[0]);
    add_to(op_.w1.grad, g[1]);
    add_to(op_.w2.grad, g[2]);
  }

 private:
  using Array = cpu::Array<T>;
  using RowArray = cpu::RowArray<T>;
  using Weights = std::array<Array, 3>;
  using MuonStep = pb::detail::NewtonSchulzStep<Array, Learner>;
  friend MuonStep;

  static constexpr T update_eps = static_cast<T>(Ttt::update_eps), column_eps = static_cast<T>(Ttt::column_eps);

  static Array product(const Array& a, const Array& b) { return a.matrix() * b.matrix(); }
  static Array transposed(const Array& x) { return x.transpose(); }
  static RowArray column_norms(const Array& x) { return x.square().colwise().sum().sqrt(); }
  static Array scaled_rows(const Array& x, const Array& factors) { return x.colwise() * factors.col(0); }

  /// The first layer: B, and silu(A) with its first two derivatives.
  struct Hidden {
    Hidden(const Array& x, const Weights& w) : b(product(x, w[2])) {
      const Array a = product(x, w[0]), sigmoid = cpu::logistic(a), rest = cpu::logistic(-a);
      s = a * sigmoid;
      slope = sigmoid * (1 + a * rest);
      curve = sigmoid * rest * (2 + a * (rest - sigmoid));
    }
    Array b, s, slope, curve;
  };

  /// An update, as far as U.
  struct Ascent {
    Ascent(const Learner& learner, const Weights& w, const Pairs& pairs)
        : k(learner.read(pairs.k, pairs.span)),
          v(learner.read(pairs.v, pairs.span)),
          hidden(k, w),
          c(product(v, transposed(w[1]))),
          terms{c * hidden.b * hidden.slope, hidden.s * hidden.b, c * hidden.s} {
      for (int i = 0; i < 3; ++i) {
        rates[i] = learner.read(*pairs.rates[i], pairs.span);
        scaled[i] = scaled_rows(terms[i], rates[i]);
        u[i] = i == 1 ? product(transposed(scaled[i]), v) : product(transposed(k), scaled[i]);
      }
    }
    Array k, v;
    Hidden hidden;
    Array c;
    Weights terms, rates, scaled, u;  // terms: P, H and R
  };

  /// The normalised U, and the result of each Newton-Schulz step.
  std::vector<Array> iterates(const Array& u) const {
    std::vector<Array> all{u / (u.matrix().norm() + update_eps)};
    for (Index i = 0; i < op_.muon_steps; ++i) all.push_back(MuonStep::apply(all.back()));
    return all;
  }

  Weights updated(Weights w, const Pairs& pairs) const {
    const Ascent ascent(*this, w, pairs);
    for (int i = 0; i < 3; ++i) {
      w[i] += iterates(ascent.u[i]).back();
      const RowArray factors = target(i) / (column_norms(w[i]) + column_eps);
      w[i].rowwise() *= factors;
    }
    return w;
  }

  /// Takes `g` from the gradient of the new matrix `i` to dY, and returns dU.
  Array step_vjp(Array& g, int i, const Array& w, const Array& u) const {
    const std::vector<Array> xs = iterates(u);
    const Array y = w + xs.back();
    const RowArray r = column_norms(y), along = (g * y).colwise().sum() / (r + column_eps);
    const RowArray radial = (r > 0).select(along / r, 0), factors = target(i) / (r + column_eps);
    g = (g - y.rowwise() * radial).rowwise() * factors;

    Array d = g;
    for (Index step = op_.muon_steps - 1; step >= 0; --step) d = MuonStep::vjp(xs[step], d);
    const T f = u.matrix().norm(), radial_part = f > 0 ? (d * u).sum() / (f + update_eps) / f : 0;
    return (d - u * radial_part) / (f + update_eps);
  }

  void update_vjp(Weights& g, const Weights& w, const Pairs& pairs) const {
    const Ascent ascent(*this, w, pairs);
    const auto& [k, v, hidden, c, terms, rates, scaled, u] = ascent;
    const auto& [b, s, slope, curve] = hidden;
    Weights du, d_terms;
    for (int i = 0; i < 3; ++i) {
      du[i] = step_vjp(g[i], i, w[i], u[i]);
      const Array z = i == 1 ? product(v, transposed(du[i])) : product(k, du[i]);
      add_to(pairs.rates[i]->grad, (z * terms[i]).rowwise().sum(), pairs.span.first);
      d_terms[i] = scaled_rows(z, rates[i]);
    }
    const auto& [dp, dh, dr] = d_terms;
    const Array da = dp * c * b * curve + (dr * c + dh * b) * slope;
    const Array db = dp * c * slope + dh * s, dc = dp * b * slope + dr * s;
    const Array dk = product(scaled[0], transposed(du[0])) + product(scaled[2], transposed(du[2]));
    add_to(pairs.k.grad, dk + first_layer_vjp(g, w, k, da, db), pairs.span.first);
    add_to(pairs.v.grad, product(scaled[1], du[1]) + product(dc, w[1]), pairs.span.first);
    g[1] += product(transposed(dc), v);
  }

  void apply(const Weights& w, Span span) const {
    const Hidden hidden(read(op_.q, span), w);
    rows(op_.o, span) = product(hidden.s * hidden.b, w[1]);
  }

  void apply_vjp(Weights& g, const Weights& w, Span span) const {
    const Array q = read(op_.q, span), d_o = read(op_.o.grad, span), dh = product(d_o, transposed(w[1]));
    const Hidden hidden(q, w);
    add_to(op_.q.grad, first_layer_vjp(g, w, q, dh * hidden.b * hidden.slope, dh * hidden.s), span.first);
    g[1] += product(transposed(hidden.s * hidden.b), d_o);
  }

  /// Adds to the gradients of W0 and W2, and returns that of x.
  static Array first_layer_vjp(Weights& g, const Weights& w, const Array& x, const Array& da, const Array& db) {
    g[0] += product(transposed(x), da);
    g[2] += product(transposed(x), db);
    return product(da, transposed(w[0])) + product(db, transposed(w[2]));
  }

  static auto matrix(const Buffer& tensor, Index row) {
    return cpu::rows_of<T>(tensor).middleRows(row * tensor.size(1), tensor.size(1));
  }
  auto rows(const Buffer& tensor, Span span) const {
    return cpu::rows_of<T>(tensor).middleRows(row_ * tensor.size(1) + span.first, span.count);
  }
  Eigen::Map<RowArray> target(int i) const {
    return {Buffer(*targets_[i]).template row<T>(row_).data(), targets_[i]->cols()};
  }
  Array read(const Tensor& tensor, Span span) const { return rows(tensor, span); }
  /// An undefined tensor is zeros.
  Weights read(const Tensor& w0, const Tensor& w1, const Tensor& w2, Index row) const {
    const auto whole = [&](const Tensor& tensor, const Tensor& like) -> Array {
      return tensor.defined() ? Array(matrix(tensor, row)) : Array::Zero(like.size(1), like.size(2));
    };
    return {whole(w0, op_.w0), whole(w1, op_.w1), whole(w2, op_.w2)};
  }
  void add_to(const Tensor& tensor, const Array& values, Index first = 0) const {
    if (tensor.defined()) rows(tensor, {first, values.rows()}) += values;
  }

  const Ttt& op_;
  TttSchedule schedule_;
  Index row_, last_row_;  // the second, of the last weights
  std::array<const Field*, 3> targets_;
};

void run(const Ttt& op, Pass pass) {
  const int* offsets = op.cu_seqlens.data<int>();
  cpu::with_real(op.q.dtype(), [&]<class T>() {
    cpu::parallel_for(op.q.size(0), 1, [&](Index begin, Index end) {
      for (Index row = begin; row < end; ++row) {
        if (pass == Pass::forward) Learner<T>(op, row).find_targets();
        for (Index n = 0; n < op.sequences(); ++n) {
          const Span span =
              op.cu_seqlens.defined() ? Span{offsets[n], offsets[n + 1] - offsets[n]} : Span{0, op.q.size(1)};
          const Learner<T> learner(op, row, n, span);
          pass == Pass::forward ? learner.forward() : learner.backward();
        }
      }
    });
  });
}

void clear(const Buffer& tensor) {
  if (tensor.defined()) backend(Device::cpu).fill(tensor, 0);
}

}  // namespace

void Ttt::cpu() {
  if (cu_seqlens.defined()) {
    cpu::check_offsets(cu_seqlens, q.size(1));
    clear(o);
  }
  run(*this, Pass::forward);
}

void Ttt::cpu_vjp() {
  for (const Field* input : token_inputs()) clear(input->grad);
  for (const Field* input : shared_inputs()) clear(input->grad);
  run(*this, Pass::vjp);
}

}  // namespace pb::ops
