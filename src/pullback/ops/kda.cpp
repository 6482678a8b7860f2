#include <pullback/ops/kda.h>

#include <cmath>
#include <limits>

namespace pb {
namespace ops {

double Kda::query_scale() const { return scale.value_or(1 / std::sqrt(q.size(3))); }

bool Kda::wants_any_grad() const {
  return q.wants_grad() || k.wants_grad() || v.wants_grad() || g.wants_grad() || beta.wants_grad() ||
         initial_state.wants_grad();
}

void Kda::shapes(Dims& d) const {
  require(d["H"] > 0 && d["HV"] > 0 && d["HV"] % d["H"] == 0,
          "the heads of v must be a positive multiple of those of q and k, got ", d["HV"], " and ", d["H"]);
  require(d["K"] >= 1 && d["K"] <= max_head_size, "q and k must have 1 to ", max_head_size, " channels, got ", q);
  require(d["V"] >= 1 && d["V"] <= max_head_size, "v must have 1 to ", max_head_size, " channels, got ", v);
  require(g.cols() == d["K"] || g.cols() == 1, "the decay must have the ", d["K"],
          " channels of k, or 1 for a whole head, got ", g);
  require(d["T"] <= max_length, "q can have at most ", max_length, " tokens, got ", q);
  require(chunk_size == 16 || chunk_size == 32 || chunk_size == 64, "chunk_size must be 16, 32 or 64, got ",
          chunk_size);
  require(std::abs(query_scale()) <= std::numeric_limits<float>::max(), "scale must be within the range of fp32, got ",
          query_scale());
  if (cu_seqlens.defined()) {
    require(d["B"] == 1, "cu_seqlens needs B = 1, got q: ", q);
    require(d["Offsets"] > 0, "cu_seqlens must start at 0, but it is empty");
  }
  const Index sequences = cu_seqlens.defined() ? d["Offsets"] - 1 : d["B"];
  require(!initial_state.defined() || d["N"] == sequences, "initial_state must hold one state for each of the ",
          sequences, " sequences, got ", initial_state);
  d["N"] = sequences;
}

}  // namespace ops

KdaResult kda(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g, const Tensor& beta,
              const KdaOptions& options, Location where) {
  const auto& [initial_state, cu_seqlens, scale, chunk_size] = options;
  const auto op = call(ops::Kda{q, k, v, g, beta, initial_state, cu_seqlens, scale, chunk_size}, where);
  return {op.o, op.final_state};
}

}  // namespace pb
