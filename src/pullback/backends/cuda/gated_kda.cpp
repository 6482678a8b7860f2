// `gated_kda` has only Hopper's kernels. Every other call runs as its parts.
#include <pullback/backends/cuda/hopper/kda.h>
#include <pullback/backends/cuda/offsets.h>
#include <pullback/core/settings.h>

namespace pb::ops {

bool GatedKda::cuda_applies() const { return cuda::hopper::kda_takes(q, v, cu_seqlens) && use_path(KernelPath::sm90); }

void GatedKda::cuda(Stream stream) {
  cuda::check_offsets(stream, *this, q.size(1));
  cuda::clear_padding(stream, cu_seqlens, o);
  cuda::hopper::kda(stream, *this);
}

void GatedKda::cuda_vjp(Stream stream) {
  require(chunks.defined(), "the forward kept no chunks; the kernel limit must not rise between it and the backward");
  for (const Buffer& gradient : {q.grad, k.grad, v.grad, x.grad, beta.grad}) {
    cuda::clear_padding(stream, cu_seqlens, gradient);
  }
  cuda::hopper::kda_vjp(stream, *this);
}

}  // namespace pb::ops
