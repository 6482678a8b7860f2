// Kimi Delta Attention on the CPU: the recurrence itself, one token at a time, and its VJP. With a = exp g:
//
//   D = diag(a) S        r = v - D^T k        S' = D + beta k r^T        o = scale S'^T q
//
//   dS' += scale q do^T      y = dS'^T k      dv = beta y      dD = dS' - k dv^T      dS = diag(a) dD
//   dq = scale S' do      dk = beta dS' r - D dv      dbeta = y . r      dg = rowsum(dD * D)
//
// The forward keeps nothing. The VJP finds every sqrt(T)-th state again, and then the states between two of those.
#include <pullback/backends/cpu/eigen.h>
#include <pullback/backends/cpu/offsets.h>
#include <pullback/ops/kda.h>

#include <cmath>

namespace pb::ops {
namespace {

using cpu::Array;
using cpu::RowArray;

Tensor with_plain_channels(const Tensor& tensor) { return tensor.stride(3) == 1 ? tensor : tensor.copy(); }

/// One value head of one sequence, which is tokens `begin` to `end` - 1 of a batch entry.
struct Place {
  Index sequence, batch, begin, end, head, key_head;
};

template <class T>
class Recurrence {
 public:
  Recurrence(const Kda& op, const Tensor& q, const Tensor& k, const Tensor& v, Place place)
      : op_(op), q_(q), k_(k), v_(v), place_(place), scale_(static_cast<T>(op.query_scale())) {}

  void forward() const {
    Array<T> state = state_or_zeros(op_.initial_state);
    Step step;
    for (Index t = place_.begin; t < place_.end; ++t) {
      advance(state, t, step);
      const auto q = of_key_head(q_, t);
      auto o = of_value_head(op_.o, t);
      for (Index c = 0; c < state.rows(); ++c) o += scale_ * q[c] * state.row(c);
    }
    state_in(op_.final_state) = state;
  }

  void backward() const {
    const Index length = place_.end - place_.begin, interval = static_cast<Index>(std::sqrt(length)) + 1;
    std::vector<Array<T>> checkpoints;
    std::vector<Step> steps(interval);
    Array<T> state = state_or_zeros(op_.initial_state), d_state = state_or_zeros(op_.final_state.grad);
    for (Index i = 0; i < length; ++i) {
      if (i % interval == 0) checkpoints.push_back(state);
      advance(state, place_.begin + i, steps[0]);
    }
    for (; !checkpoints.empty(); checkpoints.pop_back()) {
      const Index first = place_.begin + (std::ssize(checkpoints) - 1) * interval;
      const Index count = std::min(interval, place_.end - first);
      for (Index i = 0; i < count; ++i) advance(checkpoints.back(), first + i, steps[i]);
      for (Index i = count - 1; i >= 0; --i) retreat(d_state, first + i, steps[i]);
    }
    if (op_.initial_state.wants_grad()) state_in(op_.initial_state.grad) = d_state;
  }

 private:
  /// One token's a, r and D.
  struct Step {
    RowArray<T> decay, residual;
    Array<T> decayed;
  };

  void advance(Array<T>& state, Index t, Step& step) const {
    const auto k = of_key_head(k_, t);
    step.decay = of_value_head(op_.g, t).unaryExpr([](T g) { return std::exp(g); });
    if (step.decay.size() == 1) step.decay.setConstant(k.size(), T{step.decay[0]});
    step.residual = of_value_head(v_, t);
    step.decayed.resizeLike(state);
    for (Index c = 0; c < state.rows(); ++c) {
      step.decayed.row(c) = step.decay[c] * state.row(c);
      step.residual -= k[c] * step.decayed.row(c);
    }
    const T beta = scalar_in(op_.beta, t);
    for (Index c = 0; c < state.rows(); ++c) state.row(c) = step.decayed.row(c) + beta * k[c] * step.residual;
  }

  void retreat(Array<T>& d_state, Index t, const Step& step) const {
    const auto q = of_key_head(q_, t), k = of_key_head(k_, t);
    const auto d_o = of_value_head(op_.o.grad, t);
    const auto& [decay, residual, decayed] = step;
    const T beta = scalar_in(op_.beta, t);
    RowArray<T> y = RowArray<T>::Zero(d_state.cols()), dq(k.size()), dk(k.size()), dg(k.size());
    for (Index c = 0; c < d_state.rows(); ++c) {
      d_state.row(c) += scale_ * q[c] * d_o;
      y += k[c] * d_state.row(c);
    }
    for (Index c = 0; c < d_state.rows(); ++c) {
      dq[c] = scale_ * ((decayed.row(c) + beta * k[c] * residual) * d_o).sum();
      dk[c] = beta * (d_state.row(c) * residual - decayed.row(c) * y).sum();
      d_state.row(c) -= beta * k[c] * y;
      dg[c] = (d_state.row(c) * decayed.row(c)).sum();
      d_state.row(c) *= decay[c];
    }
    if (op_.q.wants_grad()) of_key_head(op_.q.grad, t) += dq;
    if (op_.k.wants_grad()) of_key_head(op_.k.grad, t) += dk;
    if (op_.v.wants_grad()) of_value_head(op_.v.grad, t) = beta * y;
    if (op_.g.wants_grad() && op_.g.cols() == 1) scalar_in(op_.g.grad, t) = dg.sum();
    if (op_.g.wants_grad() && op_.g.cols() > 1) of_value_head(op_.g.grad, t) = dg;
    if (op_.beta.wants_grad()) scalar_in(op_.beta.grad, t) = (y * residual).sum();
  }

  // Views of this head in a field or a buffer, which are writable if that is.
  template <class Dense, class Element>
  static auto view(Element* data, Index rows, Index cols) {
    return Eigen::Map<std::conditional_t<std::is_const_v<Element>, const Dense, Dense>>(data, rows, cols);
  }
  auto* element_in(const auto& tensor, Index t, Index head) const {
    return tensor.template data<T>() + place_.batch * tensor.stride(0) + t * tensor.stride(1) + head * tensor.stride(2);
  }
  auto& scalar_in(const auto& tensor, Index t) const { return *element_in(tensor, t, place_.head); }
  auto of_key_head(const auto& tensor, Index t) const {
    return view<RowArray<T>>(element_in(tensor, t, place_.key_head), 1, tensor.size(3));
  }
  auto of_value_head(const auto& tensor, Index t) const {
    return view<RowArray<T>>(element_in(tensor, t, place_.head), 1, tensor.size(3));
  }
  auto state_in(const auto& states) const {
    auto* first = states.template data<T>() + place_.sequence * states.stride(0) + place_.head * states.stride(1);
    return view<Array<T>>(first, states.size(2), states.size(3));
  }
  Array<T> state_or_zeros(const Tensor& states) const {
    return states.defined() ? Array<T>(state_in(states)) : Array<T>::Zero(k_.size(3), v_.size(3));
  }

  const Kda& op_;
  const Tensor &q_, &k_, &v_;
  Place place_;
  T scale_;
};

/// Calls `f` with every `Recurrence`. One thread takes all that share a head of q and k, and sums their gradients.
template <class F>
void for_each_head(const Kda& op, const F& f) {
  const Tensor q = with_plain_channels(op.q), k = with_plain_channels(op.k), v = with_plain_channels(op.v);
  const Index key_heads = q.size(2), group = v.size(2) / key_heads, tokens = q.size(1);
  const Index grain = cpu::row_grain(tokens * group * q.size(3) * v.size(3));
  const int* offsets = op.cu_seqlens.defined() ? op.cu_seqlens.data<int>() : nullptr;
  cpu::with_real(q.dtype(), [&]<class T>() {
    cpu::parallel_for(op.final_state.size(0) * key_heads, grain, [&](Index begin, Index end) {
      for (Index i = begin * group; i < end * group; ++i) {
        const Index n = i / v.size(2), head = i % v.size(2);
        const Place place = offsets ? Place{n, 0, offsets[n], offsets[n + 1], head, head / group}
                                    : Place{n, n, 0, tokens, head, head / group};
        f(Recurrence<T>(op, q, k, v, place));
      }
    });
  });
}

}  // namespace

void Kda::cpu() {
  if (cu_seqlens.defined()) cpu::check_offsets(cu_seqlens, q.size(1));
  cpu::with_real(q.dtype(), [&]<class T>() { cpu::rows_of<T>(o).setZero(); });
  for_each_head(*this, [](const auto& head) { head.forward(); });
}

void Kda::cpu_vjp() {
  for_each_head(*this, [](const auto& head) { head.backward(); });
}

}  // namespace pb::ops
