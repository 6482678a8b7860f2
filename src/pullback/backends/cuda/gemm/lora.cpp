#include <pullback/backends/cuda/gemm.h>
#include <pullback/backends/lora.h>
#include <pullback/ops/nf4.h>

namespace pb::ops {
namespace {

auto multiply_on(Stream stream) {
  return [stream](const Tensor& c, const Tensor& a, const Tensor& b, const lora::Terms& terms) {
    cuda::gemm(stream, c, a, b, {.accumulate = terms.accumulate, .bias = terms.bias, .scale = terms.scale});
  };
}

}  // namespace

void LoraLinear::cuda(Stream stream) { lora::forward(*this, weight, multiply_on(stream)); }

void LoraLinear::cuda_vjp(Stream stream) { lora::backward(*this, weight, multiply_on(stream)); }

void Nf4Linear::cuda(Stream stream) { lora::forward(*this, decoded(), multiply_on(stream)); }

void Nf4Linear::cuda_vjp(Stream stream) {
  lora::backward(*this, x.wants_grad() ? decoded() : Tensor(), multiply_on(stream));
}

}  // namespace pb::ops
