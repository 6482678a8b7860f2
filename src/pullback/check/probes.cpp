#include <pullback/check/probes.h>

#include <cmath>
#include <random>

namespace pb::detail {
namespace {

/// Undefined if the reference refuses the probe.
Tensor cached(std::optional<NamedTensors>& cache, const std::function<NamedTensors()>& compute,
              const std::string& name) {
  if (!cache) {
    try {
      cache = compute();
    } catch (const Error&) {
      cache.emplace();
    }
  }
  return (*cache)[name];
}

}  // namespace

void Probes::attach(Criteria& criteria, const std::string& name) {
  if (name.starts_with("grad.")) {
    criteria.tainted = [this, name] { return cached(tainted_gradients_, [&] { return tainted_gradients(); }, name); };
    criteria.terms = [this, name] { return cached(terms_, [&] { return gradient_terms(); }, name); };
  } else if (with_nan_inputs_) {
    criteria.tainted = [this, name] { return cached(tainted_outputs_, with_nan_inputs_, name); };
  }
}

NamedTensors Probes::tainted_gradients() const {
  NamedTensors poison = cotangents_;
  for (auto& [name, cotangent] : poison) cotangent = full(cotangent.shape(), NAN, cotangent.options());
  return rerun_(poison);
}

/// A gradient is a sum of terms J c, one for each element c of the cotangents. With random signs on them, its expected
/// square is the sum of their squares.
NamedTensors Probes::gradient_terms() const {
  constexpr int draws = 6;
  std::mt19937_64 random;  // NOLINT(bugprone-random-generator-seed): a verdict must repeat
  std::map<std::string, std::vector<double>> squares;
  NamedTensors results;
  for (int draw = 0; draw < draws; ++draw) {
    NamedTensors flipped = cotangents_;
    for (auto& [name, cotangent] : flipped) {
      std::vector<double> values = cotangent.to_vector();
      for (double& value : values) value = (random() & 1U) != 0 ? value : -value;
      cotangent = tensor(values, cotangent.shape()).copy(cotangent.options());
    }
    results = rerun_(flipped);
    std::erase_if(results, [](const auto& result) { return !result.first.starts_with("grad."); });
    for (const auto& [name, gradient] : results) {
      const std::vector<double> values = gradient.to_vector();
      std::vector<double>& sums = squares[name];
      sums.resize(values.size());
      for (std::size_t i = 0; i < values.size(); ++i) sums[i] += values[i] * values[i];
    }
  }
  for (auto& [name, result] : results) {
    for (double& sum : squares[name]) sum = std::sqrt(sum / draws);
    result = tensor(squares[name], result.shape());
  }
  return results;
}

}  // namespace pb::detail
