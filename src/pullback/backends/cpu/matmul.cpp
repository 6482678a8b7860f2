#include <pullback/backends/cpu/gemm.h>
#include <pullback/ops/matmul.h>

namespace pb::ops {

void Matmul::cpu() { cpu::gemm(y, batched(a), batched(b)); }

void Linear::cpu() {
  if (bias.defined()) assign(y, bias);
  cpu::gemm(y.as_matrix(), x.as_matrix(), weight.transposed(), bias.defined());
}

}  // namespace pb::ops
