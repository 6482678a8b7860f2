// The ops of matrix products, and the choice of path for the linear ones.
#include <pullback/backends/cuda/gemm.h>
#include <pullback/backends/cuda/gemm/fp8_linear.h>
#include <pullback/backends/cuda/gemm/fused_linear.h>

namespace pb::ops {
namespace {

using cuda::gemm;
using detail::LinearCall;

/// A lone weight is fused only for the sake of its adapter.
void run(Stream stream, const LinearCall& call, Pass pass) {
  const LinearCall::Layer& layer = call.layers[0];
  if (layer.rank() > 0 && layer.is_fusable(call.x) && layer.is_worth_copying(call.x))
    return pass == Pass::forward ? cuda::fused_linear(stream, call) : cuda::fused_linear_vjp(stream, call);
  const auto multiply = [=](const Tensor& c, const Tensor& a, const Tensor& b, const cuda::GemmOptions& options) {
    gemm(stream, c, a, b, options);
  };
  pass == Pass::forward ? call.forward(multiply) : call.backward(multiply);
}

}  // namespace

void Matmul::cuda(Stream stream) { gemm(stream, y, batched(a), batched(b)); }
void Linear::cuda(Stream stream) { run(stream, LinearCall(*this), Pass::forward); }
void Linear::cuda_vjp(Stream stream) { run(stream, LinearCall(*this), Pass::vjp); }
void LoraLinear::cuda(Stream stream) { run(stream, LinearCall(*this), Pass::forward); }
void LoraLinear::cuda_vjp(Stream stream) { run(stream, LinearCall(*this), Pass::vjp); }
void Nf4Linear::cuda(Stream stream) { run(stream, LinearCall(*this), Pass::forward); }
void Nf4Linear::cuda_vjp(Stream stream) { run(stream, LinearCall(*this), Pass::vjp); }
void StackedLinear::cuda(Stream stream) { (fp8 ? cuda::fp8_linear : cuda::fused_linear)(stream, LinearCall(*this)); }
void StackedLinear::cuda_vjp(Stream stream) {
  (fp8 ? cuda::fp8_linear_vjp : cuda::fused_linear_vjp)(stream, LinearCall(*this));
  if (residual.wants_grad()) residual.grad = y.grad;
}

void QkvRope::cuda(Stream stream) {
  StackedLinear stack = projection();
  cuda::fused_qkv_rope(stream, LinearCall(stack), *this);
  low_rank = stack.low_rank;
}

void QkvRope::cuda_vjp(Stream stream) {
  StackedLinear stack = projection();
  stack.y.grad = empty(stacked_shape(), x.options());
  {                                            // the cotangents are freed before the GEMMs
    SplitRope split = rotation(stack.y.grad);  // of its x, the VJP reads only the shape
    split.x.grad = stack.y.grad;
    std::swap(split.q.grad, q.grad), std::swap(split.k.grad, k.grad), std::swap(split.v.grad, v.grad);
    split.cuda_vjp(stream);
  }
  stack.cuda_vjp(stream);
  x.grad = stack.x.grad;
  const auto take = [](std::vector<Field>& to, const std::vector<Field>& from) {
    for (std::size_t i = 0; i < to.size(); ++i) to[i].grad = from[i].grad;
  };
  take(weights, stack.weights), take(biases, stack.biases), take(lora_a, stack.lora_a), take(lora_b, stack.lora_b);
}

}  // namespace pb::ops
