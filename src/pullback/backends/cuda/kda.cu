// `kda` on the GPU: what every path needs done, and the choice of path.
#include <pullback/backends/cuda/hopper/kda.h>
#include <pullback/backends/cuda/kda_general.h>
#include <pullback/backends/cuda/offsets.h>
#include <pullback/core/settings.h>

namespace pb::ops {

void Kda::cuda(Stream stream) {
  cuda::check_offsets(stream, *this, q.size(1));
  cuda::clear_padding(stream, cu_seqlens, o);
  if (cuda::hopper::kda_takes(q, v, cu_seqlens) && use_path(KernelPath::sm90)) return cuda::hopper::kda(stream, *this);
  cuda::kda_general(stream, *this);
}

void Kda::cuda_vjp(Stream stream) {
  for (const Buffer& gradient : {q.grad, k.grad, v.grad, g.grad, beta.grad}) {
    cuda::clear_padding(stream, cu_seqlens, gradient);
  }
  if (chunks.defined()) return cuda::hopper::kda_vjp(stream, *this);
  cuda::kda_general_vjp(stream, *this);
}

}  // namespace pb::ops
