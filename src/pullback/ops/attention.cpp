#include <pullback/core/generator.h>
#include <pullback/ops/attention.h>
#include <pullback/ops/copy.h>

#include <cmath>
#include <limits>

namespace pb {
namespace ops {
namespace {

bool broadcasts_to(const Shape& from, const Shape& to) {
  const auto fits = [](Index size, Index whole) { return size == 1 || size == whole; };
  return from.rank() <= to.rank() && std::equal(from.begin(), from.end(), to.end() - from.rank(), fits);
}

}  // namespace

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
  for (const auto& [name, tensor] : {std::pair<const char*, const Tensor&>{"mask", mask}, {"bias", bias}}) {
    require(!tensor.defined() || broadcasts_to(tensor.shape(), score_shape()), name,
            " must broadcast to [B, Hq, Tq, Tk] = ", score_shape(), ", got ", tensor);
  }
  require(dropout >= 0 && dropout <= 1, "dropout must be between 0 and 1, got ", dropout);
  require(dropout == 0 || key.defined(), "dropout needs a key");
  if (!cu_seqlens.defined()) return;
  require(d["B"] == 1 && d["Tq"] == d["Tk"], "cu_seqlens needs B = 1 and Tq = Tk, got q: ", q, " and k: ", k);
  require(d["Offsets"] > 0, "cu_seqlens must start at 0, but it is empty");
}

}  // namespace ops

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options, Location where) {
  const auto& [causal, window, scale, cu_seqlens, mask, bias, sinks, dropout] = options;
  const auto wide = [&](const Tensor& x) {
    return x.defined() && x.dtype() == DType::bf16 ? to(x, DType::fp32, where) : x;
  };
  const Tensor key = dropout > 0 && q.defined() ? next_key(q.device()) : Tensor();
  return call(ops::Attention{q, k, v, cu_seqlens, causal, window, scale, mask, wide(bias), wide(sinks), key, dropout},
              where)
      .o;
}

}  // namespace pb
