#include <pullback/ops/kda.h>

namespace pb::ops {

void Kda::cuda(Stream /*stream*/) { fail("there is no CUDA kernel yet"); }
void Kda::cuda_vjp(Stream /*stream*/) { fail("there is no CUDA kernel yet"); }

}  // namespace pb::ops
