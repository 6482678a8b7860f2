#include <pullback/autograd/call_site.h>
#include <pullback/nn/ttt_layer.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/concat.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/cumsum.h>
#include <pullback/ops/random.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/swiglu.h>
#include <pullback/ops/unary.h>
#include <pullback/ops/view.h>

#include <cmath>

namespace pb {
namespace {

/// x / (|x| + eps) over the last axis. The term under the root only keeps the gradient of a zero vector finite.
Tensor unit(const Tensor& x) {
  const Tensor wide = to(x, widened(x.dtype()));
  return to(wide / (sqrt(sum(square(wide), -1, true) + 1e-30) + TttLayer::eps), x.dtype());
}

/// x [1, L, width], with zeros after the last sequence. Its VJP clears the same rows of the cotangent.
Tensor without_padding(const Tensor& x, const Tensor& cu_seqlens) {
  if (!cu_seqlens.defined()) return x;
  require(x.rank() == 3 && x.size(0) == 1, "ttt layer: cu_seqlens needs one row, [1, L, width], got x: ", x);
  require(cu_seqlens.rank() == 1 && cu_seqlens.numel() > 0 && cu_seqlens.device() == x.device(),
          "ttt layer: cu_seqlens must be N + 1 offsets on the device of x, ", x.device(), ", got ", cu_seqlens, " on ",
          cu_seqlens.device());
  const Tensor count = cumsum(ones({1, x.size(1), 1}, {DType::int32, x.device()}), 1);
  return where(count <= slice(cu_seqlens, 0, cu_seqlens.numel() - 1, cu_seqlens.numel()), x, 0);
}

}  // namespace

void check(const TttLayerOptions& o) {
  constexpr Index largest = 1 << 16;
  for (const auto& [name, value, least, most] :
       {std::tuple<const char*, Index, Index, Index>{"head_size", o.head_size, 1, largest},
        {"inter_multi", o.inter_multi, 1, largest},
        {"chunk_size", o.chunk_size, 1, INT32_MAX},
        {"muon_steps", o.muon_steps, 0, 5}}) {
    require<InputError>(value >= least && value <= most, "ttt layer: ", name, " must be from ", least, " to ", most,
                        ", got ", value);
  }
  require<InputError>(o.base_lr >= 0 && std::isfinite(o.base_lr),
                      "ttt layer: base_lr must be finite and not negative, got ", o.base_lr);
}

TttLayer::TttLayer(Index width, TensorOptions options, const TttLayerOptions& layer) : options_(layer) {
  check(layer);
  const Index size = layer.head_size, hidden = size * layer.inter_multi, count = width / size;
  require<InputError>(width > 0 && width % size == 0, "ttt layer: width must be a positive multiple of head_size (",
                      size, "), got ", width);
  const TensorOptions fp32{DType::fp32, options.device};
  const auto projection = [&](const char* name, Index outputs, bool bias) {
    const double bound = 1 / std::sqrt(width);
    const auto draw = [&](const Shape& shape) { return uniform(shape, fp32, -bound, bound).copy(options); };
    const Tensor weight = draw({outputs, width});
    return child(name, Projection(weight, bias ? draw({outputs}) : Tensor()));
  };
  const auto fast = [&](const char* name, Index inputs, Index outputs) {
    const double deviation = std::sqrt(2 / static_cast<double>(inputs));
    return parameter(name, normal({count, inputs, outputs}, fp32, 0, deviation).copy(options));
  };
  parts_.qkv = projection("qkv", 3 * width, layer.bias);
  parts_.lr = projection("lr", 3 * count, true);
  if (layer.context) parts_.ctx_lr = projection("ctx_lr", 3 * count, true);
  if (layer.gate) parts_.gate = projection("gate", width, layer.bias);
  parts_.out = projection("out", width, layer.bias);
  parts_.norm = child("norm", RmsNorm(size, options, eps));
  parts_.w0 = fast("w0", size, hidden);
  parts_.w1 = fast("w1", hidden, size);
  parts_.w2 = fast("w2", size, hidden);
}

TttLayer::TttLayer(Parts parts, const TttLayerOptions& layer) : parts_(std::move(parts)), options_(layer) {
  check(layer);
}

TttLayer::Result TttLayer::operator()(const Located& x, const Tensor& context, const TttWeights& state,
                                      const Tensor& cu_seqlens) const {
  return detail::called_at(x.where, [&]() -> Result {
    const Tensor real = without_padding(x, cu_seqlens);  // or a NaN there would reach the projections' gradients
    const Tokens tokens = project(real);
    require(options_.causal || !context.defined() || !cu_seqlens.defined(),
            "ttt layer: a layer that is not causal joins the context to each sequence, so it cannot take both that and "
            "cu_seqlens\n  give each sequence a row of its own");
    const bool given = state.w0.defined();
    require(state.w1.defined() == given && state.w2.defined() == given, "ttt layer: state needs all of w0, w1 and w2");
    auto [q, k, v, lr] = tokens;
    TttOptions options{.chunk_size = options_.chunk_size,
                       .muon_steps = options_.muon_steps,
                       .causal = options_.causal,
                       .cu_seqlens = cu_seqlens};
    if (context.defined()) {
      require(static_cast<bool>(parts_.ctx_lr), "ttt layer: it was made to take no context");
      require(context.rank() == 3 && context.size(0) == x.size(0) && context.cols() == x.cols(),
              "ttt layer: context must have shape [", x.size(0), ", T, ", x.cols(), "] (from x: ", x, "), got ",
              context);
      const Tensor values = split_heads(silu(context), 1)[0], keys = unit(values);
      const TttRates more = rates(parts_.ctx_lr(context));
      if (options.causal) {
        options.context = {keys, values, more};
      } else {
        const auto join = [](const Tensor& a, const Tensor& b) { return concat({a, b}, 1); };
        q = pad(q, 1, 0, context.size(1)), k = join(k, keys), v = join(v, values);
        lr = {join(lr.lr0, more.lr0), join(lr.lr1, more.lr1), join(lr.lr2, more.lr2)};
      }
    }
    if (!options.causal) options.chunk_size = std::max<Index>(q.size(1), 1);
    const auto [o, weights] = ttt(q, k, v, given ? state : initial_state(x.size(0)), lr, options);
    return {without_padding(output(o.size(1) > x.size(1) ? slice(o, 1, 0, x.size(1)) : o, real), cu_seqlens), weights};
  });
}

TttLayer::Tokens TttLayer::project(const Tensor& x) const {
  require(x.rank() == 3 && x.cols() == parts_.qkv->inputs(), "ttt layer: x must have shape [N, L, ",
          parts_.qkv->inputs(), "], got ", x);
  const std::vector<Tensor> qkv = split_heads(silu(parts_.qkv(x)), 3);
  return {unit(qkv[0]), unit(qkv[1]), qkv[2], rates(parts_.lr(x))};
}

TttWeights TttLayer::initial_state(Index sequences) const {
  const auto repeated = [&](const Tensor& w) {
    return reshape(broadcast_to(w, Shape{sequences} + w.shape()), {sequences * heads(), w.size(1), w.size(2)});
  };
  return {repeated(parts_.w0), repeated(parts_.w1), repeated(parts_.w2)};
}

Tensor TttLayer::output(const Tensor& o, const Tensor& x) const {
  const Index sequences = x.size(0), length = x.size(1), size = o.cols();
  const Tensor by_head = reshape(parts_.norm(o), {sequences, heads(), length, size});
  const Tensor merged = reshape(transpose(by_head, 1, 2), {sequences, length, heads() * size});
  return parts_.out(parts_.gate ? swiglu(parts_.gate(x), merged) : merged);
}

std::vector<Tensor> TttLayer::split_heads(const Tensor& flat, Index count) const {
  const Index sequences = flat.size(0), length = flat.size(1), rows = sequences * heads();
  const Index size = flat.cols() / count / heads();
  const Tensor by_head = permute(reshape(flat, {sequences, length, count, heads(), size}), {2, 0, 3, 1, 4});
  return split(reshape(by_head, {count * rows, length, size}), std::vector(count, rows), 0);
}

TttRates TttLayer::rates(const Tensor& logits) const {
  const double base = options_.base_lr, offset = base + std::log(-std::expm1(-base));  // softplus(offset) = base
  const std::vector<Tensor> all = split_heads(softplus(to(logits, widened(logits.dtype())) + offset), 3);
  return {all[0], all[1], all[2]};
}

}  // namespace pb
