// Attention on the CPU. fp64 follows the definition one query at a time, and shares no mask logic with the other
// kernels. fp32 takes blocks of queries through matrix products.
//
//   P = exp(scale Q K^T + bias - lse)    O = (M * P) V    delta = rowsum(dO * O)    dS = P * (M * dO V^T - delta)
//   dQ = scale dS K    dK = scale dS^T Q    dV = (M * P)^T dO    dbias = dS    dsink = -sum(exp(sink - lse) delta)
//
// M holds dropout's factors.
#include <pullback/backends/attention_mask.h>
#include <pullback/backends/attention_scores.h>
#include <pullback/backends/cpu/eigen.h>
#include <pullback/backends/cpu/offsets.h>
#include <pullback/ops/reduce.h>

#include <cfloat>
#include <cmath>

namespace pb::ops {
namespace {

using cpu::Matrix;

template <class T>
using Rows = Eigen::Map<Matrix<T>, Eigen::Unaligned, Eigen::OuterStride<>>;

/// One head of a tensor whose channels are neighbours, as tokens x channels.
template <class T>
Rows<T> head_of(const Buffer& tensor, Index batch, Index head) {
  T* first = tensor.numel() == 0 ? nullptr : tensor.data<T>() + batch * tensor.stride(0) + head * tensor.stride(2);
  return {first, tensor.size(1), tensor.size(3), Eigen::OuterStride<>(tensor.stride(1))};
}

/// Eigen's products need rows that are contiguous and do not overlap.
Tensor with_plain_rows(const Tensor& tensor) {
  return tensor.stride(3) == 1 && tensor.stride(1) >= tensor.size(3) ? tensor : tensor.copy();
}

/// One query head of one batch entry, with its keys and values.
template <class T>
struct Head {
  Rows<T> q, k, v, o;
  T* lse;
  T scale, sink;  ///< Without sinks, -inf.
  const ScoreBias<T>& all_bias;
  const ScoreDropout& dropout;
  Index batch, index, heads;

  T bias(Index i, Index j) const { return all_bias.at(batch, index, i, j); }
  T factor(Index i, Index j) const {
    return dropout.factor(batch * heads + index, static_cast<int>(i), static_cast<int>(j));
  }
};

/// The cotangent of a `Head`, and its gradients, which start at zero.
template <class T>
struct HeadGradients {
  Rows<T> o, q, k, v;
  Heads<T> bias;  ///< Its first two axes are those of the scores, so that threads never write to the same place.

  void add_to_bias(const Head<T>& head, Index i, Index j, T ds) const {
    if (bias.data) bias.at(head.batch, head.index, i)[j * bias.channel_stride] += ds;
  }
};

/// Calls `f(head)` for every query head, on all threads.
template <class T, class F>
void for_each_head(const Attention& op, const F& f) {
  const Tensor q = with_plain_rows(op.q), k = with_plain_rows(op.k), v = with_plain_rows(op.v);
  const Index heads = q.size(2), group = heads / k.size(2);
  const ScoreBias<T> bias(op);
  const ScoreDropout dropout(op);
  cpu::parallel_for(q.size(0) * heads, cpu::row_grain(q.size(1) * k.size(1) * q.size(3)), [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) {
      const Index b = i / heads, h = i % heads;
      Head<T> head{head_of<T>(q, b, h),
                   head_of<T>(k, b, h / group),
                   head_of<T>(v, b, h / group),
                   head_of<T>(op.o, b, h),
                   op.lse.row<T>(i).data(),
                   static_cast<T>(op.score_scale()),
                   op.sinks.defined() ? op.sinks.data<T>()[h] : -INFINITY,
                   bias,
                   dropout,
                   b,
                   h,
                   heads};
      f(head);
    }
  });
}

class Reference {
 public:
  using Real = double;

  explicit Reference(const Attention& op) : op_(op) {
    if (!op.cu_seqlens.defined()) return;
    const std::span<const int> offsets = op.cu_seqlens.row<int>(0);
    sequence_.assign(op.q.size(1), padding);
    for (Index n = 0; n + 1 < std::ssize(offsets); ++n) {
      std::fill(sequence_.begin() + offsets[n], sequence_.begin() + offsets[n + 1], n);
    }
  }

  void forward(Head<double>& head) const {
    head.o.setZero();
    for (Index i = 0; i < head.q.rows(); ++i) {
      const std::vector<Score> scores = visible_scores(head, i);
      double largest = head.sink;
      for (const auto& [j, score] : scores) largest = std::max(largest, score);
      double total = std::exp(head.sink - largest);
      for (const auto& [j, score] : scores) total += std::exp(score - largest);
      for (const auto& [j, score] : scores)
        head.o.row(i) += head.factor(i, j) * std::exp(score - largest) / total * head.v.row(j);
      head.lse[i] = scores.empty() ? HUGE_VAL : largest + std::log(total);
    }
  }

  void backward(const Head<double>& head, HeadGradients<double>& d) const {
    for (Index i = 0; i < head.q.rows(); ++i) {
      const double delta = d.o.row(i).dot(head.o.row(i));
      for (const auto& [j, score] : visible_scores(head, i)) {
        const double p = std::exp(score - head.lse[i]), factor = head.factor(i, j);
        const double ds = p * (factor * d.o.row(i).dot(head.v.row(j)) - delta);
        d.q.row(i) += head.scale * ds * head.k.row(j);
        d.k.row(j) += head.scale * ds * head.q.row(i);
        d.v.row(j) += factor * p * d.o.row(i);
        d.add_to_bias(head, i, j, ds);
      }
    }
  }

 private:
  using Score = std::pair<Index, double>;
  static constexpr Index padding = -1;

  std::vector<Score> visible_scores(const Head<double>& head, Index i) const {
    const Index position = i + head.k.rows() - head.q.rows();
    std::vector<Score> scores;
    for (Index j = 0; j < head.k.rows(); ++j) {
      if (op_.causal && j > position) continue;
      if (op_.window > 0 && std::abs(position - j) >= op_.window) continue;
      if (!sequence_.empty() && (sequence_[i] == padding || sequence_[i] != sequence_[j])) continue;
      const double bias = head.bias(i, j);
      if (bias != -HUGE_VAL) scores.emplace_back(j, head.scale * head.q.row(i).dot(head.k.row(j)) + bias);
    }
    return scores;
  }

  const Attention& op_;
  std::vector<Index> sequence_;  // of each token, in packed input
};

/// A block of queries meets all the keys that it sees at once, so the softmax needs no rescaling.
class Blocked : Pinned {
 public:
  using Real = float;

  explicit Blocked(const Attention& op) {
    const auto tokens = static_cast<int>(op.q.size(1));
    for (int token = 0; op.cu_seqlens.defined() && token < tokens; ++token) {
      sequences_.push_back(sequence_of(token, op.cu_seqlens.data<int>(), op.cu_seqlens.numel(), tokens));
    }
    mask_ =
        AttentionMask::of(tokens, op.k.size(1), op.causal, op.window, sequences_.empty() ? nullptr : sequences_.data());
  }

  void forward(Head<float>& head) const {
    head.o.setZero();
    std::fill_n(head.lse, mask_.rows, INFINITY);
    for_each_block([&](TokenRange queries, TokenRange keys) {
      Matrix<float> p = weights(head, queries, keys, [&](int i, const auto& scores) {
        return head.lse[i] = std::max({scores.maxCoeff(), head.sink, -FLT_MAX});
      });
      const Eigen::VectorXf totals = p.rowwise().sum();
      if (head.dropout) p.array() *= factors(head, queries, keys).array();
      add_product(rows(head.o, queries), p, rows(head.v, keys));
      for (int i = queries.begin; i < queries.end; ++i) {
        const float total = totals[i - queries.begin] + std::exp(head.sink - head.lse[i]);
        if (total != 0) head.o.row(i) *= 1 / total;
        head.lse[i] = total != 0 ? head.lse[i] + std::log(total) : INFINITY;
      }
    });
  }

  void backward(const Head<float>& head, HeadGradients<float>& d) const {
    for_each_block([&](TokenRange queries, TokenRange keys) {
      Matrix<float> p = weights(head, queries, keys, [&](int i, const auto& /*scores*/) { return head.lse[i]; });
      Matrix<float> ds = dot_rows(rows(d.o, queries), rows(head.v, keys), head.scale);
      const Matrix<float> kept = head.dropout ? factors(head, queries, keys) : Matrix<float>();
      if (head.dropout) ds.array() *= kept.array();
      for (int i = queries.begin, r = 0; i < queries.end; ++i, ++r) {
        const float delta = head.scale * d.o.row(i).dot(head.o.row(i));
        ds.row(r).array() = p.row(r).array() * (ds.row(r).array() - delta);
        for (int c = 0; d.bias.data && c < keys.size(); ++c)
          d.add_to_bias(head, i, keys.begin + c, ds(r, c) / head.scale);
      }
      if (head.dropout) p.array() *= kept.array();
      add_product(rows(d.q, queries), ds, rows(head.k, keys));
      add_product(rows(d.k, keys), ds.transpose(), rows(head.q, queries));
      add_product(rows(d.v, keys), p.transpose(), rows(d.o, queries));
    });
  }

 private:
  static constexpr int block_rows = 32;

  static Rows<float> rows(Rows<float> all, TokenRange range) {
    return {all.row(range.begin).data(), range.size(), all.cols(), Eigen::OuterStride<>(all.outerStride())};
  }

  static Matrix<float> dot_rows(const Rows<float>& a, const Rows<float>& b, float scale) {
    return scale * a * b.transpose();
  }

  template <class Weights>
  static void add_product(Rows<float> sum, const Weights& weights, const Rows<float>& values) {
    sum.noalias() += weights * values;
  }

  template <class F>
  void for_each_block(const F& f) const {
    for (int first = 0, end = mask_.real_rows(); first < end; first += block_rows) {
      const TokenRange queries{first, std::min(first + block_rows, end)};
      if (const TokenRange keys = mask_.seen_by_any(first, queries.size()); keys.size() > 0) f(queries, keys);
    }
  }

  static Matrix<float> factors(const Head<float>& head, TokenRange queries, TokenRange keys) {
    return Matrix<float>::NullaryExpr(queries.size(), keys.size(),
                                      [&](Index r, Index c) { return head.factor(queries.begin + r, keys.begin + c); });
  }

  /// exp(score - shift(query, its scores within the band)) for visible keys, and 0 for hidden ones. One pass of exp
  /// over the whole block is faster than one for each row, whose ends would not fill a vector.
  template <class Shift>
  Matrix<float> weights(const Head<float>& head, TokenRange queries, TokenRange keys, const Shift& shift) const {
    Matrix<float> scores = dot_rows(rows(head.q, queries), rows(head.k, keys), head.scale);
    if (head.all_bias) {
      scores += Matrix<float>::NullaryExpr(
          queries.size(), keys.size(), [&](Index r, Index c) { return head.bias(queries.begin + r, keys.begin + c); });
    }
    const auto visible_after_clearing = [&](int i) {
      const TokenRange seen = mask_.seen_by(i);
      const int hidden = seen.size() > 0 ? seen.begin - keys.begin : 0;
      auto row = scores.row(i - queries.begin).array();
      row.head(hidden) = 0;
      row.tail(keys.size() - hidden - seen.size()) = 0;
      return row.segment(hidden, seen.size());
    };
    for (int i = queries.begin; i < queries.end; ++i) {
      if (auto visible = visible_after_clearing(i); visible.size() > 0) visible -= shift(i, visible);
    }
    if (head.all_bias) {  // Eigen's exp never gives 0
      scores = (scores.array() == -INFINITY).select(0, scores.array().exp().eval());
    } else {
      scores.array() = scores.array().exp();
    }
    for (int i = queries.begin; i < queries.end; ++i) visible_after_clearing(i);
    return scores;
  }

  std::vector<TokenRange> sequences_;
  AttentionMask mask_;
};

template <class Method, class T = typename Method::Real>
void run_forward(const Attention& op) {
  const Method method(op);
  for_each_head<T>(op, [&](Head<T>& head) { method.forward(head); });
}

/// Zeros with the shape of `input`, but for each query head, so that threads never write to the same place.
Buffer gradient_by_query_head(const Field& input, const Tensor& q) {
  if (input.grad.defined() && input.size(2) == q.size(2)) return input.grad;
  return zeros({input.size(0), input.size(1), q.size(2), input.size(3)}, q.options());
}

template <class T>
void sum_over_groups(const Buffer& gradient, const Buffer& by_query_head) {
  if (!gradient.defined() || gradient.is(by_query_head)) return;
  const Index group = by_query_head.size(2) / gradient.size(2);
  auto sums = cpu::rows_of<T>(gradient);
  const auto terms = cpu::rows_of<T>(by_query_head);
  for (Index r = 0; r < terms.rows(); ++r) sums.row(r / group) += terms.row(r);
}

template <class Method, class T = typename Method::Real>
void run_backward(const Attention& op) {
  const Method method(op);
  const Tensor cotangent = with_plain_rows(op.o.grad);
  const Buffer dq = gradient_by_query_head(op.q, op.q), dk = gradient_by_query_head(op.k, op.q),
               dv = gradient_by_query_head(op.v, op.q);
  const Buffer dbias =
      op.bias.wants_grad()
          ? zeros(broadcast_shapes({op.q.size(0), op.q.size(2), 1, 1}, op.bias.shape()), op.q.options())
          : Tensor();
  const Buffer dsinks = zeros({op.q.size(0), op.q.size(2)}, op.q.options());
  const Buffer by_score = dbias.defined() ? dbias.expanded(op.score_shape()) : Tensor();
  for_each_head<T>(op, [&](const Head<T>& head) {
    const auto own = [&](const Buffer& tensor) { return head_of<T>(tensor, head.batch, head.index); };
    HeadGradients<T> d{own(cotangent), own(dq), own(dk), own(dv), heads_of<T>(by_score)};
    method.backward(head, d);
    for (Index i = 0; op.sinks.wants_grad() && i < head.o.rows(); ++i) {
      if (head.lse[i] == INFINITY) continue;
      dsinks.row<T>(head.batch)[head.index] -= std::exp(head.sink - head.lse[i]) * d.o.row(i).dot(head.o.row(i));
    }
  });
  if (op.bias.wants_grad()) assign(op.bias.grad, sum_to(dbias, op.bias.shape()));
  if (op.sinks.wants_grad()) assign(op.sinks.grad, sum_to(dsinks, op.sinks.shape()));
  sum_over_groups<T>(op.k.grad, dk);
  sum_over_groups<T>(op.v.grad, dv);
}

}  // namespace

void Attention::cpu() {
  if (cu_seqlens.defined()) cpu::check_offsets(cu_seqlens, q.size(1));
  q.dtype() == DType::fp64 ? run_forward<Reference>(*this) : run_forward<Blocked>(*this);
}

void Attention::cpu_vjp() { q.dtype() == DType::fp64 ? run_backward<Reference>(*this) : run_backward<Blocked>(*this); }

}  // namespace pb::ops
