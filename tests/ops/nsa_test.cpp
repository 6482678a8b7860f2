#include <pullback/autograd/tape.h>
#include <pullback/check/draw.h>
#include <pullback/check/gradcheck.h>
#include <pullback/core/settings.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/attention.h>
#include <pullback/ops/nsa.h>
#include <pullback/ops/random.h>
#include <pullback/ops/reduce.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "nondeterministic.h"
#include "testing.h"

namespace pb {
namespace {

using testing::identical;
using testing::relative_error;

constexpr TensorOptions fp64{DType::fp64, Device::cpu};
constexpr std::array input_names{"q", "kc", "vc", "ks", "vs", "kw", "vw", "gate_logits"};

struct Kernel {
  TensorOptions options;
  Index channels;
  KernelPath limit = kernel_limit();

  double tolerance() const { return options.dtype == DType::bf16 ? 2e-2 : 1e-4; }
};

/// Calls `f(kernel)` for each kernel path, and on the fastest for each of its head sizes.
void for_each_kernel(Device device, const std::function<void(const Kernel&)>& f) {
  struct Restore {
    KernelPath limit = kernel_limit();
    ~Restore() { set_kernel_limit(limit); }
  } const restore;
  const TensorOptions fp32{DType::fp32, device}, bf16{DType::bf16, device};
  const std::vector<Kernel> on_cpu{{fp64, 5}, {fp32, 8}};
  const std::vector<Kernel> on_gpu{{fp32, 5},
                                   {bf16, 64, KernelPath::general},
                                   {bf16, 128, std::min(kernel_limit(), KernelPath::sm80)},
                                   {bf16, 32},
                                   {bf16, 64},
                                   {bf16, 128}};
  for (const Kernel& kernel : device == Device::cpu ? on_cpu : on_gpu) {
    INFO(text(kernel.options.dtype, " with D = ", kernel.channels, " up to ", kernel.limit));
    set_kernel_limit(kernel.limit);
    f(kernel);
  }
}

/// "o", and each gradient under its input's name.
using Results = NamedTensors;

struct Problem {
  NamedTensors tensors;  ///< The inputs, and the cotangent as "o".
  NsaOptions options;

  const Tensor& operator[](const char* name) const { return tensors.at(name); }

  Results solve() const {
    NamedTensors x;
    for (const char* name : input_names) x[name] = tensors.at(name).detached().set_wants_grad();
    Tape tape;
    const Tensor o = nsa(x["q"], {x["kc"], x["vc"], x["ks"], x["vs"], x["kw"], x["vw"]}, x["gate_logits"],
                         tensors.at("block_idx"), options);
    const Gradients gradients = tape.backward({{o, tensors.at("o")}});
    Results results{{"o", o.detached()}};
    for (const auto& [name, input] : x) results[name] = gradients[input];
    return results;
  }

  Problem changed(const std::function<Tensor(const Tensor&)>& change) const {
    Problem other = *this;
    for (auto& [name, tensor] : other.tensors) tensor = change(tensor);
    return other;
  }
  Problem moved(TensorOptions to) const {
    return changed([&](const Tensor& x) { return x.copy({is_float(x.dtype()) ? to.dtype : x.dtype(), to.device}); });
  }
  Problem narrowed(int axis, Index first, Index count) const {
    return changed([&](const Tensor& x) { return x.narrowed(axis, first, count); });
  }
  Results reference() const { return moved(fp64).solve(); }

  /// Gives every query the same blocks.
  void choose(const std::vector<int>& row) {
    const Tensor& keys = tensors.at("kc");
    tensors["block_idx"] = tensor(row, {std::ssize(row)}, keys.device())
                               .expanded(keys.shape().slice(0, 3) + Shape{std::ssize(row)})
                               .copy();
  }
  void set_gate(int branch, double logit) const { fill(tensors.at("gate_logits").narrowed(3, branch, 1), logit); }
  void open_only(int branch) const {
    for (int b = 0; b < 3; ++b) set_gate(b, b == branch ? 200 : -200);
  }
  Tensor select(Index top_k) const {
    return nsa_select(tensors.at("q"), tensors.at("kc"),
                      {.block_size = options.block_size, .top_k = top_k, .cu_seqlens = options.cu_seqlens});
  }
};

struct Sizes {
  Index batches = 2, tokens = 150, kv_heads = 2, group = 3, slots = 4;
  NsaOptions options{.block_size = 16, .window = 20};
};

Problem draw(const Kernel& kernel, const Sizes& sizes = {}) {
  const auto heads = [&](Index count, Index channels) {
    return normal({sizes.batches, sizes.tokens, count, channels}, kernel.options);
  };
  Problem problem{.options = sizes.options};
  for (const char* name : {"q", "o"}) problem.tensors[name] = heads(sizes.kv_heads * sizes.group, kernel.channels);
  for (const char* name : {"kc", "vc", "ks", "vs", "kw", "vw"})
    problem.tensors[name] = heads(sizes.kv_heads, kernel.channels);
  problem.tensors["gate_logits"] = heads(sizes.kv_heads * sizes.group, 3);
  problem.tensors["block_idx"] = problem.select(sizes.slots);
  return problem;
}

double worst_error(const Results& got, const Results& expected) {
  double worst = 0;
  for (const auto& [name, result] : got) worst = std::max(worst, relative_error(result, expected.at(name)));
  return worst;
}

Results narrowed(Results results, int axis, Index first, Index count) {
  for (auto& [name, result] : results) result = result.narrowed(axis, first, count);
  return results;
}

Tensor tokens(const Tensor& tensor, Index first, Index count) { return tensor.narrowed(1, first, count); }

bool is_zero(const Tensor& tensor) {
  return std::ranges::all_of(tensor.to_vector(), [](double x) { return x == 0; });
}

/// Infinite for NaN.
double largest_difference(const Tensor& got, const Tensor& expected) {
  const std::vector<double> a = got.to_vector(), b = expected.to_vector();
  double largest = 0;
  for (std::size_t i = 0; i < a.size(); ++i)
    largest = std::isnan(a[i]) ? HUGE_VAL : std::max(largest, std::abs(a[i] - b[i]));
  return largest;
}

std::vector<int> row_of(const Tensor& block_idx, Index token, Index head = 0) {
  return tokens(block_idx, token, 1).narrowed(0, 0, 1).narrowed(2, head, 1).to_vector<int>();
}

GPU_TEST_CASE("nsa: seven shapes keep within absolute bounds of fp64") {
  const OpDef& def = op_def<ops::Nsa>();
  const Samples samples = samples_of(def);
  const KernelPath highest = kernel_limit();
  REQUIRE_EQ(std::ranges::count(samples.all, "acceptance", &Sample::label), 7);
  for (const Sample& sample : samples.all) {
    if (sample.label != "acceptance") continue;
    for (const DType dtype : {DType::fp32, DType::bf16}) {
      const Case drawn = draw_case(def, sample, {dtype, Device::cuda}, 0);
      const auto attrs = nlohmann::json::parse(drawn.attrs);
      Problem problem{drawn.inputs, {attrs["block_size"].get<Index>(), attrs["window"].get<Index>()}};
      problem.tensors["o"] = normal(problem["q"].shape(), problem["q"].options());
      const Results expected = problem.reference();
      for (const KernelPath limit : {KernelPath::general, std::min(highest, KernelPath::sm80), highest}) {
        set_kernel_limit(limit);
        const testing::Nondeterministic usual;
        for (const auto& result : problem.solve()) {
          INFO(text(result.first, " of ", sample.spec, " in ", dtype, " up to ", limit));
          const bool output = result.first == "o";
          const double bound = dtype == DType::fp32 ? (output ? 2e-3 : 3e-3) : (output ? 3e-2 : 7e-2);
          CHECK_LE(largest_difference(result.second, expected.at(result.first)), bound);
        }
      }
    }
  }
}

DEVICE_TEST_CASE("nsa: with every block chosen, or the widest window, a branch is causal attention") {
  for_each_kernel(device, [](const Kernel& kernel) {
    Problem problem = draw(kernel);
    problem.choose({9, 8, 7, 6, 5, 4, 3, 2, 1, 0});
    problem.options.window = INT32_MAX;
    const auto causal = [&](const char* k, const char* v) {
      return attention(problem["q"], problem[k], problem[v], {.causal = true});
    };
    problem.open_only(1);
    CHECK_LE(relative_error(problem.solve()["o"], causal("ks", "vs")), kernel.tolerance());
    problem.open_only(2);
    CHECK_LE(relative_error(problem.solve()["o"], causal("kw", "vw")), kernel.tolerance());
  });
}

DEVICE_TEST_CASE("nsa: a window of 1 gives the query's own value") {
  for_each_kernel(device, [](const Kernel& kernel) {
    const Problem problem = draw(kernel, {.group = 1, .options = {16, 1}});
    problem.open_only(2);
    CHECK_LE(relative_error(problem.solve()["o"], problem["vw"]), kernel.tolerance());
  });
}

DEVICE_TEST_CASE("nsa: a row of block_idx is a set, and every int32 is safe in it") {
  for_each_kernel(device, [](const Kernel& kernel) {
    Problem problem = draw(kernel);
    problem.choose({1, 4, 9});
    const Results expected = problem.reference();
    problem.choose({-1, 9, INT32_MAX, 4, 4, INT32_MIN, 1 << 28, 10, 1, (1 << 28) + 2, -5, 9});
    const Results got = problem.solve();
    CHECK_LE(worst_error(got, expected), kernel.tolerance());
    for (const char* name : {"ks", "vs"}) {
      CHECK(is_zero(tokens(got.at(name), 0, 16)));
      CHECK(is_zero(tokens(got.at(name), 80, 64)));
      CHECK_FALSE(is_zero(tokens(got.at(name), 149, 1)));
    }
  });
}

DEVICE_TEST_CASE("nsa: a branch that sees nothing gives exact zeros") {
  for_each_kernel(device, [](const Kernel& kernel) {
    Problem problem = draw(kernel);
    problem.choose({-1, 3});
    Results got = problem.solve();
    CHECK_LE(worst_error(got, problem.reference()), kernel.tolerance());
    const Tensor compression = got["gate_logits"].narrowed(3, 0, 1), selection = got["gate_logits"].narrowed(3, 1, 1);
    CHECK(is_zero(tokens(compression, 0, 15)));
    CHECK_FALSE(is_zero(tokens(compression, 15, 1)));
    CHECK(is_zero(tokens(selection, 0, 48)));
    CHECK_FALSE(is_zero(tokens(selection, 48, 1)));
    problem.set_gate(2, -1000);
    got = problem.solve();
    CHECK(is_zero(tokens(got["o"], 0, 15)));
    CHECK(is_zero(tokens(got["q"], 0, 15)));
  });
}

DEVICE_TEST_CASE("nsa: a last partial block is never pooled, and no output depends on T") {
  for_each_kernel(device, [](const Kernel& kernel) {
    const Problem problem = draw(kernel);
    const Tensor whole = problem.solve()["o"];
    for (const Index length : {1, 15, 16, 17, 127, 129}) {
      CAPTURE(length);
      Results got = problem.narrowed(1, 0, length).solve();
      CHECK_LE(relative_error(got["o"], tokens(whole, 0, length)), kernel.tolerance());
      for (const char* name : {"kc", "vc"}) CHECK(is_zero(tokens(got[name], length / 16 * 16, length % 16)));
    }
  });
}

DEVICE_TEST_CASE("nsa: later tokens do not change one bit of an output or a choice") {
  for_each_kernel(device, [](const Kernel& kernel) {
    for (const Index kept : {95, 96, 103}) {
      CAPTURE(kept);
      Problem problem = draw(kernel);
      const Tensor before = problem.solve()["o"], chosen = problem["block_idx"];
      for (const char* name : input_names) {
        const Tensor later = tokens(problem[name], kept, 150 - kept);
        assign(later, normal(later.shape(), later.options(), 0, 1e6));  // would outweigh any finite mask
      }
      problem.tensors["block_idx"] = problem.select(4);
      const Tensor after = problem.solve()["o"];
      CHECK(identical(tokens(before, 0, kept), tokens(after, 0, kept)));
      CHECK(identical(tokens(chosen, 0, kept), tokens(problem["block_idx"], 0, kept)));
      CHECK_FALSE(identical(tokens(before, kept, 1), tokens(after, kept, 1)));
    }
  });
}

DEVICE_TEST_CASE("nsa: gate logits of 200 and -200 give finite results") {
  for_each_kernel(device, [](const Kernel& kernel) {
    const Problem problem = draw(kernel);
    problem.set_gate(0, 200);
    problem.set_gate(1, -200);
    Results got = problem.solve();
    for (const char* name : {"ks", "vs"}) {
      CHECK_LE(largest_difference(got[name], zeros(got[name].shape())), 1e-30);
      got.erase(name);
    }
    CHECK_LE(worst_error(got, problem.reference()), kernel.tolerance());
  });
}

DEVICE_TEST_CASE("nsa: the heads of a group keep their own maxima, at scores near 1e4 and -1e4") {
  for_each_kernel(device, [](const Kernel& kernel) {
    Problem problem = draw(kernel);
    const Tensor last = problem["q"].narrowed(3, 0, 1);
    for (const char* name : {"kc", "ks", "kw"}) fill(problem[name].narrowed(3, 0, 1), 1);
    fill(last, 0);
    const Tensor unshifted = problem.reference()["o"];
    fill(last.narrowed(2, 0, 1), 1e4 * std::sqrt(kernel.channels));
    fill(last.narrowed(2, 1, 1), -1e4 * std::sqrt(kernel.channels));
    // fp32 holds such a score to 1e-3, and rounds it once for each channel.
    const Results got = problem.solve();
    CHECK_LE(relative_error(got.at("o"), unshifted), 2e-2);
    for (const auto& result : got) CHECK(std::isfinite(relative_error(result.second, zeros(result.second.shape()))));
  });
}

DEVICE_TEST_CASE("nsa: fewer blocks than slots, and every query on one block") {
  for_each_kernel(device, [](const Kernel& kernel) {
    Problem problem = draw(kernel, {.slots = 32});
    CHECK_LE(worst_error(problem.solve(), problem.reference()), kernel.tolerance());
    problem.choose({0});
    CHECK_LE(worst_error(problem.solve(), problem.reference()), kernel.tolerance());
  });
}

DEVICE_TEST_CASE("nsa: each batch entry gets its own gradients") {
  for_each_kernel(device, [](const Kernel& kernel) {
    const Problem problem = draw(kernel, {.batches = 3});
    CHECK_LE(worst_error(narrowed(problem.solve(), 0, 2, 1), problem.narrowed(0, 2, 1).reference()),
             kernel.tolerance());
  });
}

DEVICE_TEST_CASE("nsa: each packed sequence gives what it gives alone, and padding of NaN gives zeros") {
  for_each_kernel(device, [](const Kernel& kernel) {
    const std::vector<int> offsets{0, 0, 75, 78, 78, 207, 271};
    const Problem apart = draw(kernel, {.batches = 1, .tokens = 300});
    Problem packed = apart.changed([](const Tensor& x) { return x.copy(); });
    packed.options.cu_seqlens = tensor(offsets, {std::ssize(offsets)}, kernel.options.device);
    for (const auto& [name, x] : packed.tensors) fill(tokens(x, 271, 29), name == "block_idx" ? 0 : NAN);
    const Tensor chosen = packed.select(4);
    CHECK_EQ(row_of(chosen, 271), std::vector{-1, -1, -1, -1});
    assign(tokens(packed["block_idx"], 0, 271), tokens(chosen, 0, 271));
    const Results got = packed.solve();
    for (const auto& result : got) CHECK(is_zero(tokens(result.second, 271, 29)));
    for (const auto& [first, count] : {std::pair<Index, Index>{0, 75}, {75, 3}, {78, 129}, {207, 64}}) {
      CAPTURE(first);
      Problem alone = apart.narrowed(1, first, count);
      alone.tensors["block_idx"] = tokens(chosen, first, count);
      CHECK(identical(alone.select(4), alone["block_idx"]));
      CHECK_LE(worst_error(narrowed(got, 1, first, count), alone.reference()), kernel.tolerance());
    }
  });
}

DEVICE_TEST_CASE("nsa_select: forced blocks count once, and ties go to the lower index") {
  for_each_kernel(device, [](const Kernel& kernel) {
    const Problem problem = draw(kernel);
    fill(problem["q"], 0);
    const Tensor usual = problem.select(5);
    CHECK_EQ(row_of(usual, 0), std::vector{0, -1, -1, -1, -1});
    CHECK_EQ(row_of(usual, 16), std::vector{0, 1, -1, -1, -1});
    CHECK_EQ(row_of(usual, 149), std::vector{0, 1, 2, 8, 9});
    const Tensor unforced = nsa_select(problem["q"], problem["kc"], {16, 2, 0, 0});
    CHECK_EQ(row_of(unforced, 14), std::vector{-1, -1});
    CHECK_EQ(row_of(unforced, 15), std::vector{0, -1});
    CHECK_EQ(row_of(unforced, 30), std::vector{0, -1});
    CHECK_EQ(row_of(unforced, 149), std::vector{0, 1});
  });
}

DEVICE_TEST_CASE("nsa_select: an importance that underflows still qualifies, and NaN gives no bad index") {
  for_each_kernel(device, [](const Kernel& kernel) {
    const Problem problem = draw(kernel);
    fill(problem["q"], 1);
    fill(tokens(problem["kc"], 80, 16), 1e4);
    CHECK_EQ(row_of(problem.select(6), 149), std::vector{0, 1, 2, 5, 8, 9});
    for (const double poison : {NAN, INFINITY}) {
      fill(tokens(problem["kc"], 50, 1), poison);
      const std::vector<int> row = row_of(problem.select(6), 149);
      CHECK_EQ(std::ranges::adjacent_find(row, std::greater_equal()), row.end());
      CHECK_EQ(std::vector{row[0], row[4], row[5]}, std::vector{0, 8, 9});
    }
  });
}

TEST_CASE("nsa_select: gradcheck holds the choice fixed where every block ties") {
  const Problem x = draw({fp64, 3}, {.tokens = 30, .options = {4, 5}});
  const auto attend = [&](const Tensor& q, const Tensor& kc) {
    const Tensor chosen = nsa_select(q, kc, {.block_size = 4, .top_k = 4});
    return nsa(q, {kc, x["vc"], x["ks"], x["vs"], x["kw"], x["vw"]}, x["gate_logits"], chosen, x.options);
  };
  const Report report = gradcheck(attend, {x["q"], ones(x["kc"].shape(), fp64)});
  CHECK_EQ(report.failures(), std::string());
  CHECK(report.passed());
}

TEST_CASE("nsa_select: its comparison forgives near-ties and nothing else") {
  // With blocks of one token, the last query weighs block j by exp(keys[j]). Block 5 is forced.
  const std::vector<float> keys{1, 1, 0.99F, 0.9F, 3, 0};
  const auto accepts = [&](DType dtype, const std::vector<int>& last_row) {
    NamedTensors arguments{{"q", ones({1, 6, 1, 1}, {dtype})}, {"kc", tensor(keys, {1, 6, 1, 1}).copy({dtype})}};
    arguments["block_size"] = arguments["local_blocks"] = full({}, 1), arguments["init_blocks"] = full({}, 0);
    const Tensor expected = nsa_select(arguments["q"], arguments["kc"], {1, 3, 0, 1}), got = expected.copy();
    assign(tokens(got, 5, 1), tensor(last_row, {3}));
    return !samples_of(op_def<ops::NsaSelect>()).comparison("out.block_idx", got, expected, arguments);
  };
  CHECK(accepts(DType::fp32, {0, 4, 5}));
  CHECK(accepts(DType::bf16, {2, 4, 5}));
  CHECK_FALSE(accepts(DType::fp32, {2, 4, 5}));
  for (const auto& row : std::vector<std::vector<int>>{
           {1, 4, 5}, {3, 4, 5}, {4, 0, 5}, {4, 4, 5}, {0, 1, 4}, {4, 5, -1}, {-1, 4, 5}, {4, 5, 6}}) {
    CAPTURE(comma_separated(row));
    CHECK_FALSE(accepts(DType::bf16, row));
  }
}

TEST_CASE("nsa: the benchmarks' blocks are those that other implementations were timed on") {
  const Case drawn = draw_case(op_def<ops::Nsa>(), {.spec = "B=1 T=32768 Hq=4 Hkv=4 D=1 S=16"}, {DType::bf16}, 0);
  CHECK_EQ(row_of(drawn.inputs.at("block_idx"), 32767, 3),
           std::vector{0, 5, 21, 61, 125, 188, 194, 221, 231, 366, 435, 481, 495, 505, 510, 511});
}

// Short enough for a race detector, which .ci/gpu runs it under.
GPU_TEST_CASE("races: nsa and nsa_select over several tiles") {
  for_each_kernel(Device::cuda, [](const Kernel& kernel) {
    if (kernel.channels < 64 || kernel.limit == KernelPath::general) return;
    Problem problem = draw(kernel, {.batches = 1, .tokens = 330, .kv_heads = 1});
    if (kernel.channels == 128) problem.options.cu_seqlens = tensor(std::vector{0, 70, 321}, {3}, Device::cuda);
    const Results first = problem.solve();
    const testing::Nondeterministic usual;
    CHECK_LE(worst_error(problem.solve(), first), 1e-2);
  });
}

LARGE_TEST_CASE("nsa: more than 65,535 heads over the batch") {
  for_each_kernel(Device::cuda, [](const Kernel& kernel) {
    constexpr Index batches = 66'000, last = 16;
    const Problem problem = draw(kernel, {.batches = batches, .tokens = 36, .kv_heads = 1, .group = 1});
    const Problem end = problem.narrowed(0, batches - last, last);
    CHECK(identical(end["block_idx"], end.select(4)));
    CHECK_LE(worst_error(narrowed(problem.solve(), 0, batches - last, last), end.reference()), kernel.tolerance());
  });
}

LARGE_TEST_CASE("nsa: more than 65,535 tokens, in linear memory") {
  for_each_kernel(Device::cuda, [](const Kernel& kernel) {
    constexpr Index length = 66'000;
    const Problem problem =
        draw(kernel, {.batches = 1, .tokens = length, .kv_heads = 1, .group = 2, .options = {64, 20}});
    const std::vector<int> last = row_of(problem["block_idx"], length - 1);
    CHECK_EQ(std::vector{last[0], last[2], last[3]}, std::vector{0, 1030, 1031});
    const auto workspace = [&](Index count) {
      reset_peak_memory(Device::cuda);
      const Index before = memory_stats(Device::cuda).live;
      problem.narrowed(1, 0, count).select(4);
      problem.narrowed(1, 0, count).solve();
      return memory_stats(Device::cuda).peak - before;
    };
    CHECK_LE(workspace(length), 5 * workspace(length / 4));
    // The CPU would take too long over wide heads, so for them the general kernels stand in.
    const Results got = problem.solve();
    const bool wide = kernel.options.dtype == DType::bf16;
    CHECK_LE(worst_error(got, problem.moved(wide ? TensorOptions{DType::fp32, Device::cuda} : fp64).solve()),
             kernel.tolerance());
  });
}

LARGE_TEST_CASE("nsa: several steps with B = 2, T = 16,384 and 32 slots") {
  for (int step = 0; step < 3; ++step) {
    const Problem problem =
        draw({{DType::bf16, Device::cuda}, 128}, {.tokens = 16384, .group = 4, .slots = 32, .options = {}});
    const testing::Nondeterministic usual;
    CHECK_LE(worst_error(problem.solve(), problem.moved({DType::fp32, Device::cuda}).solve()), 2e-2);
  }
}

LARGE_TEST_CASE("nsa: the last head at each benchmark's shape, where partial results come in slabs") {
  const NsaOptions packed{.cu_seqlens = tensor(std::vector{0, 1001, 21000, 21030, 32700}, {5}, Device::cuda)};
  for (const auto& [kv_heads, group, options] :
       {std::tuple<Index, Index, NsaOptions>{4, 16, {}}, {8, 4, {}}, {2, 16, packed}}) {
    const Problem whole = draw({{DType::bf16, Device::cuda}, 128}, {1, 32768, kv_heads, group, 16, options});
    const auto last_head = [count = kv_heads](const Tensor& x) {
      const Index heads = x.size(2) / count;
      return x.narrowed(2, x.size(2) - heads, heads);
    };
    const Results expected = whole.changed(last_head).moved({DType::fp32, Device::cuda}).solve();
    for (const auto& entry : whole.solve()) {
      const Tensor& right = expected.at(entry.first);
      const Tensor wrong = last_head(entry.second).copy(right.options()) - right;
      INFO(entry.first);
      CHECK_LE(std::sqrt(sum(wrong * wrong).item() / sum(right * right).item()), 2e-2);
    }
  }
}

LARGE_TEST_CASE("nsa: the last rows of tensors with over 2^31 elements") {
  constexpr Index batches = 4097;
  for_each_kernel(Device::cuda, [](const Kernel& kernel) {
    if (kernel.channels != 64) return;
    const Problem whole = draw(kernel, {.batches = batches, .tokens = 128, .kv_heads = 4, .group = 16});
    const Problem end = whole.narrowed(0, batches - 1, 1);
    CHECK(identical(end["block_idx"], end.select(4)));
    CHECK_LE(worst_error(narrowed(whole.solve(), 0, batches - 1, 1), end.reference()), kernel.tolerance());
  });
}

}  // namespace
}  // namespace pb
