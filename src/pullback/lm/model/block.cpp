#include <pullback/lm/block.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/norm.h>
#include <pullback/ops/random.h>

#include <cmath>

namespace pb::lm {
namespace {

std::shared_ptr<Norm> filled_norm(const Site& site, const std::string& name, Index width, NormConfig config) {
  auto made = std::make_shared<Norm>(width, site.source.options, config);
  assign(made->weight,
         site.source.weight(text(site.prefix, name, ".weight"), {width}, {.mean = config.zero_centered ? 0.0 : 1.0}));
  return made;
}

}  // namespace

Projection WeightSource::projection(const std::string& name, const Shape& shape, Initial initial, const Tensor& bias) {
  return Projection(weight(name, shape, initial), bias);
}

Tensor DrawnWeights::weight(const std::string& /*name*/, const Shape& shape, Initial initial) {
  const TensorOptions drawn{DType::fp32, options.device}, kept = options_for(initial);
  if (initial.draw) return initial.draw(shape, drawn).copy(kept);
  if (initial.deviation == 0) return full(shape, initial.mean, kept);
  return normal(shape, drawn, initial.mean, initial.deviation).copy(kept);
}

Tensor Norm::operator()(const Located& x) const { return rms_norm(x, weight, {eps, zero_centered}, x.where); }

Child<Projection> Block::input_projection(const Site& site, const std::string& name, Index outputs, bool bias) {
  return projection(site, name, {outputs, site.decoder.width}, initial_deviation, bias);
}

Child<Projection> Block::output_projection(const Site& site, const std::string& name, Index inputs, bool bias) {
  const double deviation = initial_deviation / std::sqrt(2 * static_cast<double>(site.decoder.layers.size()));
  return projection(site, name, {site.decoder.width, inputs}, deviation, bias);
}

Child<Projection> Block::inner_projection(const Site& site, const std::string& name, Index inputs, Index outputs) {
  return projection(site, name, {outputs, inputs}, initial_deviation, false);
}

Child<Projection> Block::projection(const Site& site, const std::string& name, const Shape& shape, double deviation,
                                    bool bias) {
  const std::string full = site.prefix + name;
  const Tensor offsets = bias ? site.source.weight(full + ".bias", {shape[0]}, {}) : Tensor();
  const auto made =
      std::make_shared<Projection>(site.source.projection(full + ".weight", shape, {0, deviation}, offsets));
  site.projections[full] = made;
  return child(name, made);
}

Child<Norm> Block::site_norm(const Site& site, const std::string& name, Index width) {
  return child(name, filled_norm(site, name, width, site.norms));
}

Child<RmsNorm> Block::norm(const Site& site, const std::string& name, Index width, std::optional<double> eps) {
  return child(name, std::shared_ptr<RmsNorm>(filled_norm(site, name, width, {eps.value_or(site.norms.eps)})));
}

}  // namespace pb::lm
