// `nsa` and `nsa_select` on the CPU, by their definitions, for one token's group of heads at a time. In each branch,
// with its gate g:
//
//   P = softmax(scale Q K^T)    O += g P V    delta = rowsum(P * dO V^T)    dS = scale g P * (dO V^T - delta)
//   dQ += dS K    dK += dS^T Q    dV += (g P)^T dO    d logit = g (1 - g) delta
#include <pullback/backends/cpu/exponentials.h>
#include <pullback/backends/cpu/logistic.h>
#include <pullback/backends/cpu/offsets.h>
#include <pullback/backends/nsa_blocks.h>
#include <pullback/ops/nsa.h>

#include <numeric>

namespace pb::ops {
namespace {

using cpu::Matrix;

enum Branch : std::uint8_t { compression, selection, window };
constexpr std::array branches{compression, selection, window};

template <class T>
using Rows = Eigen::Map<Matrix<T>, Eigen::Unaligned, Eigen::OuterStride<>>;

/// One head of a dense [B, T, H, D] tensor, as tokens x channels.
template <class T>
Rows<T> head_of(const Buffer& x, Index batch, Index head) {
  const Index stride = x.size(2) * x.size(3);
  T* first = x.size(1) == 0 ? nullptr : x.data<T>() + batch * x.size(1) * stride + head * x.size(3);
  return {first, x.size(1), x.size(3), Eigen::OuterStride<>(stride)};
}

/// The heads of one token that share their keys. Its `number` is its row of block_idx.
struct Group {
  Index number, batch, token, head, size;

  Group(Index number, const Tensor& q, Index kv_heads)
      : number(number),
        batch(number / kv_heads / q.size(1)),
        token(number / kv_heads % q.size(1)),
        head(number % kv_heads),
        size(q.size(2) / kv_heads) {}

  /// Of a dense [B, T, Hq, N] tensor.
  template <class T>
  Rows<T> rows_of(const Buffer& x) const {
    return {x.data<T>() + number * size * x.cols(), size, x.cols(), Eigen::OuterStride<>(x.cols())};
  }
};

template <class T>
Tensor block_means(const Tensor& x, const NsaBlocks& blocks) {
  const Index keys = blocks.pooled_keys(), width = x.size(2) * x.size(3);
  const Tensor dense = x.dense();
  Buffer means = zeros({x.size(0), keys, x.size(2), x.size(3)}, x.options());
  for (Index i = 0; i < x.size(0) * keys; ++i) {
    const T* row = dense.data<T>() + i / keys * x.size(1) * width;
    const auto [begin, end] = blocks.block(static_cast<int>(i % keys));
    Eigen::Map<cpu::RowArray<T>> mean(means.data<T>() + i * width, width);
    for (Index u = begin; u < end; ++u) mean += Eigen::Map<const cpu::RowArray<T>>(row + u * width, width);
    mean /= static_cast<T>(blocks.size);
  }
  return means;
}

/// The VJP of `block_means`, into zeros.
template <class T>
void spread_means(const Buffer& to, const Tensor& means, const NsaBlocks& blocks) {
  for (Index i = 0; to.defined() && i < to.size(0) * to.size(2); ++i) {
    const Rows<T> keys = head_of<T>(means, i / to.size(2), i % to.size(2));
    Rows<T> tokens = head_of<T>(to, i / to.size(2), i % to.size(2));
    for (int key = 0; key < keys.rows(); ++key) {
      const auto [begin, end] = blocks.block(key);
      for (int u = begin; u < end; ++u) tokens.row(u) = keys.row(key) / static_cast<T>(blocks.size);
    }
  }
}

/// The keys that a query sees in one branch, as ascending runs.
struct Visible {
  struct Run {
    Index first, count, column;  ///< `column` is the place of the first among all that are seen.
  };
  std::vector<Run> runs;
  Index count = 0;

  Visible(const Nsa& op, const NsaBlocks& blocks, const Group& group, Branch branch) {
    const TokenRange history = blocks.history(static_cast<int>(group.token)), pooled = blocks.pooled(history);
    const Index length = history.size(), size = blocks.size, recent = std::min(op.window, length);
    if (branch == compression) add(pooled.begin, pooled.size());
    if (branch == window) add(history.end - recent, recent);
    if (branch != selection) return;
    const std::span<const int> row = op.block_idx.row<int>(group.number);
    std::vector<int> chosen(row.begin(), row.end());
    std::ranges::sort(chosen);
    for (Index previous = -1; const Index j : chosen) {
      if (j <= previous || j >= blocks.begun(history)) continue;
      add(history.begin + j * size, std::min(size, length - j * size));
      previous = j;
    }
  }

  void add(Index first, Index length) {
    if (runs.empty() || runs.back().first + runs.back().count != first) runs.push_back({first, 0, count});
    runs.back().count += length;
    count += length;
  }

  /// a X^T, over the visible rows of X.
  template <class T>
  Matrix<T> dots(const Rows<T>& a, const Rows<T>& x) const {
    Matrix<T> result(a.rows(), count);
    for (const auto& [first, n, column] : runs)
      result.middleCols(column, n).noalias() = a * x.middleRows(first, n).transpose();
    return result;
  }

  /// sum += weights X
  template <class T>
  void gather(Rows<T> sum, const Matrix<T>& weights, const Rows<T>& x) const {
    for (const auto& [first, n, column] : runs) sum.noalias() += weights.middleCols(column, n) * x.middleRows(first, n);
  }

  /// X += weights^T a
  template <class T>
  void scatter(Rows<T> x, const Matrix<T>& weights, const Rows<T>& a) const {
    for (const auto& [first, n, column] : runs) {
      for (Index r = 0; r < a.rows(); ++r) {
        x.middleRows(first, n).noalias() += weights.row(r).segment(column, n).transpose() * a.row(r);
      }
    }
  }
};

template <class T>
class Reference {
 public:
  explicit Reference(const Nsa& op)
      : op_(op),
        blocks_(NsaBlocks::of(op)),
        q_(op.q.dense()),
        k_{block_means<T>(op.kc, blocks_), op.ks.dense(), op.kw.dense()},
        v_{block_means<T>(op.vc, blocks_), op.vs.dense(), op.vw.dense()},
        tokens_(q_.size(1)),
        heads_(op.kc.size(2)),
        scale_(static_cast<T>(op.score_scale())) {}

  void forward() const {
    cpu::parallel_for(q_.size(0) * tokens_ * heads_, 64, [&](Index begin, Index end) {
      for (Index number = begin; number < end; ++number) {
        const Group group(number, q_, heads_);
        Rows<T> o = group.rows_of<T>(op_.o);
        o.setZero();
        for_each_branch(group, [&](Branch b, const Visible& seen, Matrix<T>& p, const Column& logits) {
          p.array().colwise() *= Column(cpu::logistic(logits));
          seen.gather(o, p, head(v_[b], group));
        });
      }
    });
  }

  /// Each head of keys belongs to one thread, which adds to its gradients in the order of the queries.
  void backward() const {
    const auto pooled = [&](const Buffer& gradient) {
      return gradient.defined() ? zeros(k_[0].shape(), q_.options()) : Tensor();
    };
    const Buffers dk{pooled(op_.kc.grad), op_.ks.grad, op_.kw.grad}, dv{pooled(op_.vc.grad), op_.vs.grad, op_.vw.grad};
    cpu::parallel_for(q_.size(0) * heads_, 1, [&](Index i, Index /*end*/) {
      for (Index t = 0; t < tokens_; ++t)
        backward({(i / heads_ * tokens_ + t) * heads_ + i % heads_, q_, heads_}, dk, dv);
    });
    spread_means<T>(op_.kc.grad, dk[compression], blocks_);
    spread_means<T>(op_.vc.grad, dv[compression], blocks_);
  }

 private:
  using Column = Eigen::Array<T, Eigen::Dynamic, 1>;
  using Buffers = std::array<Buffer, branches.size()>;

  static Rows<T> head(const Buffer& x, const Group& group) { return head_of<T>(x, group.batch, group.head); }

  /// Calls `f(branch, visible keys, P, gate logits)` unless the branch sees nothing.
  template <class F>
  void for_each_branch(const Group& group, const F& f) const {
    for (const Branch b : branches) {
      const Visible seen(op_, blocks_, group, b);
      if (seen.count == 0) continue;
      Matrix<T> p = seen.dots(group.rows_of<T>(q_), head(k_[b], group));
      p *= scale_;
      for (Index r = 0; r < p.rows(); ++r) {
        Eigen::Map<cpu::RowArray<T>> row(p.row(r).data(), p.cols());
        row /= cpu::exponentials(row, row, row.maxCoeff());
      }
      f(b, seen, p, group.rows_of<T>(op_.gate_logits).col(b));
    }
  }

  void backward(const Group& group, const Buffers& dk, const Buffers& dv) const {
    const Rows<T> q = group.rows_of<T>(q_), d_o = group.rows_of<T>(op_.o.grad);
    for_each_branch(group, [&](Branch b, const Visible& seen, Matrix<T>& p, const Column& logits) {
      Matrix<T> ds = seen.dots(d_o, head(v_[b], group));
      const Column gates = cpu::logistic(logits), delta = p.cwiseProduct(ds).rowwise().sum();
      p.array().colwise() *= gates;
      ds = scale_ * p.array() * (ds.array().colwise() - delta);
      if (op_.q.wants_grad()) seen.gather(group.rows_of<T>(op_.q.grad), ds, head(k_[b], group));
      if (dk[b].defined()) seen.scatter(head(dk[b], group), ds, q);
      if (dv[b].defined()) seen.scatter(head(dv[b], group), p, d_o);
      if (!op_.gate_logits.wants_grad()) return;
      group.rows_of<T>(op_.gate_logits.grad).col(b) = gates * cpu::logistic(-logits) * delta;
    });
  }

  const Nsa& op_;
  NsaBlocks blocks_;
  Tensor q_;
  Buffers k_, v_;
  Index tokens_, heads_;
  T scale_;
};

/// Of the pooled keys that are `seen`; NaN counts as 0. These are scalar loops, since vectorised ones treat the last
/// columns differently, and equal keys must tie.
template <class T>
std::vector<double> importances(const Rows<T>& q, const Rows<T>& means, TokenRange seen, double scale) {
  const Index blocks = seen.size();
  std::vector<double> sums(blocks), weights(blocks);
  for (Index r = 0; r < q.rows(); ++r) {
    const T* query = q.row(r).data();
    double largest = -HUGE_VAL, total = 0;
    for (Index j = 0; j < blocks; ++j) {
      weights[j] = scale * std::transform_reduce(query, query + q.cols(), means.row(seen.begin + j).data(), 0.0);
      largest = std::max(largest, weights[j]);
    }
    for (double& x : weights) total += x = std::exp(x - largest);
    for (Index j = 0; j < blocks; ++j) sums[j] += weights[j] / total;
  }
  for (double& sum : sums) sum = std::fmax(sum, 0);
  return sums;
}

void choose_blocks(const NsaSelect& op, const Group& group, int own, const std::vector<double>& importance) {
  std::vector<int> chosen, others;
  for (int j = 0; j <= own; ++j) {
    if (j < op.init_blocks || j > own - op.local_blocks) {
      chosen.push_back(j);
    } else if (j < std::ssize(importance)) {
      others.push_back(j);
    }
  }
  const auto last = others.begin() + std::min(op.top_k - std::ssize(chosen), std::ssize(others));
  std::ranges::nth_element(others, last, {}, [&](int j) { return std::pair(-importance[j], j); });
  chosen.insert(chosen.end(), others.begin(), last);
  std::ranges::sort(chosen);
  chosen.resize(op.top_k, -1);
  std::ranges::copy(chosen, op.block_idx.row<int>(group.number).begin());
}

}  // namespace

void Nsa::cpu() {
  if (cu_seqlens.defined()) cpu::check_offsets(cu_seqlens, q.size(1));
  cpu::with_real(q.dtype(), [&]<class T>() { Reference<T>(*this).forward(); });
}

void Nsa::cpu_vjp() {
  cpu::with_real(q.dtype(), [&]<class T>() { Reference<T>(*this).backward(); });
}

void NsaSelect::cpu() {
  if (block_idx.given()) return;
  if (cu_seqlens.defined()) cpu::check_offsets(cu_seqlens, q.size(1));
  const NsaBlocks blocks = NsaBlocks::of(*this);
  cpu::with_real(q.dtype(), [&]<class T>() {
    const Tensor queries = q.dense(), means = block_means<T>(kc, blocks);
    cpu::parallel_for(block_idx.rows(), 64, [&](Index begin, Index end) {
      for (Index number = begin; number < end; ++number) {
        const Group group(number, queries, kc.size(2));
        const Rows<T> keys = head_of<T>(means, group.batch, group.head);
        const TokenRange history = blocks.history(static_cast<int>(group.token));
        choose_blocks(*this, group, blocks.begun(history) - 1,
                      importances(group.rows_of<T>(queries), keys, blocks.pooled(history), score_scale()));
      }
    });
  });
}

}  // namespace pb::ops
