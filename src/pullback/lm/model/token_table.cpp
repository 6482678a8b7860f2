// With one-hot columns M that mark the trained rows, and their changes C, the table is W + M C. So it is stored as the
// constant [W M], and
//
//   row(id) = W[id] + M[id] C        logits(h) = [h, h C^T] [W M]^T
//
// which gives C its gradient for a few more columns in the head's product. A step neither copies the table nor
// makes a gradient of its size.
#include <pullback/autograd/tape.h>
#include <pullback/lm/block.h>
#include <pullback/lm/model/token_table.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/concat.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/cross_entropy.h>
#include <pullback/ops/gather.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/unary.h>
#include <pullback/ops/view.h>

#include <cmath>

namespace pb::lm {
namespace {

constexpr Index column_multiple = 64;  // keeps the rows aligned for the fastest GEMM kernels

/// Adam moves each element by about the learning rate, whatever its size, and the usual rates suit weights of the usual
/// initial size. SmolLM2's table is seven times that, and its rows would hardly move in a short run.
double size_over_usual(const Tensor& table) {
  const Tensor sample = slice(table, 0, 0, table.size(0), ceil_div(table.size(0), 1024));
  const double size = std::sqrt(mean(square(to(sample, DType::fp32))).item());
  return std::isfinite(size) ? std::max(1.0, std::round(size / initial_deviation)) : 1;
}

}  // namespace

TokenTable::TokenTable(Tensor weight) : weight_(parameter("weight", std::move(weight))) {}

void TokenTable::train_rows(const std::vector<Index>& tokens) {
  require(!rows_.defined() && !tokens.empty(), "train_rows: it is called once, with at least one token");
  const Untaped untaped;
  const Tensor table = weight_.detached();
  const Index width = table.cols(), count = std::ssize(tokens);
  const Tensor marked = zeros({table.rows(), width + round_up(count, column_multiple)}, options());
  const Tensor original = empty({count, width}, table.options(widened(table.dtype())));
  assign(marked.narrowed(1, 0, width), table);
  for (Index i = 0; i < count; ++i) {
    assign(original.narrowed(0, i, 1), table.narrowed(0, tokens[i], 1));
    fill(marked.narrowed(0, tokens[i], 1).narrowed(1, width + i, 1), 1);
  }

  weight_.self() = marked.narrowed(1, 0, width).self();  // the same parameter, but frozen; its first storage is freed
  marked_ = marked;
  original_rows_ = original;
  rows_ = parameter(rows_name, original.copy());
  lr_scale_ = size_over_usual(table);
}

Tensor TokenTable::changes() const {
  require(!weight_.wants_grad(), "a table with trainable tokens must stay frozen; merge the adapter first");
  const Index unused = marked_.cols() - weight_.cols() - rows_.rows();
  return pad(to(rows_ - original_rows_, weight_.dtype()), 0, 0, unused);
}

Tensor TokenTable::extended(const Tensor& hidden) const {
  return rows_.defined() ? concat({hidden, linear(hidden, changes())}, -1) : hidden;
}

Tensor TokenTable::operator()(const Tensor& ids) const {
  Tensor found = embedding(operand(), ids);
  if (!rows_.defined()) return found;
  const std::vector<Tensor> parts = split(found, {weight_.cols(), marked_.cols() - weight_.cols()}, -1);
  return parts[0] + linear(parts[1], transpose(changes()));
}

Tensor TokenTable::logits(const Tensor& hidden, std::optional<double> cap) const {
  const Tensor z = linear(extended(hidden), operand());
  return cap ? to(tanh(widened(z) / *cap) * *cap, z.dtype()) : z;
}

Tensor TokenTable::loss(const Tensor& hidden, const Tensor& targets, Index ignore_index,
                        std::optional<double> cap) const {
  return linear_cross_entropy(extended(hidden), operand(), targets, ignore_index, cap);
}

}  // namespace pb::lm
