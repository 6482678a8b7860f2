// `nsa` and `nsa_select` on the GPU: the choice of path.
#include <pullback/backends/cuda/nsa_general.h>

namespace pb::ops {

void Nsa::cuda(Stream stream) {
  // Hopper: here, if `nsa_takes` and `use_path`.
  cuda::nsa_general(stream, *this);
}

void Nsa::cuda_vjp(Stream stream) {
  // Hopper: here, if `branches` is defined.
  cuda::nsa_general_vjp(stream, *this);
}

void NsaSelect::cuda(Stream stream) {
  if (block_idx.given()) return;
  // Hopper: here, if `nsa_select_takes` and `use_path`.
  cuda::nsa_select_general(stream, *this);
}

}  // namespace pb::ops
