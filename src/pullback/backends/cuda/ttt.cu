// `ttt` on the GPU: the choice of path.
#include <pullback/backends/cuda/ttt_general.h>

namespace pb::ops {

void Ttt::cuda(Stream stream) {
  // A kernel that keeps its state on chip is chosen here, and sets `steps` for its VJP.
  cuda::ttt_general(stream, *this);
}

void Ttt::cuda_vjp(Stream stream) { cuda::ttt_general_vjp(stream, *this); }

}  // namespace pb::ops
