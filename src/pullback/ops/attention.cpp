#include <pullback/ops/attention.h>

#include <cmath>
#include <limits>

namespace pb {
namespace ops {

double Attention::score_scale() const { return scale.value_or(1 / std::sqrt(q.size(3))); }

void Attention::shapes(Dims& d) const {
  require(d["Hkv"] > 0 && d["Hq"] % d["Hkv"] == 0, "the heads of q must be a multiple of those of k and v, got ",
          d["Hq"], " and ", d["Hkv"]);
  require(d["Dqk"] >= 1 && d["Dqk"] <= max_head_size, "q and k must have 1 to ", max_head_size, " channels, got ", q);
  require(d["Dv"] >= 1 && d["Dv"] <= max_head_size, "v must have 1 to ", max_head_size, " channels, got ", v);
  require(std::max(d["Tq"], d["Tk"]) <= max_length, "q and k can have at most ", max_length, " tokens");
  require(window >= 0, "window must be positive, or 0 for none, got ", window);
  require(score_scale() >= std::numeric_limits<float>::min() && score_scale() <= std::numeric_limits<float>::max(),
          "scale must be positive, and within the range of fp32, got ", score_scale());
  if (!cu_seqlens.defined()) return;
  require(d["B"] == 1 && d["Tq"] == d["Tk"], "cu_seqlens needs B = 1 and Tq = Tk, got q: ", q, " and k: ", k);
  require(d["Offsets"] > 0, "cu_seqlens must start at 0, but it is empty");
}

}  // namespace ops

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options, Location where) {
  const auto& [causal, window, scale, cu_seqlens] = options;
  return call(ops::Attention{q, k, v, cu_seqlens, causal, window, scale}, where).o;
}

}  // namespace pb
