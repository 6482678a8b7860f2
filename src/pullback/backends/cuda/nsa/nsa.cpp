// `nsa` and `nsa_select` on the GPU: the choice of path.
#include <pullback/backends/cuda/nsa/nsa_general.h>
#include <pullback/backends/cuda/nsa/nsa_sm90.h>
#include <pullback/core/settings.h>

namespace pb::ops {

void Nsa::cuda(Stream stream) {
  if (cuda::sm90::nsa_takes(*this) && use_path(KernelPath::sm90)) return cuda::sm90::nsa(stream, *this);
  cuda::nsa_general(stream, *this);
}

void Nsa::cuda_vjp(Stream stream) {
  if (branches.defined()) return cuda::sm90::nsa_vjp(stream, *this);
  cuda::nsa_general_vjp(stream, *this);
}

void NsaSelect::cuda(Stream stream) {
  if (block_idx.given()) return;
  if (cuda::sm90::nsa_select_takes(*this) && use_path(KernelPath::sm90)) return cuda::sm90::nsa_select(stream, *this);
  cuda::nsa_select_general(stream, *this);
}

}  // namespace pb::ops
