// `nsa` and `nsa_select` on the GPU: the choice of path.
#include <pullback/backends/cuda/kit/offsets.h>
#include <pullback/backends/cuda/nsa/nsa_fused.h>
#include <pullback/backends/cuda/nsa/nsa_general.h>

namespace pb::ops {
namespace {

KernelPath path_if(bool fuses) {
  if (fuses && use_path(KernelPath::sm90)) return KernelPath::sm90;
  return fuses && use_path(KernelPath::sm80) ? KernelPath::sm80 : KernelPath::general;
}

}  // namespace

void Nsa::cuda(Stream stream) {
  cuda::check_offsets(stream, *this, q.size(1));
  const KernelPath path = path_if(cuda::nsa_fuses(*this));
  path == KernelPath::general ? cuda::nsa_general(stream, *this) : cuda::nsa_fused(stream, path, *this);
  cuda::clear_padding(stream, cu_seqlens, o);
}

void Nsa::cuda_vjp(Stream stream) {
  const KernelPath path = path_if(branches.defined());
  path == KernelPath::general ? cuda::nsa_general_vjp(stream, *this) : cuda::nsa_fused_vjp(stream, path, *this);
  // The padding's gates may be NaN, and it lies in no tile of the selection.
  for (const Buffer& gradient : {q.grad, gate_logits.grad, ks.grad, vs.grad}) {
    cuda::clear_padding(stream, cu_seqlens, gradient);
  }
}

void NsaSelect::cuda(Stream stream) {
  if (block_idx.given()) return;
  cuda::check_offsets(stream, *this, q.size(1));
  const KernelPath path = path_if(cuda::nsa_select_fuses(*this));
  if (path == KernelPath::sm90) return cuda::nsa_select_fused<KernelPath::sm90>(stream, *this);
  if (path == KernelPath::sm80) return cuda::nsa_select_fused<KernelPath::sm80>(stream, *this);
  cuda::nsa_select_general(stream, *this);
}

}  // namespace pb::ops
