#include <pullback/backends/cuda/gemm.h>
#include <pullback/ops/matmul.h>

namespace pb::ops {

void Matmul::cuda(Stream stream) { cuda::gemm(stream, y, batched(a), batched(b)); }

void Linear::cuda(Stream stream) {
  cuda::gemm(stream, y.as_matrix(), x.as_matrix(), weight.transposed(), {.bias = bias});
}

}  // namespace pb::ops
