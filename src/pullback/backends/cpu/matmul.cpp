#include <pullback/backends/cpu/gemm.h>
#include <pullback/backends/linear.h>
#include <pullback/ops/arithmetic.h>

namespace pb::ops {
namespace {

using detail::LinearCall;

struct Terms {
  bool accumulate = false;
  Tensor bias;
  double scale = 1;
};

/// Where there is a scale, b is one of the adapter's small matrices.
void multiply(const Tensor& c, const Tensor& a, const Tensor& b, const Terms& terms) {
  if (terms.bias.defined()) assign(c, terms.bias);
  cpu::gemm(c, a, terms.scale == 1 ? b : terms.scale * b, terms.accumulate || terms.bias.defined());
}

}  // namespace

void Matmul::cpu() { cpu::gemm(y, batched(a), batched(b)); }
void Linear::cpu() { LinearCall(*this).forward(multiply); }
void Linear::cpu_vjp() { LinearCall(*this).backward(multiply); }
void LoraLinear::cpu() { LinearCall(*this).forward(multiply); }
void LoraLinear::cpu_vjp() { LinearCall(*this).backward(multiply); }
void Nf4Linear::cpu() { LinearCall(*this).forward(multiply); }
void Nf4Linear::cpu_vjp() { LinearCall(*this).backward(multiply); }

}  // namespace pb::ops
