#include <pullback/autograd/call_site.h>
#include <pullback/autograd/recording.h>
#include <pullback/autograd/tape.h>
#include <pullback/autograd/unfused.h>
#include <pullback/nn/projection.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/concat.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/fp8_support.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/qkv_rope.h>
#include <pullback/ops/random.h>
#include <pullback/ops/stacked_linear.h>
#include <pullback/ops/swiglu.h>

#include <cmath>
#include <optional>

namespace pb {
namespace {

bool has_width(const Tensor& x, Index width) { return x.defined() && x.rank() > 0 && x.cols() == width; }

using LinearWeights = std::vector<detail::LinearWeight>;

/// As the attributes of `ops::StackedLinear`.
enum class StackForm : std::uint8_t { plain, gated, mlp };

/// With fewer, as in generation, the pass that an epilogue saves is negligible.
constexpr Index fewest_epilogue_rows = 64;

/// False where `ops::StackedLinear` would have no kernel, cannot express the layers, or would not pay.
bool can_stack(const Tensor& x, const LinearWeights& layers, StackForm form) {
  const detail::LinearWeight& first = layers[0];
  if (Unfused::active() || !has_width(x, (form == StackForm::gated ? 2 : 1) * first.shape()[1])) return false;
  if ((layers.size() > 1 || first.rank() > 0) && !first.is_worth_copying(x)) return false;
  const auto format = [](const detail::LinearWeight& w) {
    const auto* nf4 = get_if<Nf4Tensor>(&w.matrix);
    return std::tuple(nf4 != nullptr ? nf4->block_size : 0, w.bias.defined(), w.fp8);
  };
  std::optional<std::pair<double, double>> adapter;
  for (const detail::LinearWeight& layer : layers) {
    if (!layer.is_fusable(x) || format(layer) != format(first)) return false;
    const std::pair own(layer.lora.scale, layer.lora.dropout);
    if (layer.rank() > 0 && std::exchange(adapter, own).value_or(own) != own) return false;
  }
  return true;
}

/// Whether the GEMM of the `last` layer on the rows of x should add `*residual`.
bool can_add(const Tensor* residual, const Tensor& x, const detail::LinearWeight& last) {
  if (residual == nullptr || !residual->defined() || !x.defined() || x.rank() == 0) return false;
  return !last.fp8 && x.rows() >= fewest_epilogue_rows && residual->options() == x.options() &&
         residual->shape() == x.shape().slice(0, x.rank() - 1) + Shape{last.shape()[0]};
}

/// A stack keeps x for its VJP, and the op of one frozen layer does not.
bool would_keep_more(const detail::LinearWeight& layer) {
  const bool trains = (layer.rank() > 0 && layer.lora.a.wants_grad()) ||
                      (!layer.is_quantized() && get<Tensor>(layer.matrix).wants_grad());
  return !trains && detail::Recording::current() != nullptr;
}

/// Undefined unless it `can_stack` them.
Tensor stacked(const Tensor& x, LinearWeights layers, StackForm form = StackForm::plain,
               GluActivation activation = GluActivation::silu, Tensor* residual = nullptr) {
  if (!can_stack(x, layers, form)) return {};
  // In the order of separate calls, so a seed gives the same masks on every path.
  for (detail::LinearWeight& layer : layers) layer = std::move(layer).with_next_key();
  ops::StackedLinear op{
      .x = x, .gated = form == StackForm::gated, .activation = activation, .mlp = form == StackForm::mlp};
  op.set_layers(layers);
  if (can_add(residual, x, layers.back())) op.residual = std::exchange(*residual, {});
  return call(std::move(op)).y;
}

void check_projections(const char* caller, const Tensor& x, const std::vector<Child<Projection>>& projections) {
  require(!projections.empty(), caller, ": there are no projections");
  for (std::size_t i = 0; const Child<Projection>& projection : projections) {
    require(static_cast<bool>(projection), caller, ": projection ", i, " is absent");
    require(has_width(x, projection->inputs()), caller, ": projection ", i++, " has ", projection->inputs(),
            " inputs, but x is ", x);
  }
}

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

std::vector<detail::LinearWeight> Projection::active_weights(std::span<const Child<Projection>> projections) {
  LinearWeights all;
  for (const Child<Projection>& projection : projections) all.push_back(projection->active_weight());
  return all;
}

Tensor Projection::operator()(const Located& x, Tensor* residual) const {
  return detail::called_at(x.where, [&]() -> Tensor {
    detail::LinearWeight weight = active_weight();
    if (can_add(residual, x, weight) && !would_keep_more(weight)) {
      if (Tensor y = stacked(x, {weight}, StackForm::plain, GluActivation::silu, residual); y.defined()) return y;
    }
    return std::move(weight).with_next_key().apply(x);
  });
}

Tensor project_together(const Located& x, const std::vector<Child<Projection>>& projections) {
  return detail::called_at(x.where, [&]() -> Tensor {
    check_projections("project_together", x, projections);
    if (Tensor y = stacked(x, Projection::active_weights(projections)); y.defined()) return y;
    std::vector<Tensor> parts;
    parts.reserve(projections.size());
    for (const Child<Projection>& projection : projections) parts.push_back(projection(x));
    return concat(parts, -1);
  });
}

SplitRopeResult project_qkv(const Located& x, const std::vector<Child<Projection>>& projections, Index heads,
                            Index kv_heads, const RopeTables& tables, const Tensor& positions) {
  return detail::called_at(x.where, [&]() -> SplitRopeResult {
    check_projections("project_qkv", x, projections);
    const LinearWeights layers = Projection::active_weights(projections);
    const auto is_plain = [](const detail::LinearWeight& layer) { return !layer.fp8 && layer.lora.dropout == 0; };
    if (x.rank() == 3 && x.rows() >= fewest_epilogue_rows && tables.cos.defined() &&
        std::ranges::all_of(layers, is_plain) && can_stack(x, layers, StackForm::plain) &&
        (layers.size() > 1 || !would_keep_more(layers[0]))) {
      ops::StackedLinear stack{.x = x};
      stack.set_layers(layers);
      ops::QkvRope op{
          .x = x, .cos = tables.cos, .sin = tables.sin, .positions = positions, .heads = heads, .kv_heads = kv_heads};
      op.set_layers(stack);
      if (op.cuda_applies()) {
        const ops::QkvRope done = call(std::move(op));
        return {done.q, done.k, done.v};
      }
    }
    const Tensor all = projections.size() == 1 ? projections[0](x) : project_together(x, projections);
    return split_rope(all, heads, kv_heads, tables, {positions});
  });
}

Tensor project_swiglu(const Located& x, const Child<Projection>& gate, const Child<Projection>& up,
                      const Child<Projection>& down, GluActivation activation) {
  return project_swiglu(x, std::vector{gate, up}, down, activation);
}

Tensor project_swiglu(const Located& x, const std::vector<Child<Projection>>& gate_and_up,
                      const Child<Projection>& down, GluActivation activation, Tensor* residual) {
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
    if (Tensor y = stacked(x, Projection::active_weights(all), StackForm::mlp, activation, residual); y.defined())
      return y;
    const Tensor both = is_joint ? gate(x) : stacked(x, Projection::active_weights(gate_and_up));
    if (!both.defined()) {
      const Tensor gates = gate(x);  // first, so that dropout draws in one order with every compiler
      return down(swiglu(gates, up(x), activation));
    }
    if (Tensor y = stacked(both, {down->active_weight()}, StackForm::gated, activation, residual); y.defined())
      return y;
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
