// Tensors of more than 2^31 elements, built on the GPU. Their last rows are compared with the CPU's in fp64.
#include <pullback/autograd/dispatch.h>
#include <pullback/ops/cross_entropy.h>
#include <pullback/ops/cumsum.h>
#include <pullback/ops/gather.h>
#include <pullback/ops/norm.h>
#include <pullback/ops/random.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/softmax.h>
#include <pullback/ops/swiglu.h>

#include "testing.h"

using namespace pb;
using testing::relative_error;

namespace {

constexpr TensorOptions on_gpu{DType::bf16, Device::cuda};
constexpr Index compared_rows = 3;

Tensor last_rows(const Tensor& x) { return x.narrowed(0, x.size(0) - compared_rows, compared_rows); }

Tensor for_reference(const Tensor& x) {
  if (!is_float(x.dtype())) return x.copy({x.dtype(), Device::cpu});
  return x.copy({x.dtype(), Device::cpu}).copy({DType::fp64, Device::cpu}).set_wants_grad(x.wants_grad());
}

/// The op's first output, and its gradients. The cotangent is `cotangent` if that is defined, else the output itself.
NamedTensors run(const AnyOp& op, const Tensor& cotangent = {}) {
  Saved kept = forward(op);
  const auto [name, result] = *op.tensors(Role::output).begin();
  NamedTensors results = vjp(std::move(kept), {{name, cotangent.defined() ? cotangent : result}});
  results["result"] = result;
  return results;
}

/// For ops that treat rows apart, or ignore all but the last. Tensors with `rows` rows are cut for the reference.
template <class Op>
void check_last_rows(Op op, Index rows, const Tensor& cotangent = {}) {
  CAPTURE(std::string(Op::op_name));
  const auto cut = [&](const Tensor& x) {
    return x.rank() > 0 && x.size(0) == rows ? last_rows(x).set_wants_grad(x.wants_grad()) : x;
  };
  const AnyOp small(op_ref(op));
  for (const auto& [name, input] : small.tensors(Role::input)) small.set(name, for_reference(cut(input)));
  const NamedTensors got = run(AnyOp(op_ref(op)), cotangent);
  for (const auto& entry : run(small, cotangent.defined() ? for_reference(cut(cotangent)) : cotangent)) {
    CAPTURE(entry.first);
    CHECK(relative_error(cut(got.at(entry.first)), entry.second) < 2e-2);
  }
}

}  // namespace

LARGE_TEST_CASE("row ops reach the last rows of 262,144 x 8,960") {
  const Index rows = 262144, cols = 8960;
  const Tensor x = normal({rows, cols}, on_gpu).set_wants_grad(), g = normal(x.shape(), on_gpu);
  check_last_rows(ops::RmsNorm{.x = x, .weight = normal({cols}, on_gpu)}, rows, g);
  check_last_rows(ops::LayerNorm{.x = x}, rows, g);
  check_last_rows(ops::Swiglu{.gate = x, .up = g}, rows, g);
  check_last_rows(ops::Softmax{.x = x}, rows, g);
  check_last_rows(ops::Cumsum{.x = x}, rows, g);
  check_last_rows(ops::Sum{.x = x, .axes = {1}}, rows);
  check_last_rows(ops::Gather{.x = x, .index = full({rows, 2}, cols - 1, x.options(DType::int32))}, rows);

  const ops::Max greatest = call(ops::Max{.x = x, .axes = {1}});
  CHECK(relative_error(last_rows(greatest.y), max(for_reference(last_rows(x)), 1)) == 0);
  fill(last_rows(x), 100);
  CHECK(call(ops::Max{.x = x}).index.item<Index>() == (rows - compared_rows) * cols);
}

LARGE_TEST_CASE("embedding reaches the last rows of a 262,144 x 8,960 table") {
  const int rows = 262144;
  const Tensor weight = normal({rows, 8960}, on_gpu).set_wants_grad();
  ops::Embedding op{.weight = weight, .ids = tensor({rows - 3, rows - 2, rows - 1}, Device::cuda)};
  const NamedTensors got = run(AnyOp(op_ref(op)));
  CHECK(relative_error(got.at("result"), last_rows(weight)) == 0);
  CHECK(relative_error(last_rows(got.at("weight")), last_rows(weight)) == 0);
}

LARGE_TEST_CASE("the losses reach the last rows of 65,536 x 50,257 logits") {
  const Index rows = 65536, classes = 50257;
  const Tensor targets = full({rows}, -100, {DType::int32, Device::cuda});
  assign(last_rows(targets), tensor({0, 31415, 50256}));
  check_last_rows(ops::CrossEntropy{.logits = normal({rows, classes}, on_gpu).set_wants_grad(), .targets = targets},
                  rows);

  const Tensor x = normal({rows, 16}, on_gpu).set_wants_grad(), weight = normal({classes, 16}, on_gpu).set_wants_grad();
  reset_peak_memory(Device::cuda);
  const Index before = memory_stats(Device::cuda).live, gradient_bytes = 4 * (x.numel() + weight.numel());
  check_last_rows(ops::LinearCrossEntropy{.x = x, .weight = weight, .targets = targets}, rows);
  CHECK(memory_stats(Device::cuda).peak - before <= (Index{1} << 30) + gradient_bytes);
}
