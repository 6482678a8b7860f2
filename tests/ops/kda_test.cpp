#include <pullback/check/replay.h>
#include <pullback/pullback.h>

#include <cmath>
#include <latch>
#include <thread>

#include "testing.h"

#if PB_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace pb {
namespace {

using testing::identical;
using testing::relative_error;

constexpr TensorOptions on_host{DType::fp64, Device::cpu};

/// The sizes, dtype and path that select one kernel.
struct Kernel {
  Index k_size, v_size;
  TensorOptions options;
  KernelPath limit = KernelPath::general;
  Index g_size = k_size;

  bool is_bf16() const { return options.dtype == DType::bf16; }
  /// Sound kernels reach 8e-3 with bf16 operands, and about 1e-2 for dg and for repeated keys.
  double tolerance(bool delicate = false) const { return !is_bf16() ? 5e-5 : delicate ? 1.5e-2 : 1e-2; }
};

void for_each_kernel(Device device, const std::function<void(const Kernel&)>& test) {
  struct Restore {
    KernelPath limit = kernel_limit();
    ~Restore() { set_kernel_limit(limit); }
  } const saved;
  std::vector<Kernel> kernels{{8, 5, {DType::fp32, device}},
                              {72, 40, {DType::bf16, device}},
                              {8, 5, {DType::fp32, device}, KernelPath::general, 1}};
  if (device == Device::cuda) {
    kernels.push_back({128, 128, {DType::fp32, device}});
    for (const KernelPath path : {KernelPath::sm80, KernelPath::sm90}) {
      if (!use_path(path)) continue;
      for (const auto& [k, v] : {std::pair{64, 64}, {128, 128}, {144, 80}}) {
        kernels.push_back({k, v, {DType::bf16, device}, path});
        if (k > 64) kernels.push_back({k, v, {DType::bf16, device}, path, 1});
      }
    }
  }
  for (const Kernel& kernel : kernels) {
    INFO(text("K = ", kernel.k_size, " with ", kernel.g_size, " decays, in ", kernel.options.dtype, " up to ",
              kernel.limit));
    set_kernel_limit(kernel.limit);
    test(kernel);
  }
}

/// The inputs of a call, with cotangents in the place of its outputs; or its outputs, with gradients in the place of
/// its inputs.
struct Tensors {
  Tensor q, k, v, g, beta, o, initial_state, final_state;

  template <class F>
  Tensors map(const F& f) const {
    const auto apply = [&](const Tensor& x) { return x.defined() ? f(x) : x; };
    return {apply(q), apply(k), apply(v), apply(g), apply(beta), apply(o), apply(initial_state), apply(final_state)};
  }
  NamedTensors named() const {
    NamedTensors all{{"q", q},
                     {"k", k},
                     {"v", v},
                     {"g", g},
                     {"beta", beta},
                     {"o", o},
                     {"initial_state", initial_state},
                     {"final_state", final_state}};
    std::erase_if(all, [](const auto& entry) { return !entry.second.defined(); });
    return all;
  }
  /// Views, without the states.
  Tensors tokens(Index first, Index count) const {
    return Tensors{q, k, v, g, beta, o}.map([&](const Tensor& x) { return x.narrowed(1, first, count); });
  }
  /// Views of packed sequence `n`.
  Tensors sequence(Index n, Index first, Index count) const {
    Tensors part = tokens(first, count);
    part.initial_state = initial_state.narrowed(0, n, 1);
    part.final_state = final_state.narrowed(0, n, 1);
    return part;
  }
  Tensors batch_entry(Index b) const {
    return map([&](const Tensor& x) { return x.narrowed(0, b, 1); });
  }
};

struct Sizes {
  Index tokens, batch = 1, sequences = batch, key_heads = 1, value_heads = 2;
};

Tensor unit_rows(const Shape& shape, TensorOptions options) {
  const Tensor x = normal(shape, {DType::fp32, options.device});
  return (x / sqrt(sum(square(x), -1, true))).copy(options);
}

Tensors draw(const Kernel& kernel, Sizes sizes, double lowest_g = -0.05, double highest_g = 0) {
  const auto [t, b, n, h, hv] = sizes;
  const TensorOptions narrow = kernel.options, wide{DType::fp32, narrow.device};
  const Shape keys{b, t, h, kernel.k_size}, values{b, t, hv, kernel.v_size},
      states{n, hv, kernel.k_size, kernel.v_size};
  return {.q = unit_rows(keys, narrow),
          .k = unit_rows(keys, narrow),
          .v = normal(values, narrow),
          .g = uniform({b, t, hv, kernel.g_size}, wide, 0, 1) * (highest_g - lowest_g) + lowest_g,
          .beta = uniform({b, t, hv}, narrow),
          .o = normal(values, narrow),
          .initial_state = normal(states, wide, 0, 0.3),
          .final_state = normal(states, wide, 0, 0.1)};
}

/// Runs `op` on the inputs of `given`, and then backward from its cotangents.
Tensors solve_with(const Tensors& given, const std::function<KdaResult(const Tensors&)>& op) {
  const Tensors leaves = given.map([](const Tensor& x) { return x.detached().set_wants_grad(); });
  Tape tape;
  const auto [o, final_state] = op(leaves);
  std::vector<Seed> seeds{{o, given.o}};
  if (given.final_state.defined()) seeds.push_back({final_state, given.final_state});
  const Gradients gradients = tape.backward(std::move(seeds));
  Tensors results = leaves.map([&](const Tensor& x) { return gradients.contains(x) ? gradients[x] : Tensor(); });
  results.o = o;
  results.final_state = final_state;
  return results;
}

Tensors solve(const Tensors& given, const std::vector<int>& offsets = {}) {
  const Tensor cu_seqlens = offsets.empty() ? Tensor() : tensor(offsets, {std::ssize(offsets)}, given.q.device());
  return solve_with(given,
                    [&](const Tensors& x) { return kda(x.q, x.k, x.v, x.g, x.beta, {x.initial_state, cu_seqlens}); });
}

Tensors reference(const Tensors& given, const std::vector<int>& offsets = {}) {
  return solve(given.map([](const Tensor& x) { return x.copy(on_host); }), offsets);
}

void check_close(const Tensors& got, const Tensors& expected, const Kernel& kernel, bool delicate = false) {
  const NamedTensors results = got.named();
  REQUIRE(results.size() == expected.named().size());
  for (const auto& entry : expected.named()) {
    INFO(entry.first);
    CHECK_LE(relative_error(results.at(entry.first), entry.second), kernel.tolerance(delicate || entry.first == "g"));
  }
}

bool all_identical(const Tensors& a, const Tensors& b) {
  return std::ranges::all_of(a.named(),
                             [&](const auto& entry) { return identical(entry.second, b.named().at(entry.first)); });
}

bool is_zero(const Tensor& tensor) {
  return std::ranges::all_of(tensor.to_vector(), [](double x) { return x == 0; });
}

void overwrite(const Tensors& to, const Tensors& from) {
  for (const auto& [name, tensor] : to.named()) assign(tensor, from.named().at(name));
}

DEVICE_TEST_CASE("kda: every element of every fp32 gradient is close, with grouped heads") {
  Tensors given =
      draw({32, 32, {DType::fp32, device}}, {.tokens = 64, .batch = 2, .key_heads = 4, .value_heads = 8}, -2);
  given.initial_state = given.final_state = {};
  fill(given.o, 1);
  const NamedTensors got = solve(given).named(), expected = reference(given).named();
  for (const char* name : {"q", "k", "v", "g", "beta"}) {
    INFO(std::string(name));
    const Tensor& exact = expected.at(name);
    REQUIRE(got.at(name).shape() == given.named().at(name).shape());
    CHECK_LE(max(abs(got.at(name).copy(on_host) - exact) - 2e-2 * abs(exact)).item(), 2e-3);
  }
}

DEVICE_TEST_CASE("kda: the reference cases are within 5e-5 in fp32") {
  for (const char* name : {"grouped_state", "packed_strong_decay"}) {
    const Case subject = load_case(text("tests/cases/kda_", name, ".safetensors"), builtin_ops());
    const Report report = replay(subject, {device, DType::fp32}).report;
    CHECK(report.count(Status::pass) == std::ssize(subject.expected));
    for (const Finding& finding : report.findings) CHECK_LE(finding.error, 5e-5);
  }
}

DEVICE_TEST_CASE("kda: no decay overflows, and dg keeps its digits however small it is") {
  for_each_kernel(device, [](const Kernel& kernel) {
    for (const auto& range : {std::pair{0, 0}, {-5, -5}, {-20, -20}, {-25, -20}, {-30, 0}}) {
      CAPTURE(range.first);
      const Tensors given = draw(kernel, {150}, range.first, range.second);
      check_close(solve(given), reference(given), kernel);
    }
  });
}

DEVICE_TEST_CASE(
    "kda: a token that forgets everything leaves no gradient to the past, and costs later ones no digits") {
  for_each_kernel(device, [](const Kernel& kernel) {
    for (const double g : {-1000.0, -3e38}) {
      const Tensors given = draw(kernel, {150});
      for (const Index t : {0, 1, 70}) fill(given.tokens(t, 1).g, g);
      const Tensors got = solve(given), expected = reference(given);
      check_close(got, expected, kernel);
      CHECK(is_zero(got.initial_state));
      if (!kernel.is_bf16()) CHECK_LE(relative_error(got.o, expected.o), 2e-6);
    }
  });
}

DEVICE_TEST_CASE("kda: repeated and nearly parallel keys, with beta near 1 and no decay") {
  for_each_kernel(device, [](const Kernel& kernel) {
    for (const double spread : {0.0, 0.1}) {
      CAPTURE(spread);
      const Tensors given = draw(kernel, {150}, 0, 0);
      const Tensor keys = given.k.copy(on_host), near = keys.narrowed(1, 0, 1) + spread * keys;
      assign(given.k, near / sqrt(sum(square(near), -1, true)));
      assign(given.beta, uniform(given.beta.shape(), kernel.options, 0.97, 1));
      check_close(solve(given), reference(given), kernel, true);
    }
  });
}

DEVICE_TEST_CASE("kda: a state and its cotangent keep their fp32 digits over thousands of tokens") {
  constexpr Index tokens = 2000;
  for_each_kernel(device, [](const Kernel& kernel) {
    // In bf16, even a whole chunk of this decay would round away.
    for (const double g : {0.0, -2e-5}) {
      const Tensors given = draw(kernel, {tokens}, g, g);
      fill(given.beta, 0);
      fill(given.o, 0);
      const Tensors got = solve(given);
      const double left = std::exp(g * tokens), bound = g == 0 ? 1e-6 : tokens * 0x1p-22;
      CHECK_LE(relative_error(got.final_state, left * given.initial_state), bound);
      CHECK_LE(relative_error(got.initial_state, left * given.final_state), bound);
    }
  });
}

DEVICE_TEST_CASE("kda: two calls joined by the state match one") {
  constexpr Index tokens = 150;
  for_each_kernel(device, [](const Kernel& kernel) {
    const Tensors given = draw(kernel, {tokens, 2}), whole = solve(given);
    for (const Index cut : {0, 1, 64, 77, 149}) {
      CAPTURE(cut);
      const Tensors joined = solve_with(given, [&](const Tensors& all) -> KdaResult {
        const auto part = [&](Index begin, Index end, const Tensor& state) {
          const Tensors x = Tensors{all.q, all.k, all.v, all.g, all.beta}.map(
              [&](const Tensor& input) { return slice(input, 1, begin, end); });
          return kda(x.q, x.k, x.v, x.g, x.beta, {state});
        };
        const KdaResult first = part(0, cut, all.initial_state), second = part(cut, tokens, first.final_state);
        return {concat({first.o, second.o}, 1), second.final_state};
      });
      check_close(joined, whole, kernel);
    }
  });
}

DEVICE_TEST_CASE("kda: packed sequences match single calls, be they empty, of one token, or followed by padding") {
  const std::vector<int> offsets{0, 0, 70, 70, 134, 135, 200, 201};
  for_each_kernel(device, [&](const Kernel& kernel) {
    for (const Index padding : {0, 90}) {
      const Tensors given = draw(kernel, {.tokens = offsets.back() + padding, .sequences = std::ssize(offsets) - 1});
      const Tensors packed = solve(given, offsets);
      for (Index n = 0; n + 1 < std::ssize(offsets); ++n) {
        CAPTURE(n);
        const Index first = offsets[n], count = offsets[n + 1] - first;
        const Tensors alone = given.sequence(n, first, count), got = packed.sequence(n, first, count);
        check_close(got, solve(alone), kernel);
        if (count > 0) continue;
        CHECK(identical(got.final_state, alone.initial_state));
        CHECK(identical(got.initial_state, alone.final_state));
      }
      for (const auto& entry : packed.tokens(offsets.back(), padding).named()) CHECK(is_zero(entry.second));
    }
  });
}

DEVICE_TEST_CASE("kda: each head of each sequence reads its own decays") {
  for_each_kernel(device, [](const Kernel& kernel) {
    const Tensors given = draw(kernel, {.tokens = 70, .batch = 2, .key_heads = 2, .value_heads = 4}, -1, -1);
    assign(given.g, tensor(std::vector<float>{0, -1, -0.01F, -3, -0.3F, -0.03F, -10, -0.1F}, {2, 1, 4, 1}));
    check_close(solve(given), reference(given), kernel);
  });
}

DEVICE_TEST_CASE("kda: one decay for a head is that decay in each of its channels") {
  for_each_kernel(device, [](const Kernel& kernel) {
    if (kernel.g_size > 1) return;
    const Tensors given = draw(kernel, {.tokens = 150, .batch = 2}, -0.3);
    const Tensors repeated = solve_with(given, [&](const Tensors& x) {
      return kda(x.q, x.k, x.v, broadcast_to(x.g, {2, 150, 2, kernel.k_size}), x.beta, {x.initial_state});
    });
    check_close(solve(given), repeated, kernel);
  });
}

DEVICE_TEST_CASE("kda: later tokens do not change one bit of an output") {
  for_each_kernel(device, [](const Kernel& kernel) {
    const Tensors given = draw(kernel, {200}), before = solve(given);
    overwrite(given.tokens(139, 61), draw(kernel, {61}, -100));
    const Tensors after = solve(given);
    CHECK(identical(before.tokens(0, 139).o, after.tokens(0, 139).o));
    CHECK_FALSE(identical(before.tokens(139, 1).o, after.tokens(139, 1).o));
  });
}

DEVICE_TEST_CASE("kda: one packed document does not change one bit of another") {
  constexpr int first = 781, second = 1267;
  const std::vector<int> offsets{0, first, first + second};
  for_each_kernel(device, [&](const Kernel& kernel) {
    const Tensors given = draw(kernel, {.tokens = first + second, .sequences = 2}), original = solve(given, offsets);
    overwrite(given.sequence(1, first, second), draw(kernel, {second}, -30));
    const Tensors new_second = solve(given, offsets);
    overwrite(given.sequence(0, 0, first), draw(kernel, {first}, -30));
    const Tensors new_both = solve(given, offsets);
    CHECK(all_identical(original.sequence(0, 0, first), new_second.sequence(0, 0, first)));
    CHECK(all_identical(new_second.sequence(1, first, second), new_both.sequence(1, first, second)));
    CHECK_FALSE(identical(original.tokens(first, 1).o, new_second.tokens(first, 1).o));
  });
}

DEVICE_TEST_CASE("kda: a refusal names the argument, and the next call works") {
  for_each_kernel(device, [&](const Kernel& kernel) {
    const Tensors x = draw(kernel, {.tokens = 200, .sequences = 3}), before = solve(x, {0, 1, 100, 200});
    CHECK_ERROR(kda(x.q, x.k.narrowed(1, 0, 9), x.v, x.g, x.beta), "kda: k must have shape");
    CHECK_ERROR(kda(x.q, x.k, x.v, x.g.narrowed(2, 0, 1), x.beta), "kda: g must have shape");
    CHECK_ERROR(kda(x.q, x.k, x.v, x.g, x.beta.narrowed(2, 0, 1)), "kda: beta must have shape");
    CHECK_ERROR(kda(x.q, x.k, x.v, x.g, x.beta, {x.initial_state}), "kda: initial_state");
    // On a GPU both passes run before the fault is seen.
    CHECK_ERROR(solve(x, {0, 190, 10, 200}).q.to_vector(), "kda: cu_seqlens must never decrease, got 10 after 190");
    CHECK_ERROR(solve(x, {0, 10, 20, 201}).q.to_vector(), "kda: cu_seqlens holds 201, but there are only 200 tokens");
    CHECK_ERROR(solve(x, {-70, 0, 0, 200}).q.to_vector(), "kda: cu_seqlens must start at 0, got -70");
    CHECK(all_identical(before, solve(x, {0, 1, 100, 200})));
  });
}

#if PB_WITH_CUDA
LARGE_TEST_CASE("kda: results repeat bit for bit while another stream competes for the processors") {
  for_each_kernel(Device::cuda, [](const Kernel& kernel) {
    const Tensors given = draw(kernel, {.tokens = 700, .batch = 5, .key_heads = 16, .value_heads = 32});
    const Tensors alone = solve(given);
    std::latch competing(1);
    const std::jthread rival([&](const std::stop_token& stop) {
      Stream stream = nullptr;
      CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess);
      {
        const StreamScope scope(stream);
        const Tensor x = ones({4096, 4096}, {DType::fp32, Device::cuda});
        matmul(x, x);
        competing.count_down();
        while (!stop.stop_requested()) CHECK(max(matmul(x, x)).item() == 4096);
      }
      cudaStreamDestroy(stream);
    });
    competing.wait();
    for (int run = 0; run < 5; ++run) CHECK(all_identical(alone, solve(given)));
  });
}
#endif

LARGE_TEST_CASE("kda: a thousand short sequences in one pack") {
  std::vector<int> offsets{0};
  for (int n = 0; n < 1000; ++n) offsets.push_back(offsets.back() + (n % 100 == 7 ? 130 : n % 4));
  for_each_kernel(Device::cuda, [&](const Kernel& kernel) {
    const Tensors given = draw(kernel, {.tokens = offsets.back(), .sequences = 1000, .value_heads = 1});
    check_close(solve(given, offsets), reference(given, offsets), kernel);
  });
}

LARGE_TEST_CASE("kda: more than 65,535 heads over the batch, whose states can pass 2^31 elements") {
  constexpr Index batch = 4100;
  for_each_kernel(Device::cuda, [](const Kernel& kernel) {
    Tensors given = draw(kernel, {.tokens = 3, .batch = batch, .sequences = 0, .key_heads = 16, .value_heads = 32});
    given.initial_state = given.final_state = {};
    const Tensors got = solve(given);
    for (const Index b : {Index{0}, batch - 1})
      check_close(got.batch_entry(b), reference(given.batch_entry(b)), kernel);
  });
}

LARGE_TEST_CASE("kda: the last rows of tensors with over 2^31 elements") {
  constexpr Index batch = 1025, tokens = 128, heads = 256;
  for_each_kernel(Device::cuda, [](const Kernel& kernel) {
    if (kernel.k_size != 64 && kernel.k_size != 72) return;  // one for each path
    const Tensors small = draw(kernel, {.tokens = tokens, .batch = batch, .sequences = 0, .value_heads = 1});
    const Tensor v = normal({batch, tokens, heads, kernel.v_size}, kernel.options);
    const Tensor g = uniform({batch, tokens, heads, kernel.k_size}, small.g.options(), -0.1, 0).set_wants_grad();
    const Tensors x{small.q, small.k, v, g.detached(), uniform({batch, tokens, heads}, kernel.options), v};
    const Tensors expected = reference(x.batch_entry(batch - 1));
    Tape tape;  // only one gradient, and v as the cotangent, to fit the card
    const Tensor o = kda(x.q, x.k, x.v, g, x.beta).o;
    const Tensor dg = tape.backward({{o, v}})[g];
    CHECK_LE(relative_error(o.detached().narrowed(0, batch - 1, 1), expected.o), kernel.tolerance());
    CHECK_LE(relative_error(dg.narrowed(0, batch - 1, 1), expected.g), kernel.tolerance(true));
  });
}

GPU_TEST_CASE("kda: the first token's decay has no gradient, unless there is a state") {
  for_each_kernel(Device::cuda, [](const Kernel& kernel) {
    Tensors given = draw(kernel, {.tokens = 70});
    CHECK_FALSE(is_zero(solve(given).g.narrowed(1, 0, 1)));
    given.initial_state = {};
    take_path_used();
    const Tensor first = solve(given).g.narrowed(1, 0, 1);
    const double largest = max(abs(first)).item();
    CHECK_LE(largest, take_path_used() > KernelPath::general ? 0 : 1e-5);
  });
}

GPU_TEST_CASE("kda: the backward finds what the forward kept, whatever the kernel limit has become") {
  const KernelPath highest = kernel_limit();
  for_each_kernel(Device::cuda, [&](const Kernel& kernel) {
    const Tensors given = draw(kernel, {.tokens = 70}), expected = reference(given);
    for (const KernelPath later : {KernelPath::general, highest}) {
      set_kernel_limit(kernel.limit);
      const Tensors got = solve_with(given, [&](const Tensors& x) {
        KdaResult result = kda(x.q, x.k, x.v, x.g, x.beta, {x.initial_state});
        set_kernel_limit(later);
        return result;
      });
      check_close(got, expected, kernel);
    }
  });
}

GPU_TEST_CASE("kda: a row long enough to be cut into segments keeps its history, and bad offsets do it no harm") {
  for_each_kernel(Device::cuda, [](const Kernel& kernel) {
    if (kernel.limit == KernelPath::general) return;
    const Tensors given = draw(kernel, {.tokens = 2200, .sequences = 2, .value_heads = 1}, -1e-3);
    assign(given.beta, 0.1 * given.beta);
    CHECK_ERROR(solve(given, {0, 2100, 10}).q.to_vector(), "kda: cu_seqlens must never decrease");
    CHECK_ERROR(solve(given, {0, -5, 9000}).q.to_vector(), "kda: cu_seqlens");
    check_close(solve(given, {0, 100, 2190}), reference(given, {0, 100, 2190}), kernel);
  });
}

// Short enough for a race detector, which .ci/gpu runs it under.
GPU_TEST_CASE("races: kda, packed") {
  for_each_kernel(Device::cuda, [](const Kernel& kernel) {
    if (kernel.limit == KernelPath::general && kernel.k_size > 8) return;
    // The chunkwise kernels reuse their buffers from the third chunk on, and with more chunks than blocks.
    const Index heads = kernel.k_size == 8 ? 1 : kernel.k_size == 64 ? 54 : 27;
    const std::vector<int> offsets{0, 3, 3, 200};
    const Tensors given = draw(kernel, {.tokens = 205, .sequences = 3, .value_heads = heads});
    check_close(solve(given, offsets), reference(given, offsets), kernel);
  });
}

GPU_TEST_CASE("races: kda, in segments") {
  for_each_kernel(Device::cuda, [](const Kernel& kernel) {
    if (kernel.limit == KernelPath::general || kernel.k_size != 64) return;
    const Tensors given = draw(kernel, {.tokens = 1600, .value_heads = 1});
    check_close(solve(given), reference(given), kernel);
  });
}

}  // namespace
}  // namespace pb
