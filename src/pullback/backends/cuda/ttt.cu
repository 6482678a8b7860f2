// `ttt` on the GPU: the choice of path.
#include <pullback/ops/ttt.h>

namespace pb::ops {

void Ttt::cuda(Stream /*stream*/) { fail("there is no GPU kernel for these inputs"); }

void Ttt::cuda_vjp(Stream /*stream*/) { fail("there is no GPU kernel for these inputs"); }

}  // namespace pb::ops
