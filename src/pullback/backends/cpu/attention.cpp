// Attention on the CPU. fp64 follows the definition one query at a time, and shares no mask logic with the other
// kernels. fp32 takes blocks of queries through matrix products.
//
//   P = exp(scale Q K^T - lse)    O = P V    delta = rowsum(dO * O)    dS = scale P * (dO V^T - delta)
//   dQ = dS K    dK = dS^T Q    dV = P^T dO
#include <pullback/backends/attention_mask.h>
#include <pullback/backends/cpu/eigen.h>
#include <pullback/backends/cpu/offsets.h>
#include <pullback/ops/attention.h>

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
  T scale;
};

/// The cotangent of a `Head`, and its gradients, which start at zero.
template <class T>
struct HeadGradients {
  Rows<T> o, q, k, v;
};

/// Calls `f(head, batch index, head index)` for every query head, on all threads.
template <class T, class F>
void for_each_head(const Attention& op, const F& f) {
  const Tensor q = with_plain_rows(op.q), k = with_plain_rows(op.k), v = with_plain_rows(op.v);
  const Index heads = q.size(2), group = heads / k.size(2);
  cpu::parallel_for(q.size(0) * heads, cpu::row_grain(q.size(1) * k.size(1) * q.size(3)), [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) {
      const Index b = i / heads, h = i % heads;
      Head<T> head{head_of<T>(q, b, h),    head_of<T>(k, b, h / group), head_of<T>(v, b, h / group),
                   head_of<T>(op.o, b, h), op.lse.row<T>(i).data(),     static_cast<T>(op.score_scale())};
      f(head, b, h);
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
      double largest = -HUGE_VAL, total = 0;
      for (const auto& [j, score] : scores) largest = std::max(largest, score);
      for (const auto& [j, score] : scores) total += std::exp(score - largest);
      for (const auto& [j, score] : scores) head.o.row(i) += std::exp(score - largest) / total * head.v.row(j);
      head.lse[i] = scores.empty() ? HUGE_VAL : largest + std::log(total);
    }
  }

  void backward(const Head<double>& head, HeadGradients<double>& d) const {
    for (Index i = 0; i < head.q.rows(); ++i) {
      const double delta = d.o.row(i).dot(head.o.row(i));
      for (const auto& [j, score] : visible_scores(head, i)) {
        const double p = std::exp(score - head.lse[i]), ds = head.scale * p * (d.o.row(i).dot(head.v.row(j)) - delta);
        d.q.row(i) += ds * head.k.row(j);
        d.k.row(j) += ds * head.q.row(i);
        d.v.row(j) += p * d.o.row(i);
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
      scores.emplace_back(j, head.scale * head.q.row(i).dot(head.k.row(j)));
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
      Matrix<float> p = dot_rows(rows(head.q, queries), rows(head.k, keys), head.scale);
      exponentiate(p, queries, keys, [&](int i, const auto& scores) { return head.lse[i] = scores.maxCoeff(); });
      add_product(rows(head.o, queries), p, rows(head.v, keys));
      for (int i = queries.begin; i < queries.end; ++i) {
        const float total = p.row(i - queries.begin).sum();
        if (total == 0) continue;
        head.o.row(i) *= 1 / total;
        head.lse[i] += std::log(total);
      }
    });
  }

  void backward(const Head<float>& head, HeadGradients<float>& d) const {
    for_each_block([&](TokenRange queries, TokenRange keys) {
      Matrix<float> p = dot_rows(rows(head.q, queries), rows(head.k, keys), head.scale);
      exponentiate(p, queries, keys, [&](int i, const auto& /*scores*/) { return head.lse[i]; });
      Matrix<float> ds = dot_rows(rows(d.o, queries), rows(head.v, keys), head.scale);
      for (int i = queries.begin, r = 0; i < queries.end; ++i, ++r) {
        const float delta = head.scale * d.o.row(i).dot(head.o.row(i));
        ds.row(r).array() = p.row(r).array() * (ds.row(r).array() - delta);
      }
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

  /// Turns visible scores into exp(score - shift(query, its visible scores)), and hidden ones into 0. One pass of
  /// exp over the whole block is faster than one for each row, whose ends would not fill a vector.
  template <class Shift>
  void exponentiate(Matrix<float>& scores, TokenRange queries, TokenRange keys, const Shift& shift) const {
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
    scores.array() = scores.array().exp();
    for (int i = queries.begin; i < queries.end; ++i) visible_after_clearing(i);
  }

  std::vector<TokenRange> sequences_;
  AttentionMask mask_;
};

template <class Method, class T = typename Method::Real>
void run_forward(const Attention& op) {
  const Method method(op);
  for_each_head<T>(op, [&](Head<T>& head, Index /*b*/, Index /*h*/) { method.forward(head); });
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
  for_each_head<T>(op, [&](const Head<T>& head, Index b, Index h) {
    HeadGradients<T> d{head_of<T>(cotangent, b, h), head_of<T>(dq, b, h), head_of<T>(dk, b, h), head_of<T>(dv, b, h)};
    method.backward(head, d);
  });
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
