// `ttt` on the GPU: the choice of path.
#include <pullback/backends/cuda/ttt/ttt_general.h>
#include <pullback/backends/cuda/ttt/ttt_sm90.h>
#include <pullback/core/settings.h>

namespace pb::ops {

void Ttt::cuda(Stream stream) {
  if (cuda::sm90::ttt_takes(*this) && use_path(KernelPath::sm90)) return cuda::sm90::ttt(stream, *this);
  cuda::ttt_general(stream, *this);
}

void Ttt::cuda_vjp(Stream stream) {
  if (steps.defined()) return cuda::sm90::ttt_vjp(stream, *this);
  cuda::ttt_general_vjp(stream, *this);
}

}  // namespace pb::ops
