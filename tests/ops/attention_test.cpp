#include <pullback/autograd/tape.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/attention.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/gated_attention.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/random.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/unary.h>

#include <cmath>

#include "nondeterministic.h"
#include "testing.h"

namespace pb {
namespace {

using testing::identical;
using testing::relative_error;

/// The head sizes and dtype of one kernel.
struct Kernel {
  Index qk_size, v_size;
  DType dtype;

  double tolerance() const { return dtype == DType::bf16 ? 1e-2 : 1e-4; }
};

std::vector<Kernel> kernels_of(Device device) {
  if (device == Device::cpu) return {{8, 5, DType::fp64}, {8, 5, DType::fp32}};
  return {{8, 5, DType::fp32},
          {64, 64, DType::bf16},
          {128, 128, DType::bf16},
          {192, 128, DType::bf16},
          {256, 256, DType::bf16}};
}

struct Results {
  Tensor o, dq, dk, dv;
};

struct Problem {
  Tensor q, k, v, cotangent;
  AttentionOptions options;
  Tensor gate{};

  Results solve() const {
    const Tensor leaf_q = q.detached().set_wants_grad(), leaf_k = k.detached().set_wants_grad(),
                 leaf_v = v.detached().set_wants_grad();
    Tape tape;
    const Tensor o = gate.defined() ? gated_attention(leaf_q, leaf_k, leaf_v, gate, options)
                                    : attention(leaf_q, leaf_k, leaf_v, options);
    const Gradients gradients = tape.backward({{o, cotangent}});
    return {o, gradients[leaf_q], gradients[leaf_k], gradients[leaf_v]};
  }

  /// In deterministic mode and out of it, where Hopper's backward is another kernel.
  std::array<Results, 2> solve_in_both_modes() const {
    const Results first = solve();
    const testing::Nondeterministic usual;
    return {first, solve()};
  }

  Results reference() const {
    const TensorOptions fp64{DType::fp64, Device::cpu};
    Problem exact{q.copy(fp64), k.copy(fp64), v.copy(fp64), cotangent.copy(fp64), options};
    if (options.cu_seqlens.defined()) exact.options.cu_seqlens = options.cu_seqlens.copy({DType::int32, Device::cpu});
    if (gate.defined()) exact.gate = gate.copy(fp64);
    if (options.mask.defined()) exact.options.mask = options.mask.copy({DType::boolean, Device::cpu});
    if (options.bias.defined()) exact.options.bias = options.bias.copy(fp64);
    if (options.sinks.defined()) exact.options.sinks = options.sinks.copy(fp64);
    return exact.solve();
  }

  /// Draws new values for `count` tokens from `first`.
  void redraw(Index first, Index count) const {
    for (const Tensor& tensor : {q, k, v, cotangent}) {
      const Tensor part = tensor.narrowed(1, first, count);
      assign(part, normal(part.shape(), part.options(), 0, 3));
    }
  }
};

/// Two query heads for each head of keys.
Problem draw(Device device, Kernel kernel, Index queries, Index keys, AttentionOptions options, Index batches = 1,
             Index kv_heads = 1) {
  const TensorOptions place{kernel.dtype, device};
  return {normal({batches, queries, 2 * kv_heads, kernel.qk_size}, place),
          normal({batches, keys, kv_heads, kernel.qk_size}, place),
          normal({batches, keys, kv_heads, kernel.v_size}, place),
          normal({batches, queries, 2 * kv_heads, kernel.v_size}, place), std::move(options)};
}

double worst_error(const Results& got, const Results& expected) {
  return std::max({relative_error(got.o, expected.o), relative_error(got.dq, expected.dq),
                   relative_error(got.dk, expected.dk), relative_error(got.dv, expected.dv)});
}

bool tokens_are_zero(const Tensor& tensor, Index first, Index count) {
  return std::ranges::all_of(tensor.narrowed(1, first, count).to_vector(), [](double x) { return x == 0; });
}

bool same_tokens(const Tensor& a, const Tensor& b, Index first, Index count) {
  return identical(a.narrowed(1, first, count), b.narrowed(1, first, count));
}

bool same_tokens(const Results& a, const Results& b, Index first, Index count) {
  return same_tokens(a.o, b.o, first, count) && same_tokens(a.dq, b.dq, first, count) &&
         same_tokens(a.dk, b.dk, first, count) && same_tokens(a.dv, b.dv, first, count);
}

DEVICE_TEST_CASE("attention: a query that sees nothing and a key that nobody sees get exact zeros") {
  for (const Kernel kernel : kernels_of(device)) {
    CAPTURE(kernel.qk_size);
    const Problem early_queries = draw(device, kernel, 200, 50, {.causal = true});
    for (const Results& got : early_queries.solve_in_both_modes()) {
      CHECK(tokens_are_zero(got.o, 0, 150));
      CHECK(tokens_are_zero(got.dq, 0, 150));
      CHECK_LE(worst_error(got, early_queries.reference()), kernel.tolerance());
    }

    // The first tile that these queries visit is hidden from all but the first ten.
    const Problem old_keys = draw(device, kernel, 50, 241, {.causal = true, .window = 10});
    for (const Results& got : old_keys.solve_in_both_modes()) {
      CHECK(tokens_are_zero(got.dk, 0, 182));
      CHECK(tokens_are_zero(got.dv, 0, 182));
      CHECK_LE(worst_error(got, old_keys.reference()), kernel.tolerance());
    }

    const Problem padded = draw(device, kernel, 200, 200, {.cu_seqlens = tensor({0, 30, 30, 70}, device)});
    for (const Results& got : padded.solve_in_both_modes()) {
      for (const Tensor& result : {got.o, got.dq, got.dk, got.dv}) CHECK(tokens_are_zero(result, 70, 130));
      CHECK_LE(worst_error(got, padded.reference()), kernel.tolerance());
    }
  }
}

DEVICE_TEST_CASE("attention: later tokens do not change one bit of a causal output") {
  for (const Kernel kernel : kernels_of(device)) {
    CAPTURE(kernel.qk_size);
    const Problem problem = draw(device, kernel, 200, 200, {.causal = true});
    const Results before = problem.solve();
    problem.redraw(139, 61);
    const Results after = problem.solve();
    CHECK(same_tokens(before.o, after.o, 0, 139));
    CHECK(same_tokens(before.dq, after.dq, 0, 139));
    CHECK_FALSE(same_tokens(before.o, after.o, 139, 1));
  }
}

DEVICE_TEST_CASE("attention: one packed document does not change one bit of another") {
  constexpr int first = 781, second = 1267;
  for (const Kernel kernel : kernels_of(device)) {
    CAPTURE(kernel.qk_size);
    const Problem problem = draw(device, kernel, first + second, first + second,
                                 {.causal = true, .cu_seqlens = tensor({0, first, first + second}, device)});
    const Results original = problem.solve();
    problem.redraw(first, second);
    const Results new_second = problem.solve();
    problem.redraw(0, first);
    const Results new_both = problem.solve();
    CHECK(same_tokens(original, new_second, 0, first));
    CHECK(same_tokens(new_second, new_both, first, second));
    CHECK_FALSE(same_tokens(original.o, new_second.o, first, 1));
  }
}

DEVICE_TEST_CASE("attention: scores that keep rising along a row are rescaled on the way") {
  for (const Kernel kernel : kernels_of(device)) {
    CAPTURE(kernel.qk_size);
    const Problem problem = draw(device, kernel, 40, 200, {});
    // Keys gain 0.1 each for the first 20 queries, and lose as much for the rest.
    std::vector<float> ramp(200);
    for (std::size_t j = 0; j < ramp.size(); ++j) ramp[j] = static_cast<float>(j) / 200 - 0.5F;
    assign(problem.k.narrowed(3, 0, 1), tensor(ramp, {1, 200, 1, 1}));
    fill(problem.q.narrowed(3, 0, 1).narrowed(1, 0, 20), 20 * std::sqrt(kernel.qk_size));
    fill(problem.q.narrowed(3, 0, 1).narrowed(1, 20, 20), -20 * std::sqrt(kernel.qk_size));
    CHECK_LE(worst_error(problem.solve(), problem.reference()), kernel.tolerance());
  }
}

TEST_CASE("attention: a mask, a bias and sinks give what the plain ops give") {
  const Problem p = draw(Device::cpu, {8, 5, DType::fp64}, 6, 9, {}, 2, 2);
  const Tensor mask = uniform({2, 1, 1, 9}) < 0.7, bias = normal({4, 6, 9}, p.q.options()),
               sinks = normal({4}, p.q.options());
  const auto by_head = [](const Tensor& x) {
    return x.reshaped({2, 9, 2, 1, x.cols()})
        .expanded({2, 9, 2, 2, x.cols()})
        .reshaped({2, 9, 4, x.cols()})
        .transposed(1, 2);
  };
  const Tensor terms =
      exp(matmul(p.q.transposed(1, 2), by_head(p.k).transposed()) * 0.3 + bias) * to(mask, DType::fp64);
  const Tensor weights = terms / (sum(terms, -1, true) + exp(sinks).reshaped({4, 1, 1}));
  const Tensor got = attention(p.q, p.k, p.v, {.scale = 0.3, .mask = mask, .bias = bias, .sinks = sinks});
  CHECK_LE(relative_error(got, matmul(weights, by_head(p.v)).transposed(1, 2)), 1e-12);
}

DEVICE_TEST_CASE("attention: dropout drops its share of the weights, each on its own, and anew in each call") {
  constexpr Index size = 64;  // with equal scores and the identity as values, the output is the weights
  const TensorOptions place{DType::bf16, device};
  const Tensor q = zeros({2, 200, 2, 8}, place), k = zeros({2, size, 1, 8}, place),
               v = zeros({2, size, 1, size}, place);
  for (Index j = 0; j < size; ++j) fill(v.narrowed(1, j, 1).narrowed(3, j, 1), 1);
  const auto draw_weights = [&] { return attention(q, k, v, {.dropout = 0.25}).to_vector(); };
  const std::vector<double> first = draw_weights(), second = draw_weights();
  const double kept = BFloat16(1 / (0.75F * size));
  CHECK(std::ranges::all_of(first, [&](double x) { return x == 0 || x == kept; }));
  // With the same place in the next call, and with neighbours along each axis, near and a block away.
  const auto share_of_both = [&](const std::vector<double>& other, std::size_t distance) {
    double both = 0;
    for (std::size_t i = 0; i < first.size(); ++i)
      both += first[i] == 0 && other[(i + distance) % first.size()] == 0 ? 1 : 0;
    return both / static_cast<double>(first.size());
  };
  CHECK_LT(std::abs(share_of_both(first, 0) - 0.25), 0.008);
  CHECK_LT(std::abs(share_of_both(second, 0) - 0.0625), 0.005);
  for (const Index distance : {Index{1}, Index{8}, Index{16}, size, 2 * size, 16 * size, 32 * size, 400 * size}) {
    CHECK_LT(std::abs(share_of_both(first, distance) - 0.0625), 0.005);
  }
}

GPU_TEST_CASE("attention: the tensor cores read slices of one projection where they lie") {
  const Tensor projection = normal({2, 150, 4, 64}, {DType::bf16, Device::cuda});
  const Tensor q = projection.narrowed(2, 0, 2), k = projection.narrowed(2, 2, 1), v = projection.narrowed(2, 3, 1);
  take_path_used();
  reset_peak_memory(Device::cuda);
  const Index before = memory_stats(Device::cuda).live;
  const Tensor o = attention(q, k, v, {.causal = true});
  CHECK_LT(memory_stats(Device::cuda).peak - before, o.bytes() + k.bytes());
  CHECK_EQ(take_path_used() > KernelPath::general, kernel_limit() > KernelPath::general);
  CHECK(identical(o, attention(q.copy(), k.copy(), v.copy(), {.causal = true})));
}

// Short enough for a race detector, which .ci/gpu runs it under.
GPU_TEST_CASE("races: attention with more jobs than processors, and several steps in each") {
  for (const Kernel kernel : kernels_of(Device::cuda)) {
    if (kernel.dtype != DType::bf16) continue;
    CAPTURE(kernel.qk_size);
    const auto [first, second] = draw(Device::cuda, kernel, 260, 260, {.causal = true}, 1, 23).solve_in_both_modes();
    CHECK_LE(worst_error(first, second), 1e-3);
  }
}

GPU_TEST_CASE("races: attention with an output gate") {
  for (const Index size : {64, 256}) {
    CAPTURE(size);
    Problem problem = draw(Device::cuda, {size, size, DType::bf16}, 140, 150, {.causal = true});
    problem.gate = normal(problem.cotangent.shape(), problem.cotangent.options());
    CHECK_LE(worst_error(problem.solve(), problem.reference()), 1e-2);
  }
}

GPU_TEST_CASE("races: attention with a mask, a bias, sinks and dropout") {
  for (const Index size : {32, 64, 96, 192, 256, 512}) {
    CAPTURE(size);
    const TensorOptions fp32{DType::fp32, Device::cuda};
    Problem problem = draw(Device::cuda, {size, size, DType::bf16}, 140, 150, {.causal = true});
    problem.options.mask = uniform({150}, fp32) < 0.8;
    problem.options.bias = normal({2, 1, 150}, fp32);
    problem.options.sinks = normal({2}, fp32);
    for (const double dropout : {0.0, 0.2}) {
      problem.options.dropout = dropout;
      seed(1);
      const Results got = problem.solve();
      seed(1);
      CHECK_LE(worst_error(got, problem.reference()), 1e-2);
    }
  }
}

LARGE_TEST_CASE("attention: more than 65,535 heads over the batch") {
  for (const Kernel kernel : {Kernel{8, 5, DType::fp32}, Kernel{64, 64, DType::bf16}}) {
    const Problem problem = draw(Device::cuda, kernel, 2, 3, {.causal = true}, 4100, 16);
    const Results expected = problem.reference();
    for (const Results& got : problem.solve_in_both_modes()) CHECK_LE(worst_error(got, expected), kernel.tolerance());
  }
}

LARGE_TEST_CASE("attention: the last heads of tensors with over 2^31 elements") {
  constexpr Index batches = 1025;
  const Problem whole = draw(Device::cuda, {64, 64, DType::bf16}, 128, 16, {}, batches, 128);
  const testing::Nondeterministic usual;  // with the largest workspace
  const Results got = whole.solve();
  const auto last = [](const Tensor& tensor) { return tensor.narrowed(0, batches - 1, 1); };
  const Problem end{last(whole.q), last(whole.k), last(whole.v), last(whole.cotangent)};
  CHECK_LE(worst_error({last(got.o), last(got.dq), last(got.dk), last(got.dv)}, end.reference()), 1e-2);
}

}  // namespace
}  // namespace pb
