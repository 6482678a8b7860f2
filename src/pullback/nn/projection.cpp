#include <pullback/autograd/tape.h>
#include <pullback/autograd/unfused.h>
#include <pullback/nn/projection.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/concat.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/random.h>
#include <pullback/ops/stacked_linear.h>
#include <pullback/ops/swiglu.h>

#include <cmath>

namespace pb {
namespace {

constexpr Index least_rows_to_copy_for = 64;

bool has_width(const Tensor& x, Index width) { return x.defined() && x.rank() > 0 && x.cols() == width; }

}  // namespace

Projection::Projection(Tensor weight, Tensor bias) {
  require(weight.defined() && weight.rank() == 2 && is_float(weight.dtype()),
          "Projection: weight must be a float matrix, got ", weight);
  options_ = weight.options();
  weight_ = parameter("weight", std::move(weight));
  adopt_bias(std::move(bias));
}

Projection::Projection(Nf4Tensor weight, DType dtype, Tensor bias) : quantized_(std::move(weight)) {
  require(quantized_.shape.rank() == 2, "Projection: weight must be a matrix, got the shape ", quantized_.shape);
  require(is_float(dtype), "Projection: dtype must be a float dtype, got ", dtype);
  quantized_.validate();
  options_ = quantized_.packed.options(dtype);
  buffer("weight", quantized_.packed);
  buffer("weight.absmax", quantized_.absmax);
  adopt_bias(std::move(bias));
}

void Projection::adopt_bias(Tensor bias) {
  if (!bias.defined()) return;
  require(bias.shape() == Shape{outputs()} && bias.options() == options_, "Projection: bias must be ", options_.dtype,
          Shape{outputs()}, " on ", options_.device, ", got ", bias, " on ", bias.device());
  bias_ = parameter("bias", std::move(bias));
}

void Projection::add_lora(Index rank, double scale, double dropout) {
  require(!lora_.a.defined(), "add_lora: this projection already has an adapter");
  require(rank >= 1, "add_lora: rank must be at least 1, got ", rank);
  require(std::isfinite(scale), "add_lora: scale must be finite, got ", scale);
  require(dropout >= 0 && dropout <= 1, "add_lora: dropout must be between 0 and 1, got ", dropout);
  const double bound = 1 / std::sqrt(static_cast<double>(std::max<Index>(inputs(), 1)));
  const Tensor a = to(uniform({rank, inputs()}, {DType::fp32, options_.device}, -bound, bound), options_);
  const Tensor b = zeros({outputs(), rank}, options_);
  set_frozen();
  lora_ = {parameter("lora_A.weight", a), parameter("lora_B.weight", b), scale, dropout};
}

Tensor Projection::operator()(const Tensor& x) const {
  if (lora_.a.defined()) {
    if (Tensor y = stacked(x, std::array{this}, false); y.defined()) return y;
  }
  Lora lora = lora_;
  if (!is_training()) lora.dropout = 0;
  if (is_quantized()) return nf4_linear(x, quantized_, bias_, lora);
  return lora.a.defined() ? lora_linear(x, weight_, bias_, lora) : linear(x, weight_, bias_);
}

Tensor Projection::stacked(const Tensor& x, std::span<const Projection* const> projections, bool gated) {
  if (!x.defined() || x.device() != Device::cuda || Unfused::active()) return {};
  const Projection& first = *projections[0];
  // The op copies dense weights, unless there is one and no adapter. For a generated token that triples the traffic.
  const bool copies = !first.is_quantized() && (projections.size() > 1 || first.lora_.a.defined());
  if (!has_width(x, (gated ? 2 : 1) * first.inputs()) || (copies && x.rows() < least_rows_to_copy_for)) return {};
  const auto kind = [](const Projection& p) {
    return std::tuple(p.is_quantized(), p.quantized_.block_size, p.bias_.defined(), p.lora_.a.defined(), p.lora_.scale);
  };
  ops::StackedLinear op{
      .x = x, .block_size = first.quantized_.block_size, .lora_scale = first.lora_.scale, .gated = gated};
  const auto add = [](std::vector<Field>& list, const Tensor& item) {
    if (item.defined()) list.emplace_back().set(item);
  };
  for (const Projection* p : projections) {
    if (kind(*p) != kind(first) || (p->lora_.dropout > 0 && p->is_training())) return {};
    add(op.weights, p->weight_);
    add(op.packed, p->quantized_.packed);
    add(op.absmax, p->quantized_.absmax);
    add(op.biases, p->bias_);
    add(op.lora_a, p->lora_.a);
    add(op.lora_b, p->lora_.b);
    op.out_features.push_back(p->outputs());
  }
  return op.cuda_applies() ? Tensor(call(std::move(op)).y) : Tensor();
}

Tensor project_together(const Tensor& x, const std::vector<Child<Projection>>& projections) {
  require(!projections.empty(), "project_together: there are no projections");
  std::vector<const Projection*> all;
  all.reserve(projections.size());
  for (const Child<Projection>& projection : projections) {
    require(static_cast<bool>(projection), "project_together: projection ", all.size(), " is absent");
    require(has_width(x, projection->inputs()), "project_together: projection ", all.size(), " has ",
            projection->inputs(), " inputs, but x is ", x);
    all.push_back(&*projection);
  }
  if (Tensor y = Projection::stacked(x, all, false); y.defined()) return y;
  std::vector<Tensor> parts;
  parts.reserve(projections.size());
  for (const Child<Projection>& projection : projections) parts.push_back(projection(x));
  return concat(parts, -1);
}

Tensor project_swiglu(const Tensor& x, const Child<Projection>& gate, const Child<Projection>& up,
                      const Child<Projection>& down) {
  require(gate && up && down, "project_swiglu: a projection is absent");
  require(has_width(x, gate->inputs()) && has_width(x, up->inputs()), "project_swiglu: gate and up have ",
          gate->inputs(), " and ", up->inputs(), " inputs, but x is ", x);
  const Index hidden = down->inputs();
  require(gate->outputs() == hidden && up->outputs() == hidden, "project_swiglu: gate and up have ", gate->outputs(),
          " and ", up->outputs(), " outputs, but down has ", hidden, " inputs");
  const Tensor both = Projection::stacked(x, std::array<const Projection*, 2>{&*gate, &*up}, false);
  if (!both.defined()) {
    const Tensor gates = gate(x);  // first, so that dropout draws in one order with every compiler
    return down(swiglu(gates, up(x)));
  }
  if (Tensor y = Projection::stacked(both, std::array<const Projection*, 1>{&*down}, true); y.defined()) return y;
  const std::vector<Tensor> halves = split(both, {hidden, hidden}, -1);
  return down(swiglu(halves[0], halves[1]));
}

Tensor Projection::decoded_weight() const {
  const DType wide = widened(options_.dtype);
  return is_quantized() ? nf4_dequantize(quantized_, wide) : weight_.detached().copy(weight_.options(wide));
}

Tensor Projection::merged_weight() const {
  if (!lora_.a.defined()) return decoded_weight();
  const Untaped untaped;
  const DType wide = widened(options_.dtype);
  return decoded_weight() + matmul(lora_.scale * to(lora_.b, wide), to(lora_.a, wide));
}

}  // namespace pb
