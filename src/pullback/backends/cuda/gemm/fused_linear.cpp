// With W the weights above one another, A the lora_a likewise, B the lora_b along a diagonal and s the scale, an
// adapter adds no pass over the result of the one large GEMM. An NF4 weight is rounded as it is decoded anyway, so
// there it is *merged*:
//
//   y = a (W + s B A)^T                 da = g (W + s B A)
//
// A dense weight would lose a small update in that rounding, and dropout masks the adapter alone. They *widen* the
// GEMM:
//
//   y = [a | s a A^T] [W | B]^T         da = [g | s g B] [W ; A]
//
// The right operands are then dequantised or copied into a workspace, beside the skinny GEMMs that make the left ones:
// a large GEMM takes every register. Ranks are padded with zeros to multiples of 8, and a layer with no adapter has
// rank 0. Under dropout, each adapter masks a as the skinny GEMMs read it, and da starts as the sum of the adapters'
// masked shares.
#include <pullback/autograd/kernel_run.h>
#include <pullback/backends/cuda/gemm.h>
#include <pullback/backends/cuda/gemm/adapter_gradients.h>
#include <pullback/backends/cuda/gemm/fused_linear.h>
#include <pullback/backends/cuda/gemm/fusion.h>
#include <pullback/backends/cuda/gemm/glu_product.h>
#include <pullback/backends/cuda/gemm/lora_dropout.h>
#include <pullback/backends/cuda/gemm/merged_weight.h>
#include <pullback/backends/cuda/gemm/rope_product.h>
#include <pullback/backends/cuda/gemm/skinny_gemm.h>

namespace pb::cuda {
namespace {

using detail::LinearCall;

constexpr Index fewest_merged_rows = 1024;  // with fewer, the skinny GEMMs hide under the decoding
constexpr TensorOptions bf16{DType::bf16, Device::cuda};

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

/// Rows start on a line of the cache.
Tensor matrix(Index rows, Index cols) { return empty({rows, round_up(cols, 64)}, bf16).narrowed(1, 0, cols); }

/// The layers that read x, or else an MLP's last.
class Stack {
 public:
  Stack(Stream stream, const LinearCall& call, bool last)
      : stream_(stream),
        given_(call.stack(last)),
        low_rank_(last ? call.last_low_rank : call.low_rank),
        masks_(last ? call.last_masks : call.masks),
        residual_(last == call.mlp ? call.residual : Tensor()),
        gated_(last || call.gated),
        activation_(call.activation),
        k_(given_[0].shape()[1]) {
    for (const LinearCall::Layer& layer : given_) {
      layers_.push_back({layer, n_, r_});
      n_ += layer.shape()[0];
      r_ += layers_.back().padded_rank();
    }
    drops_ = std::ranges::any_of(layers_, &Layer::drops);
    // With lora_a frozen, the tape may keep only x A^T, and not x.
    const auto trains_b_alone = [](const Layer& layer) {
      return layer.d_lora_b != nullptr && layer.d_lora_a == nullptr;
    };
    merges_ = r_ > 0 && !drops_ && layers_[0].is_quantized() && call.x.rows() >= fewest_merged_rows &&
              std::ranges::none_of(layers_, trains_b_alone);
    if (merges_) r_ = 0;
  }

  Index outputs() const { return n_; }
  bool has_bias() const { return layers_[0].bias.defined(); }
  /// For the choice of path.
  Fusion fusion(std::string_view name, Index rows) const {
    return {name, rows, n_, k_, 8 * r_ + (merges_ ? 4 : 0) + (drops_ ? 2 : 0) + (trains(&Layer::d_matrix) ? 1 : 0)};
  }

  void forward(const Tensor& x, const Tensor& y) {
    const Tensor a = r_ > 0 || gated_ ? matrix(x.rows(), k_ + r_) : x;
    multiply({x, gated_, activation_, a.narrowed(1, 0, k_)}, a, y);
  }

  /// y from `last`, whose input is the epilogue of this stack's GEMM. `both` may be undefined.
  template <KernelPath Path>
  void forward(const Tensor& x, const Tensor& both, Stack& last, const Tensor& y) {
    const Tensor a = r_ > 0 ? matrix(x.rows(), k_ + r_) : x, wide = matrix(x.rows(), last.k_ + last.r_);
    const Glu glu{activation_, both, wide.narrowed(1, 0, last.k_)};
    if (layers_.size() == 2 && r_ == 0 && !layers_[0].is_quantized() && layers_[0].shape()[0] == last.k_) {
      glu_product<Path>(stream_, glu, a, get<Tensor>(layers_[0].matrix), get<Tensor>(layers_[1].matrix));
    } else {
      const Tensor w = prepare({.x = x, .copy = a.narrowed(1, 0, k_)}, a);
      glu_product<Path>(stream_, glu, a, w.narrowed(0, 0, last.k_), w.narrowed(0, last.k_, last.k_));
    }
    last.multiply({glu.hidden}, wide, y);
  }

  /// The results of `op`, with RoPE as the epilogue of this stack's GEMM.
  template <KernelPath Path>
  void forward_with_rope(const Tensor& x, const ops::QkvRope& op) {
    const Tensor a = r_ > 0 ? matrix(x.rows(), k_ + r_) : x, bias = has_bias() ? matrix(1, n_) : Tensor();
    const auto fills_tiles = [](const Layer& layer) { return layer.shape()[0] % rope_weight_rows == 0; };
    const bool in_place = r_ == 0 && !has_bias() && !layers_[0].is_quantized() && layers_.size() <= 3 &&
                          std::ranges::all_of(layers_, fills_tiles);
    const std::vector<Tensor> w =
        in_place ? op.weights.tensors() : std::vector{prepare({.x = x, .copy = a.narrowed(1, 0, k_)}, a, bias)};
    rope_product<Path>(stream_, op, a, w, bias);
  }

  /// Sets the layers' gradients, and returns that of x if it is wanted.
  Tensor backward(const Tensor& x, const Tensor& g, bool wants_dx) {
    find_masks(Pass::vjp, x.rows());
    for (const Layer& layer : layers_) {
      if (layer.d_bias != nullptr) *layer.d_bias = sum_to(layer.outputs(g, 1), layer.bias.shape(), DType::fp32);
    }
    if (!gated_ || (r_ > 0 && !widens())) return pull_back<KernelPath::general>(x, g, wants_dx || gated_);
    Tensor dx;
    run_fused_or_not(stream_, fusion("swiglu vjp", x.rows()), [&]<KernelPath Path>() {
      dx = {};  // a run that is timed must not hold two
      dx = pull_back<Path>(x, g, true);
    });
    return dx;
  }

 private:
  bool trains(Buffer* LinearCall::Layer::* gradient) const { return std::ranges::any_of(layers_, gradient); }

  /// Copying g beside s g B must move less than writing da and reading it back, and the skinny GEMMs must read all g.
  bool widens() const { return r_ > 0 && n_ < 2 * k_ && !drops_ && std::ranges::all_of(layers_, &Layer::rank); }

  void multiply(const SkinnyInput& input, const Tensor& a, const Tensor& y) {
    const Tensor bias = has_bias() ? matrix(1, n_) : Tensor(), w = prepare(input, a, bias);
    const Tensor offsets = has_bias() ? bias.reshaped({n_}) : bias;
    const Tensor addend = residual_.defined() ? residual_.as_matrix() : Tensor();
    gemm(stream_, y, a, w.transposed(), {.bias = offsets, .addend = addend});
  }

  /// Completes the left operand `a` and any `bias`, and returns the right operand.
  Tensor prepare(const SkinnyInput& input, const Tensor& a, const Tensor& bias = {}) {
    find_masks(Pass::forward, a.rows());
    BatchedCopy copies;
    Tensor w = weights(copies, 0, r_);
    if (r_ > 0) low_rank_->set(empty({a.rows(), r_}, bf16));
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
                          .by_rows_copy = layer.ranks(*low_rank_, 1),
                          .scale = layer.scale(),
                          .mask = layer.mask});
    }
    skinny_gemm(stream_, input, products, copies);
    return w;
  }

  /// On a tuned path, swiglu's VJP is the epilogue of the GEMM.
  template <KernelPath Path>
  Tensor pull_back(const Tensor& x, const Tensor& g, bool wants_da) {
    const bool widens = wants_da && this->widens(), trains_a = r_ > 0 && trains(&Layer::d_lora_a);
    const bool trains_merged = merges_ && (trains(&Layer::d_lora_a) || trains(&Layer::d_lora_b));
    // swiglu's VJP reads da and the mask anyway, so it can add a lone adapter's share.
    const bool defers = drops_ && gated_ && layers_.size() == 1 && r_ <= most_fused_rank && trains_a;
    const Tensor wide = matrix(g.rows(), widens ? n_ + r_ : r_), h = wide.narrowed(1, wide.cols() - r_, r_);
    BatchedCopy copies;
    const Tensor w = wants_da ? weights(copies, r_, 0) : Tensor();
    std::vector<SkinnyGemm> with_g, with_a;
    std::vector<MaskedGemm> shares;
    for (const Layer& layer : layers_) {
      if (merges_) break;
      const Index rank = layer.rank(), count = layer.shape()[0];
      const Tensor d_a = gradient({rank, k_}, layer.d_lora_a), d_b = gradient({count, rank}, layer.d_lora_b);
      if (rank == 0) continue;
      const Tensor own_h = layer.ranks(h, 1);
      with_g.push_back({.first = layer.first,
                        .count = count,
                        .right = layer.lora.b,
                        .by_rows = own_h,
                        .scale = layer.scale(),
                        .left = layer.ranks(*low_rank_, 1),
                        .by_cols = d_b.transposed()});
      if (trains_a) with_a.push_back({.count = k_, .left = own_h, .by_cols = d_a, .mask = layer.mask});
      if (defers) with_a.back().back = layer.lora.a;
      if (!wants_da || defers) continue;
      const Tensor a = layer.ranks(w.narrowed(0, n_, r_), 0);
      copies.copy(a.narrowed(0, 0, rank), layer.lora.a);
      copies.zero(a.narrowed(0, rank, a.size(0) - rank));
      if (drops_) shares.push_back({own_h, a, layer.mask});
    }
    skinny_gemm(stream_, {.x = g, .copy = widens ? wide.narrowed(1, 0, n_) : Tensor()}, with_g, copies);

    const bool needs_a = trains(&Layer::d_matrix) || trains_merged || (Path != KernelPath::general && trains_a);
    const Tensor a = !gated_ ? x : needs_a ? empty({x.rows(), k_}, bf16) : Tensor();
    Tensor dx;
    if constexpr (Path != KernelPath::general) {
      dx = empty(x.shape(), bf16);
      glu_product_vjp<Path>(stream_, {activation_, x, a}, widens ? wide : g, w, dx);
      skinny_gemm(stream_, {a}, with_a);
    } else {
      dx = wants_da ? empty({g.rows(), k_}, bf16) : Tensor();
      if (widens) {
        gemm(stream_, dx, wide, w);
      } else if (wants_da) {
        sum_masked_gemms(stream_, dx, shares);
        if (r_ > 0 && !drops_) gemm(stream_, dx, h, w.narrowed(0, n_, r_));
        gemm(stream_, dx, g, w.narrowed(0, 0, n_), {.accumulate = r_ > 0 && !defers});
      }
      SkinnyInput input{x, gated_, activation_};
      if (gated_) {
        input.cotangent = std::exchange(dx, input.gradient = empty(x.shape(), bf16));
        input.copy = a;
      }
      skinny_gemm(stream_, input, with_a);
    }
    if (trains_merged) adapter_gradients(stream_, given_, a, g);
    if (trains(&Layer::d_matrix)) weight_gradients(g, a);
    return dx;
  }

  /// The VJP draws them again only if the op has no field to keep them in.
  void find_masks(Pass pass, Index rows) {
    const Index count = std::ranges::count_if(layers_, &Layer::drops), words = ceil_div(rows * k_, 32);
    if (count == 0) return;
    const bool draws = pass == Pass::forward || masks_ == nullptr;
    const Tensor all = draws ? empty({count * words}, {DType::int32, Device::cuda}) : Tensor(*masks_);
    if (draws && masks_ != nullptr) masks_->set(all);
    Index next = 0;
    for (Layer& layer : layers_) {
      if (!layer.drops()) continue;
      layer.mask = all.narrowed(0, words * next++, words);
      if (draws) draw_mask(stream_, layer.mask, layer.key, layer.lora.dropout);
    }
  }

  /// W with room below it and beside it, once `copies` is launched.
  Tensor weights(BatchedCopy& copies, Index more_rows, Index more_cols) const {
    if (merges_) return merged_weight(stream_, given_);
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

  /// A small weight's GEMM would not fill the card, so such layers share one. Each gradient must own its memory, so
  /// they are then copied apart, while they are still in the cache.
  void weight_gradients(const Tensor& g, const Tensor& a) const {
    constexpr Index large_weight = Index{1} << 21;
    const bool together = layers_.size() > 1 && n_ * k_ < large_weight * std::ssize(layers_);
    const Tensor all = together ? empty({n_, k_}, a.options(DType::fp32)) : Tensor();
    if (together) gemm(stream_, all, g.transposed(), a);
    BatchedCopy copies;
    for (const Layer& layer : layers_) {
      if (layer.d_matrix == nullptr) continue;
      const Tensor own = gradient(layer.shape(), layer.d_matrix);
      together ? copies.copy(own, layer.outputs(all, 0)) : gemm(stream_, own, layer.outputs(g, 1).transposed(), a);
    }
    if (together) copies.launch(stream_);
  }

  Stream stream_;
  std::span<const LinearCall::Layer> given_;
  Field *low_rank_, *masks_;
  Tensor residual_;
  bool gated_, drops_ = false, merges_ = false;
  GluActivation activation_;
  Index k_, n_ = 0, r_ = 0;  ///< r_ counts the ranks that widen the GEMM.
  std::vector<Layer> layers_;
};

}  // namespace

void fused_linear(Stream stream, const LinearCall& call) {
  const Tensor x = call.x.as_matrix(), y = call.y.as_matrix();
  Stack first(stream, call, false);
  if (!call.mlp) return first.forward(x, y);
  Stack last(stream, call, true);
  const Shape inner{x.rows(), first.outputs()};
  if (detail::is_training()) call.inner->set(empty(inner, bf16));
  const auto run = [&]<KernelPath Path>() {
    if constexpr (Path != KernelPath::general) {
      first.forward<Path>(x, *call.inner, last, y);
    } else {
      const Tensor both = call.inner->defined() ? Tensor(*call.inner) : empty(inner, bf16);
      first.forward(x, both);
      last.forward(both, y);
    }
  };
  first.has_bias() ? run.operator()<KernelPath::general>()
                   : run_fused_or_not(stream, first.fusion("swiglu", x.rows()), run);
}

void fused_qkv_rope(Stream stream, const LinearCall& call, const ops::QkvRope& op) {
  const Tensor x = call.x.as_matrix();
  Stack stack(stream, call, false);
  run_fused_or_not(stream, stack.fusion("rope", x.rows()), [&]<KernelPath Path>() {
    if constexpr (Path != KernelPath::general) {
      stack.forward_with_rope<Path>(x, op);
    } else {
      ops::SplitRope rotation = op.rotation(empty(op.stacked_shape(), bf16));
      rotation.q = op.q, rotation.k = op.k, rotation.v = op.v;
      stack.forward(x, rotation.x.as_matrix());
      rotation.cuda(stream);
    }
  });
}

void fused_linear_vjp(Stream stream, const LinearCall& call) {
  Tensor g = call.y.grad.as_matrix();
  if (call.mlp) g = Stack(stream, call, true).backward(*call.inner, g, true);
  const Tensor dx = Stack(stream, call, false).backward(call.x.as_matrix(), g, call.x.wants_grad());
  if (call.x.wants_grad()) call.x.grad = dx.reshaped(call.x.shape());
}

}  // namespace pb::cuda
