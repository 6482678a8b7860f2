// A launch for each part, which reads its channels where they lie in x, and writes their gradient in the same place.
#include <pullback/backends/cuda/kda/causal_conv1d.h>
#include <pullback/backends/cuda/kit/offsets.h>
#include <pullback/ops/kda_qkv.h>

namespace pb::ops {
namespace {

cuda::Convolution part_of(const KdaQkv& op, Index number, const Tensor& weight, Index head_size) {
  return {.x = op.x,
          .weight = weight,
          .cu_seqlens = op.cu_seqlens,
          .first_channel = number * op.q_weight.size(0),
          .head_size = head_size,
          .eps = static_cast<float>(op.eps)};
}

}  // namespace

bool KdaQkv::cuda_applies() const { return part_of(*this, 0, q_weight, key_size).can_normalize(); }

void KdaQkv::cuda(Stream stream) {
  cuda::check_offsets(stream, *this, x.size(1));
  part_of(*this, 0, q_weight, key_size).forward(stream, q);
  part_of(*this, 1, k_weight, key_size).forward(stream, k);
  part_of(*this, 2, v_weight, 0).forward(stream, v);
}

void KdaQkv::cuda_vjp(Stream stream) {
  part_of(*this, 0, q_weight, key_size).backward(stream, q.grad, x.grad, q_weight.grad, {});
  part_of(*this, 1, k_weight, key_size).backward(stream, k.grad, x.grad, k_weight.grad, {});
  part_of(*this, 2, v_weight, 0).backward(stream, v.grad, x.grad, v_weight.grad, {});
}

}  // namespace pb::ops
