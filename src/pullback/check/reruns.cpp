#include <pullback/check/reruns.h>

#include <cmath>
#include <random>

namespace pb::detail {
namespace {

/// Undefined if the reference refuses the rerun.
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

NamedTensors poisoned(NamedTensors tensors) {
  for (auto& [name, tensor] : tensors) {
    if (is_float(tensor.dtype())) tensor = full(tensor.shape(), NAN, tensor.options());
  }
  return tensors;
}

void Reruns::attach(Criteria& criteria, const std::string& name) {
  if (name.starts_with("grad.")) {
    criteria.tainted = [this, name] {
      return cached(tainted_gradients_, [&] { return rerun_(poisoned(cotangents_)); }, name);
    };
    criteria.terms = [this, name] { return cached(terms_, [&] { return gradient_terms(); }, name); };
  } else if (with_nan_inputs_) {
    criteria.tainted = [this, name] { return cached(tainted_outputs_, with_nan_inputs_, name); };
  }
}

/// A gradient is a sum of terms J c, one for each element c of the cotangents. With random signs on them, its expected
/// square is the sum of their squares.
NamedTensors Reruns::gradient_terms() const {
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
