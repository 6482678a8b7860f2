#include <pullback/autograd/call_site.h>
#include <pullback/nn/init.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/norm.h>
#include <pullback/ops/random.h>

#include <cmath>

namespace pb {
namespace {

/// Assigns `draw()` to `tensor`, unless that is empty.
void overwrite(const char* name, const Tensor& tensor, int least_rank, Location where,
               const std::function<Tensor()>& draw) {
  detail::called_at(where, [&] {
    require(tensor.defined() && is_float(tensor.dtype()), name, ": expected a float tensor, got ", tensor);
    require(tensor.rank() >= least_rank, name, ": a weight needs axes for its outputs and its inputs, got ", tensor);
    if (tensor.numel() > 0) assign(tensor, draw(), where);
  });
}

enum class Spread : std::uint8_t { uniform, normal };

/// A variance of gain^2 over a weighted mean of the two fans.
void scale_by_fans(const char* name, const Tensor& weight, Spread spread, double gain, double share_of_inputs,
                   Location where) {
  overwrite(name, weight, 2, where, [&] {
    require(gain >= 0 && std::isfinite(gain), name, ": gain must be finite and not negative, got ", gain);
    const auto fan_without = [&](int axis) { return convert<double>(weight.numel() / weight.size(axis)); };
    const double fan = share_of_inputs * fan_without(0) + (1 - share_of_inputs) * fan_without(1);
    const double deviation = gain / std::sqrt(fan), bound = std::numbers::sqrt3 * deviation;
    const TensorOptions fp32 = weight.options(DType::fp32);
    return spread == Spread::normal ? normal(weight.shape(), fp32, 0, deviation)
                                    : uniform(weight.shape(), fp32, -bound, bound);
  });
}

double normal_cdf(double z) { return std::erfc(-z / std::numbers::sqrt2) / 2; }

/// Abramowitz and Stegun's 26.2.23, which is within 4.5e-4, and then a step of Halley's method.
double normal_quantile(double p) {
  if (p > 0.5) return -normal_quantile(1 - p);
  const double t = std::sqrt(-2 * std::log(p));
  const double z =
      (2.515517 + t * (0.802853 + t * 0.010328)) / (1 + t * (1.432788 + t * (0.189269 + t * 0.001308))) - t;
  const double newton = (normal_cdf(z) - p) * std::sqrt(2 * std::numbers::pi) * std::exp(z * z / 2);
  return z - newton / (1 + z * newton / 2);
}

/// Gram-Schmidt in place, by halves so that the work is in matrix products.
void orthonormalize(const Tensor& rows) {
  const Index count = rows.size(0);
  if (count == 1) return assign(rows, l2_norm(rows, 1e-300));
  const Tensor first = rows.narrowed(0, 0, count / 2), rest = rows.narrowed(0, count / 2, count - count / 2);
  orthonormalize(first);
  assign(rest, rest - matmul(matmul(rest, first.transposed()), first));
  orthonormalize(rest);
}

}  // namespace

void xavier_uniform_(const Tensor& weight, double gain, Location where) {
  scale_by_fans("xavier_uniform_", weight, Spread::uniform, gain, 0.5, where);
}

void xavier_normal_(const Tensor& weight, double gain, Location where) {
  scale_by_fans("xavier_normal_", weight, Spread::normal, gain, 0.5, where);
}

void kaiming_uniform_(const Tensor& weight, const KaimingOptions& options, Location where) {
  scale_by_fans("kaiming_uniform_", weight, Spread::uniform, options.gain, options.fan == Fan::in ? 1 : 0, where);
}

void kaiming_normal_(const Tensor& weight, const KaimingOptions& options, Location where) {
  scale_by_fans("kaiming_normal_", weight, Spread::normal, options.gain, options.fan == Fan::in ? 1 : 0, where);
}

void trunc_normal_(const Tensor& tensor, const TruncNormalOptions& o, Location where) {
  overwrite("trunc_normal_", tensor, 0, where, [&] {
    require(o.deviation > 0 && o.low < o.high, "trunc_normal_: deviation must be positive and low below high, got ",
            o.deviation, ", ", o.low, " and ", o.high);
    // Probabilities are exact near 0 and not near 1, so an interval above the mean is mirrored.
    const double scale = o.low > o.mean ? -o.deviation : o.deviation;
    const double first = normal_cdf((o.low - o.mean) / scale), last = normal_cdf((o.high - o.mean) / scale);
    require(std::abs(last - first) > 1e-290, "trunc_normal_: a mean of ", o.mean, " and a deviation of ", o.deviation,
            " give no values from ", o.low, " to ", o.high);
    std::vector<float> values = uniform(tensor.shape()).to_vector<float>();
    for (float& value : values) {
      // The middle of each step of 2^-24. A draw of 0 would otherwise give `low`, however far out that is.
      const double p = first + (last - first) * (value + 0x1p-25);
      value = static_cast<float>(std::clamp(o.mean + scale * normal_quantile(p), o.low, o.high));
    }
    return pb::tensor(values, tensor.shape());
  });
}

void orthogonal_(const Tensor& weight, double gain, Location where) {
  overwrite("orthogonal_", weight, 2, where, [&] {
    const Index rows = weight.size(0), columns = weight.numel() / rows;
    const Tensor wide = normal({std::min(rows, columns), std::max(rows, columns)}, {DType::fp64});
    orthonormalize(wide);
    return (gain * (rows > columns ? wide.transposed() : wide)).reshaped(weight.shape());
  });
}

}  // namespace pb
