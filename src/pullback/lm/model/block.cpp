#include <pullback/lm/block.h>
#include <pullback/ops/random.h>

#include <cmath>

namespace pb::lm {

Projection WeightSource::projection(const std::string& name, const Shape& shape, Initial initial, const Tensor& bias) {
  return Projection(weight(name, shape, initial), bias);
}

Tensor DrawnWeights::weight(const std::string& /*name*/, const Shape& shape, Initial initial) {
  const TensorOptions drawn{DType::fp32, options.device}, kept = options_for(initial);
  if (initial.draw) return initial.draw(shape, drawn).copy(kept);
  if (initial.deviation == 0) return full(shape, initial.mean, kept);
  return normal(shape, drawn, initial.mean, initial.deviation).copy(kept);
}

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

Child<RmsNorm> Block::norm(const Site& site, const std::string& name, Index width, std::optional<double> eps) {
  const RmsNorm made(width, site.source.options, eps.value_or(site.norms.eps));
  assign(made.weight, site.source.weight(text(site.prefix, name, ".weight"), {width}, {.mean = 1}));
  return child(name, made);
}

}  // namespace pb::lm
