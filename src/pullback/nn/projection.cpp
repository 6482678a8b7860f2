#include <pullback/autograd/call_site.h>
#include <pullback/autograd/tape.h>
#include <pullback/autograd/unfused.h>
#include <pullback/nn/projection.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/concat.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/fp8_support.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/random.h>
#include <pullback/ops/stacked_linear.h>
#include <pullback/ops/swiglu.h>

#include <cmath>
#include <optional>

namespace pb {
namespace {

bool has_width(const Tensor& x, Index width) { return x.defined() && x.rank() > 0 && x.cols() == width; }

}  // namespace

Projection::Projection(Tensor weight, Tensor bias) {
  require(weight.defined() && weight.rank() == 2 && is_float(weight.dtype()),
          "Projection: weight must be a float matrix, got ", weight);
  options_ = weight.options();
  weight_.matrix = parameter("weight", std::move(weight));
  adopt_bias(std::move(bias));
}

Projection::Projection(Nf4Tensor weight, DType dtype, Tensor bias) {
  require(weight.shape.rank() == 2, "Projection: weight must be a matrix, got the shape ", weight.shape);
  require(is_float(dtype), "Projection: dtype must be a float dtype, got ", dtype);
  weight.validate();
  options_ = weight.packed.options(dtype);
  buffer("weight", weight.packed);
  buffer("weight.absmax", weight.absmax);
  weight_.matrix = std::move(weight);
  adopt_bias(std::move(bias));
}

void Projection::adopt_bias(Tensor bias) {
  if (!bias.defined()) return;
  require(bias.shape() == Shape{outputs()} && bias.options() == options_, "Projection: bias must be ", options_.dtype,
          Shape{outputs()}, " on ", options_.device, ", got ", bias, " on ", bias.device());
  weight_.bias = parameter("bias", std::move(bias));
}

void Projection::add_lora(Index rank, double scale, double dropout) {
  require(!lora().a.defined(), "add_lora: this projection already has an adapter");
  require(rank >= 1, "add_lora: rank must be at least 1, got ", rank);
  require(std::isfinite(scale), "add_lora: scale must be finite, got ", scale);
  require(dropout >= 0 && dropout <= 1, "add_lora: dropout must be between 0 and 1, got ", dropout);
  const double bound = 1 / std::sqrt(static_cast<double>(std::max<Index>(inputs(), 1)));
  const Tensor a = to(uniform({rank, inputs()}, {DType::fp32, options_.device}, -bound, bound), options_);
  const Tensor b = zeros({outputs(), rank}, options_);
  set_frozen();
  weight_.lora = {parameter("lora_A.weight", a), parameter("lora_B.weight", b), scale, dropout};
}

void Projection::set_fp8(bool fp8) {
  const std::string obstacle = fp8 ? detail::why_no_fp8(options_) : "";
  require(obstacle.empty(), "set_fp8: ", obstacle);
  weight_.fp8 = fp8;
}

detail::LinearWeight Projection::active_weight() const {
  detail::LinearWeight weight = weight_;
  if (!is_training()) weight.lora.dropout = 0, weight.fp8 = false;
  return weight;
}

Tensor Projection::operator()(const Located& x) const {
  return detail::called_at(x.where, [&] { return active_weight().with_next_key().apply(x); });
}

Tensor Projection::stacked(const Tensor& x, std::span<const Child<Projection>> projections, Form form,
                           GluActivation activation) {
  const detail::LinearWeight first = projections[0]->active_weight();
  if (Unfused::active() || !has_width(x, (form == Form::gated ? 2 : 1) * first.shape()[1])) return {};
  if ((projections.size() > 1 || first.rank() > 0) && !first.is_worth_copying(x)) return {};
  const auto format = [](const detail::LinearWeight& w) {
    const auto* nf4 = get_if<Nf4Tensor>(&w.matrix);
    return std::tuple(nf4 != nullptr ? nf4->block_size : 0, w.bias.defined(), w.fp8);
  };
  std::vector<detail::LinearWeight> layers;
  std::optional<std::pair<double, double>> adapter;
  for (const Child<Projection>& projection : projections) {
    const detail::LinearWeight& layer = layers.emplace_back(projection->active_weight());
    if (!layer.is_fusable(x) || format(layer) != format(first)) return {};
    const std::pair own(layer.lora.scale, layer.lora.dropout);
    if (layer.rank() > 0 && std::exchange(adapter, own).value_or(own) != own) return {};
  }
  // In the order of separate calls, so a seed gives the same masks on every path.
  for (detail::LinearWeight& layer : layers) layer = std::move(layer).with_next_key();
  ops::StackedLinear op{.x = x, .gated = form == Form::gated, .activation = activation, .mlp = form == Form::mlp};
  op.set_layers(layers);
  return call(std::move(op)).y;
}

Tensor project_together(const Located& x, const std::vector<Child<Projection>>& projections) {
  return detail::called_at(x.where, [&]() -> Tensor {
    require(!projections.empty(), "project_together: there are no projections");
    for (std::size_t i = 0; const Child<Projection>& projection : projections) {
      require(static_cast<bool>(projection), "project_together: projection ", i, " is absent");
      require(has_width(x, projection->inputs()), "project_together: projection ", i++, " has ", projection->inputs(),
              " inputs, but x is ", x);
    }
    if (Tensor y = Projection::stacked(x, projections); y.defined()) return y;
    std::vector<Tensor> parts;
    parts.reserve(projections.size());
    for (const Child<Projection>& projection : projections) parts.push_back(projection(x));
    return concat(parts, -1);
  });
}

Tensor project_swiglu(const Located& x, const Child<Projection>& gate, const Child<Projection>& up,
                      const Child<Projection>& down, GluActivation activation) {
  return project_swiglu(x, std::vector{gate, up}, down, activation);
}

Tensor project_swiglu(const Located& x, const std::vector<Child<Projection>>& gate_and_up,
                      const Child<Projection>& down, GluActivation activation) {
  return detail::called_at(x.where, [&]() -> Tensor {
    const bool is_joint = gate_and_up.size() == 1;
    require(is_joint || gate_and_up.size() == 2, "project_swiglu: gate and up must be one projection or two, got ",
            gate_and_up.size());
    const Child<Projection>&gate = gate_and_up.front(), &up = gate_and_up.back();
    require(gate && up && down, "project_swiglu: a projection is absent");
    require(has_width(x, gate->inputs()) && has_width(x, up->inputs()), "project_swiglu: gate and up have ",
            gate->inputs(), " and ", up->inputs(), " inputs, but x is ", x);
    const Index hidden = down->inputs(), outputs = is_joint ? 2 * hidden : hidden;
    require(gate->outputs() == outputs && up->outputs() == outputs, "project_swiglu: gate and up have ",
            gate->outputs(), is_joint ? "" : text(" and ", up->outputs()), " outputs, but down has ", hidden,
            " inputs");
    std::vector<Child<Projection>> all = gate_and_up;
    all.push_back(down);
    if (Tensor y = Projection::stacked(x, all, Projection::Form::mlp, activation); y.defined()) return y;
    const Tensor both = is_joint ? gate(x) : Projection::stacked(x, gate_and_up);
    if (!both.defined()) {
      const Tensor gates = gate(x);  // first, so that dropout draws in one order with every compiler
      return down(swiglu(gates, up(x), activation));
    }
    if (Tensor y = Projection::stacked(both, {&down, 1}, Projection::Form::gated, activation); y.defined()) return y;
    const std::vector<Tensor> halves = split(both, {hidden, hidden}, -1);
    return down(swiglu(halves[0], halves[1], activation));
  });
}

Tensor Projection::decoded_weight() const {
  const DType wide = widened(options_.dtype);
  const Tensor w = weight_.dense(wide);
  return is_quantized() ? w : w.detached().copy(w.options(wide));
}

Tensor Projection::merged_weight() const {
  if (!lora().a.defined()) return decoded_weight();
  const Untaped untaped;
  const DType wide = widened(options_.dtype);
  return decoded_weight() + matmul(lora().scale * to(lora().b, wide), to(lora().a, wide));
}

}  // namespace pb
