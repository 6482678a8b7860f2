#include <pullback/ops/arithmetic.h>
#include <pullback/ops/concat.h>
#include <pullback/ops/fp8_support.h>
#include <pullback/ops/stacked_linear.h>
#include <pullback/ops/swiglu.h>

namespace pb::ops {
namespace {

constexpr Index most_features = Index{1} << 30;

}  // namespace

Index StackedLinear::in_features(std::size_t layer) const {
  if (layer < stacked_count()) return gated ? x.cols() / 2 : x.cols();
  return layer == 1 ? out_features[0] / 2 : out_features[0];
}

std::vector<detail::LinearWeight> StackedLinear::layers() const {
  std::vector<detail::LinearWeight> all(out_features.size());
  for (std::size_t i = 0, adapters = 0; i < all.size(); ++i) {
    const auto item = [](const std::vector<Field>& list, std::size_t at) {
      return list.empty() ? Tensor() : Tensor(list[at]);
    };
    all[i] = {item(weights, i), item(biases, i), {.scale = lora_scale, .dropout = lora_dropout}, {}, fp8};
    if (weights.empty()) all[i].matrix = Nf4Tensor{packed[i], absmax[i], {out_features[i], in_features(i)}, block_size};
    if (lora_a.empty() || lora_a[i].size(0) == 0) continue;
    all[i].lora = {lora_a[i], lora_b[i], lora_scale, lora_dropout};
    all[i].key = item(keys, adapters++);
  }
  return all;
}

void StackedLinear::set_layers(std::span<const detail::LinearWeight> all) {
  const auto add = [](std::vector<Field>& list, const Tensor& item) {
    if (item.defined()) list.emplace_back().set(item);
  };
  const bool adapted = std::ranges::any_of(all, &detail::LinearWeight::rank);
  for (const detail::LinearWeight& layer : all) {
    out_features.push_back(layer.shape()[0]);
    fp8 = layer.fp8;
    if (const auto* nf4 = get_if<Nf4Tensor>(&layer.matrix)) {
      add(packed, nf4->packed), add(absmax, nf4->absmax), block_size = nf4->block_size;
    } else {
      add(weights, get<Tensor>(layer.matrix));
    }
    add(biases, layer.bias);
    if (layer.rank() > 0) {
      add(lora_a, layer.lora.a), add(lora_b, layer.lora.b), add(keys, layer.key);
      lora_scale = layer.lora.scale, lora_dropout = layer.lora.dropout;
    } else if (adapted) {
      add(lora_a, empty({0, layer.shape()[1]}, x.options())), add(lora_b, empty({out_features.back(), 0}, x.options()));
    }
  }
}

void StackedLinear::shapes(Dims& d) const {
  const std::size_t count = out_features.size();
  require(count > 0, "out_features must hold the size of at least one layer");
  require(!gated || x.cols() % 2 == 0, "a gated x must have two halves, got ", x);
  require(gated || mlp || activation == GluActivation::silu, "an activation needs gated=true or mlp=true");
  require(!gated || !mlp, "gated and mlp exclude each other");
  require(!mlp || (count == 2 && out_features[0] % 2 == 0) || (count == 3 && out_features[0] == out_features[1]),
          "an mlp's layers must be gate and up of one size, or one layer of an even size, and then down; got the "
          "out_features ",
          comma_separated(out_features));
  if (fp8) {
    const std::string obstacle = detail::why_no_fp8(x.options());
    require(obstacle.empty(), obstacle);
  }
  require(weights.empty() != packed.empty() && packed.size() == absmax.size(),
          "give either weights, or as many absmax as packed");
  require(lora_a.size() == lora_b.size(), "lora_a and lora_b go together, but have ", lora_a.size(), " and ",
          lora_b.size(), " items");
  for (const auto& [name, size] : {std::pair{"weights", weights.size()}, std::pair{"packed", packed.size()},
                                   std::pair{"biases", biases.size()}, std::pair{"lora_a", lora_a.size()}}) {
    require(size == 0 || size == count, name, " has ", size, " items, but out_features has ", count);
  }

  d["N"] = 0;
  for (std::size_t i = 0; i < count; ++i) {
    const Index n = out_features[i], k = in_features(i);
    require(n >= 0 && n <= most_features - d["N"], "out_features must not be negative, nor add up to more than ",
            most_features, ", got ", comma_separated(out_features));
    d["N"] += n;
    const auto expect = [&](const char* name, const std::vector<Field>& list, const Shape& shape) {
      if (!list.empty()) require(list[i].shape() == shape, name, '.', i, " must have shape ", shape, ", got ", list[i]);
    };
    expect("weights", weights, {n, k});
    expect("biases", biases, {n});
    if (lora_a.empty()) continue;
    require(lora_a[i].rank() == 2, "lora_a.", i, " must be [rank, K], got ", lora_a[i]);
    expect("lora_a", lora_a, {lora_a[i].size(0), k});
    expect("lora_b", lora_b, {n, lora_a[i].size(0)});
  }
  if (mlp) d["N"] = out_features.back();
  require(!residual.defined() || residual.cols() == d["N"], "residual must have the ", d["N"], " columns of y, got ",
          residual);
  const auto adapters = std::ranges::count_if(lora_a, [](const Tensor& a) { return a.size(0) > 0; });
  require(keys.empty() || std::ssize(keys) == adapters, "keys has ", keys.size(), " items, but there are ", adapters,
          " adapters");
  for (const Tensor& key : keys) require(key.shape() == Shape{2}, "each of keys must have shape [2], got ", key);
  for (const detail::LinearWeight& layer : layers()) layer.validate();
}

void StackedLinear::compose() {
  if (residual.defined()) {
    StackedLinear alone = *this;
    alone.residual = Tensor();
    y = residual + call(std::move(alone)).y;
    return;
  }
  if (fp8) return compose_fp8();
  // Dense weights may train beside their adapters, which `lora_linear` does not allow.
  const auto project = [](const detail::LinearWeight& layer, const Tensor& a) {
    return layer.is_quantized() ? layer.apply(a) : layer.compose(a);
  };
  const auto activate = [this](const Tensor& both) {
    const std::vector<Tensor> halves = split(both, {both.cols() / 2, both.cols() / 2}, -1);
    return swiglu(halves[0], halves[1], activation);
  };
  const std::vector<detail::LinearWeight> all = layers();
  const Tensor a = gated ? activate(x) : Tensor(x);
  std::vector<Tensor> parts;
  for (const auto& layer : std::span(all).first(stacked_count())) parts.push_back(project(layer, a));
  if (mlp) {
    y = project(all.back(), parts.size() == 1 ? activate(parts[0]) : swiglu(parts[0], parts[1], activation));
  } else {
    y = parts.size() == 1 ? parts[0] : concat(parts, -1);
  }
}

bool StackedLinear::cuda_applies() const {
  if (activation == GluActivation::sigmoid) return false;
  if (fp8 && residual.defined()) return false;
  if (fp8 && !keys.empty() && lora_dropout > 0) return false;
  if (fp8 && backend(x.device()).info().capability < 89) return false;
  return std::ranges::all_of(layers(), [this](const detail::LinearWeight& layer) { return layer.is_fusable(x); });
}

}  // namespace pb::ops
