// What the parts of a decoder are built from. A part names the weights that it needs, and does not know whether they
// are drawn or read from a file.
#pragma once

#include <pullback/lm/model/description.h>
#include <pullback/nn/layers.h>
#include <pullback/nn/projection.h>

namespace pb::lm {

/// The deviation of a decoder's initial weights.
inline constexpr double initial_deviation = 0.02;

/// How a new weight is made.
struct Initial {
  double mean = 0, deviation = 0;                                       ///< Of a normal distribution,
  Tensor (*draw)(const Shape& shape, TensorOptions options) = nullptr;  ///< unless this gives another.
  bool wide = false;  ///< It is at least fp32 in any model, and in any file.
};

/// Gives a decoder its weights, by their full names.
class WeightSource {
 public:
  explicit WeightSource(TensorOptions options) : options(options) {}
  virtual ~WeightSource() = default;

  virtual Tensor weight(const std::string& name, const Shape& shape, Initial initial) = 0;
  /// `name` is the weight's, [outputs, inputs], and `bias` may be undefined. By default it is dense.
  virtual Projection projection(const std::string& name, const Shape& shape, Initial initial, const Tensor& bias);

  TensorOptions options_for(Initial initial) const {
    return {initial.wide ? widened(options.dtype) : options.dtype, options.device};
  }

  const TensorOptions options;
};

/// Draws from this thread's generator: in fp32, so that one seed gives one model in every dtype.
struct DrawnWeights : WeightSource {
  using WeightSource::WeightSource;

  Tensor weight(const std::string& name, const Shape& shape, Initial initial) override;
};

/// By their full names, such as "model.layers.0.mlp.up_proj".
using Projections = std::map<std::string, std::shared_ptr<Projection>, std::less<>>;

/// A place in a decoder that is being built.
struct Site {
  const Description& decoder;
  WeightSource& source;
  Projections& projections;
  std::string prefix{};
  NormConfig norms{};

  Site within(std::string_view name) const { return {decoder, source, projections, text(prefix, name, '.'), norms}; }
};

/// The `Module` of the kind in `config`, which is a variant such as `MixerConfig`.
template <class Interface, class Config>
std::shared_ptr<Interface> make_part(const Site& site, const Config& config) {
  const auto make = [&]<class Kind>(const Kind& held) -> std::shared_ptr<Interface> {
    return std::make_shared<typename Kind::Module>(site, held);
  };
  return std::visit(make, config);
}

/// RMSNorm, as a `NormConfig` describes it.
struct Norm : RmsNorm {
  Norm(Index width, TensorOptions options, NormConfig config)
      : RmsNorm(width, options, config.eps), zero_centered(config.zero_centered) {}
  Tensor operator()(const Located& x) const;

  bool zero_centered;
};

/// A module of a decoder. Each of these functions declares a child.
class Block : public Module {
 protected:
  /// From the residual stream, and into it. Those into it start smaller, so that the stream's variance does not grow
  /// with the depth.
  Child<Projection> input_projection(const Site& site, const std::string& name, Index outputs, bool bias = false);
  Child<Projection> output_projection(const Site& site, const std::string& name, Index inputs, bool bias = false);
  /// Between two of a block's own widths.
  Child<Projection> inner_projection(const Site& site, const std::string& name, Index inputs, Index outputs);
  /// As the site's `norms` describe it.
  Child<Norm> site_norm(const Site& site, const std::string& name, Index width);
  /// Never zero-centered. `eps` is by default the site's.
  Child<RmsNorm> norm(const Site& site, const std::string& name, Index width, std::optional<double> eps = {});

 private:
  Child<Projection> projection(const Site& site, const std::string& name, const Shape& shape, double deviation,
                               bool bias);
};

}  // namespace pb::lm
