#include <pullback/ops/nsa.h>

#include <cmath>
#include <limits>

namespace pb {
namespace ops {
namespace {

void check_shared_arguments(Dims& d, const Tensor& q, const Tensor& cu_seqlens, Index block_size, double scale) {
  require(d["Hq"] > 0 && d["Hkv"] > 0 && d["Hq"] % d["Hkv"] == 0,
          "the heads of q must be a positive multiple of those of kc, got ", d["Hq"], " and ", d["Hkv"]);
  require(d["D"] >= 1, "q must have at least 1 channel, got ", q);
  require(d["T"] <= INT32_MAX, "q can have at most ", INT32_MAX, " tokens, got ", q);
  require(block_size >= 1, "block_size must be at least 1, got ", block_size);
  require(scale >= std::numeric_limits<float>::min() && scale <= std::numeric_limits<float>::max(),
          "scale must be positive, and within the range of fp32, got ", scale);
  if (!cu_seqlens.defined()) return;
  require(d["B"] == 1, "cu_seqlens needs B = 1, got q: ", q);
  require(d["Offsets"] > 0, "cu_seqlens must start at 0, but it is empty");
}

}  // namespace

double Nsa::score_scale() const { return scale.value_or(1 / std::sqrt(q.size(3))); }

void Nsa::shapes(Dims& d) const {
  check_shared_arguments(d, q, cu_seqlens, block_size, score_scale());
  require(window >= 1, "window must be at least 1, got ", window);
}

double NsaSelect::score_scale() const { return scale.value_or(1 / std::sqrt(q.size(3))); }

void NsaSelect::shapes(Dims& d) const {
  check_shared_arguments(d, q, cu_seqlens, block_size, score_scale());
  require(top_k >= 1, "top_k must be at least 1, got ", top_k);
  require(init_blocks >= 0, "init_blocks must not be negative, got ", init_blocks);
  require(local_blocks >= 0, "local_blocks must not be negative, got ", local_blocks);
  require(init_blocks <= top_k - local_blocks, "init_blocks + local_blocks must be at most top_k = ", top_k, ", got ",
          init_blocks, " + ", local_blocks);
  d["S"] = top_k;
}

}  // namespace ops

Tensor nsa(const Tensor& q, const NsaKeys& keys, const Tensor& gate_logits, const Tensor& block_idx,
           const NsaOptions& options, Location where) {
  const auto& [kc, vc, ks, vs, kw, vw] = keys;
  const auto& [block_size, window, scale, cu_seqlens] = options;
  return call(ops::Nsa{q, kc, vc, ks, vs, kw, vw, gate_logits, block_idx, cu_seqlens, block_size, window, scale}, where)
      .o;
}

Tensor nsa_select(const Tensor& q, const Tensor& kc, const NsaSelectOptions& options, Location where) {
  const auto& [block_size, top_k, init_blocks, local_blocks, scale, cu_seqlens] = options;
  return call(ops::NsaSelect{q, kc, cu_seqlens, block_size, top_k, init_blocks, local_blocks, scale}, where).block_idx;
}

}  // namespace pb
