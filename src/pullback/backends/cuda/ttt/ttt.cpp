// `ttt` on the GPU: the choice of path.
#include <pullback/backends/cuda/kit/offsets.h>
#include <pullback/backends/cuda/ttt/ttt_general.h>
#include <pullback/backends/cuda/ttt/ttt_on_chip.h>

namespace pb::ops {
namespace {

bool fits_on_chip(const Ttt& op) {
  const Index length = op.q.size(1), context = op.context_length();
  const bool has_work = op.w0_out.size(0) > 0 && length + context > 0;
  return cuda::ttt_fits_on_chip(op.q.dtype(), op.w0.size(1), op.w0.size(2), op.muon_steps) && has_work &&
         std::max(length, context) < Ttt::max_packed_length;
}

}  // namespace

void Ttt::cuda(Stream stream) {
  cuda::check_offsets(stream, *this, q.size(1));
  if (!fits_on_chip(*this) || !use_path(KernelPath::sm80)) {
    cuda::ttt_general(stream, *this);
  } else if (use_path(KernelPath::sm90)) {
    cuda::ttt_on_chip<KernelPath::sm90>(stream, *this);
  } else {
    cuda::ttt_on_chip<KernelPath::sm80>(stream, *this);
  }
  cuda::clear_padding(stream, cu_seqlens, o);
}

void Ttt::cuda_vjp(Stream stream) {
  if (!steps.defined()) {
    cuda::ttt_general_vjp(stream, *this);
  } else if (use_path(KernelPath::sm90)) {
    cuda::ttt_on_chip_vjp<KernelPath::sm90>(stream, *this);
  } else {
    cuda::ttt_on_chip_vjp<KernelPath::sm80>(stream, *this);
  }
  for (const Field* input : token_inputs()) cuda::clear_padding(stream, cu_seqlens, input->grad);
}

}  // namespace pb::ops
