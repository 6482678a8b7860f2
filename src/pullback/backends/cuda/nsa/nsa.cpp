// `nsa` and `nsa_select` on the GPU: the choice of path.
#include <pullback/backends/cuda/nsa/nsa_general.h>
#include <pullback/backends/cuda/nsa/nsa_sm90.h>
#include <pullback/core/settings.h>

namespace pb::ops {

void Nsa::cuda(Stream stream) {
  if (cuda::hopper::nsa_takes(*this) && use_path(KernelPath::sm90)) return cuda::hopper::nsa(stream, *this);
  cuda::nsa_general(stream, *this);
}

void Nsa::cuda_vjp(Stream stream) {
  if (branches.defined()) return cuda::hopper::nsa_vjp(stream, *this);
  cuda::nsa_general_vjp(stream, *this);
}

void NsaSelect::cuda(Stream stream) {
  if (block_idx.given()) return;
  if (cuda::hopper::nsa_select_takes(*this) && use_path(KernelPath::sm90))
    return cuda::hopper::nsa_select(stream, *this);
  cuda::nsa_select_general(stream, *this);
}

}  // namespace pb::ops
