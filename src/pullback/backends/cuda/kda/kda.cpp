// `kda` and `gated_kda` on the GPU: what every path needs done, and the choice of path. `gated_kda` has only the
// chunkwise kernels, and otherwise runs as its parts.
#include <pullback/backends/cuda/kda/kda_chunkwise.h>
#include <pullback/backends/cuda/kda/kda_general.h>
#include <pullback/backends/cuda/kit/offsets.h>
#include <pullback/core/settings.h>

namespace pb::ops {
namespace {

template <class Op>
bool runs_chunkwise(const Op& op) {
  return cuda::chunkwise::takes(op.q, op.v, op.cu_seqlens) && use_path(KernelPath::sm80);
}

template <class Op>
void prepare_forward(Stream stream, const Op& op) {
  cuda::check_offsets(stream, op, op.q.size(1));
  cuda::clear_padding(stream, op.cu_seqlens, op.o);
}

template <class Op>
void prepare_backward(Stream stream, const Op& op, const Field& decays) {
  for (const Buffer& gradient : {op.q.grad, op.k.grad, op.v.grad, decays.grad, op.beta.grad}) {
    cuda::clear_padding(stream, op.cu_seqlens, gradient);
  }
}

}  // namespace

void Kda::cuda(Stream stream) {
  prepare_forward(stream, *this);
  if (runs_chunkwise(*this)) return cuda::chunkwise::kda(stream, *this);
  cuda::kda_general(stream, *this);
}

void Kda::cuda_vjp(Stream stream) {
  prepare_backward(stream, *this, g);
  if (chunks.defined()) return cuda::chunkwise::kda_vjp(stream, *this);
  cuda::kda_general_vjp(stream, *this);
}

/// With one decay for each head, g is so small that there is nothing to save.
bool GatedKda::cuda_applies() const { return x.cols() > 1 && runs_chunkwise(*this); }

void GatedKda::cuda(Stream stream) {
  prepare_forward(stream, *this);
  cuda::chunkwise::kda(stream, *this);
}

void GatedKda::cuda_vjp(Stream stream) {
  require(chunks.defined(), "the forward kept no chunks; the kernel limit must not rise between it and the backward");
  prepare_backward(stream, *this, x);
  cuda::chunkwise::kda_vjp(stream, *this);
}

}  // namespace pb::ops
