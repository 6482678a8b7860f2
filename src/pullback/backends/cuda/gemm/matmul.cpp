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
}

}  // namespace pb::ops
