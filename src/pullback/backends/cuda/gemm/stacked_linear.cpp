// With W the weights above one another, A the lora_a likewise, B the lora_b along a diagonal and s the scale:
//
//   y = [a | s a A^T] [W | B]^T         da = [g | s g B] [W ; A]
//
// So an adapter only widens the one large product, and adds no pass over its result. The right operands are decoded or
// copied into a workspace, and `skinny_gemm` makes the left ones. It is beside those skinny GEMMs that the
// decoding runs: a large product takes every register of the card.
#include <pullback/backends/cuda/gemm.h>
#include <pullback/backends/cuda/gemm/batched_copy.h>
#include <pullback/backends/cuda/gemm/skinny_gemm.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/stacked_linear.h>

namespace pb::ops {
namespace {

using cuda::BatchedCopy;
using cuda::gemm;
using cuda::SkinnyGemm;

/// Layer `index` has the rows of W from `first`, and the rows of A from `first_rank`.
struct Layer {
  std::size_t index;
  Index first, count, first_rank, rank;

  Tensor outputs(const Tensor& all, int axis) const { return all.narrowed(axis, first, count); }
  Tensor ranks(const Tensor& all, int axis) const { return all.narrowed(axis, first_rank, rank); }
};

class Stack {
 public:
  Stack(Stream stream, StackedLinear& op) : stream_(stream), op_(op), x_(op.x.as_matrix()), k_(op.in_features()) {
    for (std::size_t i = 0; i < op.out_features.size(); ++i) {
      layers_.push_back({i, n_, op.out_features[i], r_, op.lora_a.empty() ? 0 : op.lora_a[i].size(0)});
      n_ += layers_.back().count;
      r_ += layers_.back().rank;
    }
  }

  void forward() const {
    BatchedCopy copies;
    const Tensor w = weights(copies, 0, r_), bias = op_.biases.empty() ? Tensor() : matrix(1, n_);
    const Tensor a = r_ > 0 || op_.gated ? matrix(x_.rows(), k_ + r_) : x_;
    if (r_ > 0) op_.low_rank = empty({x_.rows(), r_}, x_.options());
    std::vector<SkinnyGemm> products;
    for (const Layer& layer : layers_) {
      if (bias.defined()) copies.copy(layer.outputs(bias, 1), op_.biases[layer.index]);
      if (r_ == 0) continue;
      const Tensor b = layer.outputs(w, 0).narrowed(1, k_, r_);
      copies.zero(b.narrowed(1, 0, layer.first_rank));
      copies.copy(layer.ranks(b, 1), op_.lora_b[layer.index]);
      copies.zero(b.narrowed(1, layer.first_rank + layer.rank, r_ - layer.first_rank - layer.rank));
      products.push_back({0, k_, op_.lora_a[layer.index].transposed(), layer.ranks(a.narrowed(1, k_, r_), 1),
                          layer.ranks(op_.low_rank, 1), scale()});
    }
    if (op_.gated && r_ == 0) products.push_back({0, k_});
    cuda::skinny_gemm(stream_, {x_, op_.gated, a.narrowed(1, 0, k_)}, products, copies);
    gemm(stream_, op_.y.as_matrix(), a, w.transposed(), {.bias = bias.defined() ? bias.reshaped({n_}) : bias});
  }

  void backward() const {
    const Tensor g = op_.y.grad.as_matrix();
    const bool wants_da = op_.x.wants_grad() || op_.gated;
    // Copying g beside s g B pays only if it is smaller than da. Otherwise da starts as s g B A.
    const bool widens = wants_da && r_ > 0 && n_ < k_;
    const Tensor wide = matrix(g.rows(), widens ? n_ + r_ : r_), h = wide.narrowed(1, wide.cols() - r_, r_);
    BatchedCopy copies;
    const Tensor w = wants_da ? weights(copies, r_, 0) : Tensor();
    std::vector<SkinnyGemm> with_g, with_a;
    for (const Layer& layer : layers_) {
      if (!op_.biases.empty() && op_.biases[layer.index].wants_grad()) {
        op_.biases[layer.index].grad = sum_to(layer.outputs(g, 1), {layer.count}, DType::fp32);
      }
      if (r_ == 0) continue;
      Field &a = op_.lora_a[layer.index], &b = op_.lora_b[layer.index];
      if (wants_da) copies.copy(layer.ranks(w.narrowed(0, n_, r_), 0), a);
      with_g.push_back({layer.first,
                        layer.count,
                        b,
                        layer.ranks(h, 1),
                        {},
                        scale(),
                        layer.ranks(op_.low_rank, 1),
                        gradient(b).transposed()});
      with_a.push_back({.count = k_, .left = layer.ranks(h, 1), .by_cols = gradient(a)});
    }
    cuda::skinny_gemm(stream_, {.x = g, .copy = widens ? wide.narrowed(1, 0, n_) : Tensor()}, with_g, copies);

    Tensor dx = wants_da ? empty({g.rows(), k_}, g.options()) : Tensor();
    if (widens) {
      gemm(stream_, dx, wide, w);
    } else if (wants_da) {
      if (r_ > 0) gemm(stream_, dx, h, w.narrowed(0, n_, r_));
      gemm(stream_, dx, g, w.narrowed(0, 0, n_), {.accumulate = r_ > 0});
    }

    const bool trains_weights = std::ranges::any_of(op_.weights, &Field::wants_grad);
    cuda::SkinnyInput source{x_, op_.gated};
    if (op_.gated) {
      source.cotangent = std::exchange(dx, source.gradient = empty(x_.shape(), x_.options()));
      if (trains_weights) source.copy = empty({x_.rows(), k_}, x_.options());
      if (r_ == 0) with_a.push_back({0, k_});
    }
    cuda::skinny_gemm(stream_, source, with_a);
    if (op_.x.wants_grad()) op_.x.grad = dx.reshaped(op_.x.shape());
    if (trains_weights) weight_gradients(g, op_.gated ? source.copy : x_);
  }

 private:
  float scale() const { return static_cast<float>(op_.lora_scale); }

  /// Rows start on a line of the cache.
  Tensor matrix(Index rows, Index cols) const {
    return empty({rows, round_up(cols, 64)}, x_.options()).narrowed(1, 0, cols);
  }

  /// W with room below it and beside it, once `copies` is launched.
  Tensor weights(BatchedCopy& copies, Index more_rows, Index more_cols) const {
    if (op_.weights.size() == 1 && r_ == 0) return op_.weights[0];
    Tensor all = matrix(n_ + more_rows, k_ + more_cols);
    for (const Layer& layer : layers_) {
      const Tensor place = layer.outputs(all, 0).narrowed(1, 0, k_);
      const std::size_t i = layer.index;
      op_.weights.empty() ? copies.dequantize(place, op_.packed[i], op_.absmax[i], op_.block_size)
                          : copies.copy(place, op_.weights[i]);
    }
    return all;
  }

  /// It is computed even if it is not wanted, since it takes no pass of its own.
  static Tensor gradient(Field& input) {
    Tensor made = empty(input.shape(), input.options(DType::fp32));
    if (input.wants_grad()) input.grad = made;
    return made;
  }

  /// A small weight's product would not fill the card. But the tape copies a gradient that is part of a larger one.
  void weight_gradients(const Tensor& g, const Tensor& a) const {
    constexpr Index large_weight = Index{3} << 19;
    const bool together = layers_.size() > 1 && n_ * k_ < large_weight * std::ssize(layers_);
    const Tensor all = together ? empty({n_, k_}, a.options(DType::fp32)) : Tensor();
    if (together) gemm(stream_, all, g.transposed(), a);
    for (const Layer& layer : layers_) {
      Field& weight = op_.weights[layer.index];
      if (!weight.wants_grad()) continue;
      if (together) {
        weight.grad = layer.outputs(all, 0);
      } else {
        gemm(stream_, gradient(weight), layer.outputs(g, 1).transposed(), a);
      }
    }
  }

  Stream stream_;
  StackedLinear& op_;
  Tensor x_;
  Index k_, n_ = 0, r_ = 0;
  std::vector<Layer> layers_;
};

}  // namespace

void StackedLinear::cuda(Stream stream) { Stack(stream, *this).forward(); }

void StackedLinear::cuda_vjp(Stream stream) { Stack(stream, *this).backward(); }

}  // namespace pb::ops
