#include <pullback/backends/cpu/gemm.h>
#include <pullback/backends/lora.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/nf4.h>

namespace pb::ops {
namespace {

/// Where there is a scale, b is one of the adapter's small matrices.
void multiply(const Tensor& c, const Tensor& a, const Tensor& b, const lora::Terms& terms) {
  if (terms.bias.defined()) assign(c, terms.bias);
  cpu::gemm(c, a, terms.scale == 1 ? b : terms.scale * b, terms.accumulate || terms.bias.defined());
}

}  // namespace

void LoraLinear::cpu() { lora::forward(*this, weight, multiply); }

void LoraLinear::cpu_vjp() { lora::backward(*this, weight, multiply); }

void Nf4Linear::cpu() { lora::forward(*this, decoded(), multiply); }

void Nf4Linear::cpu_vjp() { lora::backward(*this, x.wants_grad() ? decoded() : Tensor(), multiply); }

}  // namespace pb::ops
