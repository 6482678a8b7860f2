// The ops of matrix products, and the fused path of the linear ones. With W the weights above one another, A the lora_a
// likewise, B the lora_b along a diagonal and s the scale:
//
//   y = [a | s a A^T] [W | B]^T         da = [g | s g B] [W ; A]
//
// So an adapter only widens the one large GEMM, and adds no pass over its result. The right operands are dequantised or
// copied into a workspace, beside the skinny GEMMs that make the left ones: a large GEMM takes every register.
//
// Ranks are padded with zeros to multiples of 8, and a layer with no adapter has rank 0. Under dropout, each adapter
// masks a as the skinny GEMMs read it, and da starts as the sum of the adapters' masked shares.
#include <pullback/backends/cuda/gemm.h>
#include <pullback/backends/cuda/gemm/fp8_linear.h>
#include <pullback/backends/cuda/gemm/lora_dropout.h>
#include <pullback/backends/cuda/gemm/skinny_gemm.h>
#include <pullback/backends/linear.h>

namespace pb::ops {
namespace {

using cuda::BatchedCopy;
using cuda::gemm;
using cuda::SkinnyGemm;
using detail::LinearCall;

/// A layer has the rows of W from `first`, and the rows of A from `first_rank`.
struct Layer : LinearCall::Layer {
  Index first, first_rank;
  Tensor mask{};

  Tensor outputs(const Tensor& all, int axis) const { return all.narrowed(axis, first, shape()[0]); }
  Tensor ranks(const Tensor& all, int axis) const { return all.narrowed(axis, first_rank, padded_rank()); }
  Index padded_rank() const { return round_up(rank(), 8); }
  /// With the factor by which dropout scales what it keeps.
  float scale() const { return lora.dropout < 1 ? static_cast<float>(lora.scale / (1 - lora.dropout)) : 0; }
  bool drops() const { return rank() > 0 && static_cast<float>(lora.dropout) > 0; }
};

class Fused {
 public:
  Fused(Stream stream, const LinearCall& call) : stream_(stream), call_(call), k_(call.layers[0].shape()[1]) {
    for (const LinearCall::Layer& layer : call.layers) {
      layers_.push_back({layer, n_, r_});
      n_ += layer.shape()[0];
      r_ += layers_.back().padded_rank();
    }
  }

  void forward() {
    find_masks(Pass::forward);
    BatchedCopy copies;
    const Tensor w = weights(copies, 0, r_), bias = layers_[0].bias.defined() ? matrix(1, n_) : Tensor();
    const Tensor x = call_.x.as_matrix(), a = r_ > 0 || call_.gated ? matrix(x.rows(), k_ + r_) : x;
    if (r_ > 0) call_.low_rank->set(empty({x.rows(), r_}, x.options()));
    std::vector<SkinnyGemm> products;
    for (const Layer& layer : layers_) {
      if (bias.defined()) copies.copy(layer.outputs(bias, 1), layer.bias);
      if (r_ == 0) continue;
      const Tensor b = layer.outputs(w, 0).narrowed(1, k_, r_);
      const Index end = layer.first_rank + layer.padded_rank();
      copies.zero(b.narrowed(1, 0, layer.first_rank));
      copies.zero(b.narrowed(1, end, r_ - end));
      if (layer.rank() == 0) continue;
      copies.copy(layer.ranks(b, 1), layer.lora.b);
      products.push_back({.count = k_,
                          .right = layer.lora.a.transposed(),
                          .by_rows = layer.ranks(a.narrowed(1, k_, r_), 1),
                          .by_rows_copy = layer.ranks(*call_.low_rank, 1),
                          .scale = layer.scale(),
                          .mask = layer.mask});
    }
    cuda::skinny_gemm(stream_, {x, call_.gated, call_.activation, a.narrowed(1, 0, k_)}, products, copies);
    gemm(stream_, call_.y.as_matrix(), a, w.transposed(), {.bias = bias.defined() ? bias.reshaped({n_}) : bias});
  }

  void backward() {
    find_masks(Pass::vjp);
    const Tensor g = call_.y.grad.as_matrix(), x = call_.x.as_matrix();
    const bool wants_da = call_.x.wants_grad() || call_.gated, trains_a = trains(&Layer::d_lora_a);
    const bool drops = std::ranges::any_of(layers_, &Layer::drops);
    // Copying g beside s g B must move less than writing da and reading it back, and the skinny GEMMs must read all g.
    const bool widens = wants_da && n_ < 2 * k_ && !drops && std::ranges::all_of(layers_, &Layer::rank);
    // swiglu's VJP reads da and the mask anyway, so it can add a lone adapter's share.
    const bool defers = drops && call_.gated && layers_.size() == 1 && r_ <= cuda::most_fused_rank && trains_a;
    const Tensor wide = matrix(g.rows(), widens ? n_ + r_ : r_), h = wide.narrowed(1, wide.cols() - r_, r_);
    BatchedCopy copies;
    const Tensor w = wants_da ? weights(copies, r_, 0) : Tensor();
    std::vector<SkinnyGemm> with_g, with_a;
    std::vector<cuda::MaskedGemm> shares;
    for (const Layer& layer : layers_) {
      if (layer.d_bias != nullptr) *layer.d_bias = sum_to(layer.outputs(g, 1), layer.bias.shape(), DType::fp32);
      const Index rank = layer.rank(), count = layer.shape()[0];
      const Tensor d_a = gradient({rank, k_}, layer.d_lora_a), d_b = gradient({count, rank}, layer.d_lora_b);
      if (rank == 0) continue;
      const Tensor own_h = layer.ranks(h, 1);
      with_g.push_back({.first = layer.first,
                        .count = count,
                        .right = layer.lora.b,
                        .by_rows = own_h,
                        .scale = layer.scale(),
                        .left = layer.ranks(*call_.low_rank, 1),
                        .by_cols = d_b.transposed()});
      if (trains_a) with_a.push_back({.count = k_, .left = own_h, .by_cols = d_a, .mask = layer.mask});
      if (defers) with_a.back().back = layer.lora.a;
      if (!wants_da || defers) continue;
      const Tensor a = layer.ranks(w.narrowed(0, n_, r_), 0);
      copies.copy(a.narrowed(0, 0, rank), layer.lora.a);
      copies.zero(a.narrowed(0, rank, a.size(0) - rank));
      if (drops) shares.push_back({own_h, a, layer.mask});
    }
    cuda::skinny_gemm(stream_, {.x = g, .copy = widens ? wide.narrowed(1, 0, n_) : Tensor()}, with_g, copies);

    Tensor dx = wants_da ? empty({g.rows(), k_}, g.options()) : Tensor();
    if (widens) {
      gemm(stream_, dx, wide, w);
    } else if (wants_da) {
      cuda::sum_masked_gemms(stream_, dx, shares);
      if (r_ > 0 && !drops) gemm(stream_, dx, h, w.narrowed(0, n_, r_));
      gemm(stream_, dx, g, w.narrowed(0, 0, n_), {.accumulate = r_ > 0 && !defers});
    }

    cuda::SkinnyInput input{x, call_.gated, call_.activation};
    if (call_.gated) {
      input.cotangent = std::exchange(dx, input.gradient = empty(x.shape(), x.options()));
      if (trains(&Layer::d_matrix)) input.copy = empty({x.rows(), k_}, x.options());
    }
    cuda::skinny_gemm(stream_, input, with_a);
    if (call_.x.wants_grad()) call_.x.grad = dx.reshaped(call_.x.shape());
    if (trains(&Layer::d_matrix)) weight_gradients(g, call_.gated ? input.copy : x);
  }

 private:
  bool trains(Buffer* LinearCall::Layer::* gradient) const { return std::ranges::any_of(layers_, gradient); }

  /// The VJP draws them again only if the op has no field to keep them in.
  void find_masks(Pass pass) {
    const Index count = std::ranges::count_if(layers_, &Layer::drops), words = ceil_div(call_.x.rows() * k_, 32);
    if (count == 0) return;
    const bool draws = pass == Pass::forward || call_.masks == nullptr;
    const Tensor all = draws ? empty({count * words}, call_.x.options(DType::int32)) : Tensor(*call_.masks);
    if (draws && call_.masks != nullptr) call_.masks->set(all);
    Index next = 0;
    for (Layer& layer : layers_) {
      if (!layer.drops()) continue;
      layer.mask = all.narrowed(0, words * next++, words);
      if (draws) cuda::draw_mask(stream_, layer.mask, layer.key, layer.lora.dropout);
    }
  }

  /// Rows start on a line of the cache.
  Tensor matrix(Index rows, Index cols) const {
    return empty({rows, round_up(cols, 64)}, call_.x.options()).narrowed(1, 0, cols);
  }

  /// W with room below it and beside it, once `copies` is launched.
  Tensor weights(BatchedCopy& copies, Index more_rows, Index more_cols) const {
    if (layers_.size() == 1 && r_ == 0 && !layers_[0].is_quantized()) return get<Tensor>(layers_[0].matrix);
    Tensor all = matrix(n_ + more_rows, k_ + more_cols);
    for (const Layer& layer : layers_)
      std::visit([&](const auto& w) { copies.copy(layer.outputs(all, 0).narrowed(1, 0, k_), w); }, layer.matrix);
    return all;
  }

  /// An adapter's is computed even if it is not wanted, since it takes no pass of its own.
  static Tensor gradient(const Shape& shape, Buffer* wanted) {
    Tensor made = empty(shape, {DType::fp32, Device::cuda});
    if (wanted != nullptr) *wanted = made;
    return made;
  }

  /// A small weight's GEMM would not fill the card. But the tape copies a gradient that is part of a larger one.
  void weight_gradients(const Tensor& g, const Tensor& a) const {
    constexpr Index large_weight = Index{3} << 19;
    const bool together = layers_.size() > 1 && n_ * k_ < large_weight * std::ssize(layers_);
    const Tensor all = together ? empty({n_, k_}, a.options(DType::fp32)) : Tensor();
    if (together) gemm(stream_, all, g.transposed(), a);
    for (const Layer& layer : layers_) {
      if (layer.d_matrix == nullptr) continue;
      if (together) {
        *layer.d_matrix = layer.outputs(all, 0);
      } else {
        gemm(stream_, gradient(layer.shape(), layer.d_matrix), layer.outputs(g, 1).transposed(), a);
      }
    }
  }

  Stream stream_;
  const LinearCall& call_;
  Index k_, n_ = 0, r_ = 0;
  std::vector<Layer> layers_;
};

/// A lone weight is fused only for the sake of its adapter.
void run(Stream stream, const LinearCall& call, Pass pass) {
  const LinearCall::Layer& layer = call.layers[0];
  if (layer.rank() > 0 && layer.is_fusable(call.x) && layer.is_worth_copying(call.x))
    return pass == Pass::forward ? Fused(stream, call).forward() : Fused(stream, call).backward();
  const auto multiply = [=](const Tensor& c, const Tensor& a, const Tensor& b, const cuda::GemmOptions& options) {
    gemm(stream, c, a, b, options);
  };
  pass == Pass::forward ? call.forward(multiply) : call.backward(multiply);
}

}  // namespace

void Matmul::cuda(Stream stream) { gemm(stream, y, batched(a), batched(b)); }
void Linear::cuda(Stream stream) { run(stream, LinearCall(*this), Pass::forward); }
void Linear::cuda_vjp(Stream stream) { run(stream, LinearCall(*this), Pass::vjp); }
void LoraLinear::cuda(Stream stream) { run(stream, LinearCall(*this), Pass::forward); }
void LoraLinear::cuda_vjp(Stream stream) { run(stream, LinearCall(*this), Pass::vjp); }
void Nf4Linear::cuda(Stream stream) { run(stream, LinearCall(*this), Pass::forward); }
void Nf4Linear::cuda_vjp(Stream stream) { run(stream, LinearCall(*this), Pass::vjp); }
void StackedLinear::cuda(Stream stream) {
  if (fp8) return cuda::fp8_linear(stream, LinearCall(*this));
  Fused(stream, LinearCall(*this)).forward();
}
void StackedLinear::cuda_vjp(Stream stream) {
  if (fp8) return cuda::fp8_linear_vjp(stream, LinearCall(*this));
  Fused(stream, LinearCall(*this)).backward();
}

}  // namespace pb::ops
