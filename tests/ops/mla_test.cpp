#include <pullback/autograd/tape.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/concat.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/mla.h>
#include <pullback/ops/mla_attention.h>
#include <pullback/ops/random.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/unary.h>
#include <pullback/ops/view.h>

#include <cmath>

#include "testing.h"

namespace pb {
namespace {

using testing::identical;

/// The rotation of all the channels of x, [B, T, H, R], or its VJP: on the host, in the documented order.
Tensor plainly_turned(const Tensor& x, const RopeTables& tables, const Tensor& positions, bool backward) {
  const auto in = x.to_vector<float>(), cosines = tables.cos.to_vector<float>(), sines = tables.sin.to_vector<float>();
  const std::vector<int> rows = positions.defined() ? positions.to_vector<int>() : std::vector<int>();
  const Index tokens = x.size(1), heads = x.size(2), pairs = x.cols() / 2, count = x.rows();
  std::vector<float> out(in.size());
  for (Index head = 0; head < count; ++head) {
    const Index row = rows.empty() ? head / heads % tokens : rows[head / heads];
    const float *from = &in[2 * pairs * head], *c = &cosines[row * pairs], *s = &sines[row * pairs];
    float* to = &out[2 * pairs * head];
    for (Index i = 0; i < pairs; ++i) {
      if (backward) {
        to[2 * i] = std::fmaf(from[i], c[i], from[pairs + i] * s[i]);
        to[2 * i + 1] = std::fmaf(from[i], -s[i], from[pairs + i] * c[i]);
      } else {
        to[i] = std::fmaf(from[2 * i], c[i], -(from[2 * i + 1] * s[i]));
        to[pairs + i] = std::fmaf(from[2 * i], s[i], from[2 * i + 1] * c[i]);
      }
    }
  }
  return tensor(out, x.shape()).copy(x.options());
}

/// [B, T, H, R] to [B, T, 1, R]: on the host, in the documented order.
Tensor plainly_summed(const Tensor& x) {
  const std::vector<float> in = x.to_vector<float>();
  const Index heads = x.size(2), channels = x.cols();
  std::vector<float> out(in.size() / heads);
  for (Index i = 0; i < std::ssize(out); ++i) {
    const float* terms = &in[i / channels * heads * channels + i % channels];
    float sums[4] = {};
    for (Index h = 0; h < heads; ++h) sums[h % 4] += terms[h * channels];
    out[i] = sums[0] + sums[1] + sums[2] + sums[3];
  }
  return tensor(out, {x.size(0), x.size(1), 1, channels}).copy(x.options());
}

struct Sizes {
  Index batch, tokens, q_heads, kv_heads, d_nope, rotary, d_v;
  bool has_positions = false;
};

/// Both ops as a layer calls them, with k_pe rotated outside and inside, against the plain forms. The cotangents are
/// those of the sum of squares, and then random: the first are alike in all heads, so they hide a wrong head or order.
void check_glue(const Sizes& n, TensorOptions options) {
  const auto draw = [&](const Shape& shape) { return normal(shape, options, 0, 0.5); };
  const Tensor q = draw({n.batch, n.tokens, n.q_heads, n.d_nope + n.rotary}).set_wants_grad();
  const Tensor kv = draw({n.batch, n.tokens, n.kv_heads, n.d_nope + n.d_v}).set_wants_grad();
  const Tensor k_pe = draw({n.batch, n.tokens, 1, n.rotary}).set_wants_grad();
  const RopeTables tables = rope_tables(n.tokens, n.rotary, options.device);
  std::vector<int> rows(n.batch * n.tokens);
  for (Index i = 0; i < std::ssize(rows); ++i) rows[i] = static_cast<int>((i * i + i / n.tokens) % n.tokens);
  const Tensor positions = n.has_positions ? tensor(rows, {n.batch, n.tokens}, options.device) : Tensor();

  const auto front = [&](const Tensor& x) { return x.narrowed(3, 0, n.d_nope); };
  const auto back = [&](const Tensor& x) { return x.narrowed(3, n.d_nope, x.cols() - n.d_nope); };
  const auto turned = [&](const Tensor& x, bool backward) {
    return concat({front(x), plainly_turned(back(x), tables, positions, backward)}, 3);
  };
  const Tensor shared = plainly_turned(k_pe, tables, positions, false);
  const std::vector<Tensor> outputs{
      turned(q, false), concat({front(kv), shared.expanded({n.batch, n.tokens, n.kv_heads, n.rotary})}, 3), back(kv)};

  for (const bool random : {false, true}) {
    std::vector<Tensor> cotangents;
    cotangents.reserve(outputs.size());
    for (const Tensor& output : outputs) cotangents.push_back(random ? draw(output.shape()) : 2 * output);
    const Tensor dq = turned(cotangents[0], true), dkv = concat({front(cotangents[1]), cotangents[2]}, 3);
    const Tensor dk_pe = plainly_turned(plainly_summed(back(cotangents[1])), tables, positions, true);

    for (const bool inside : {false, true}) {
      INFO(text(q, ", ", kv, random ? ", random" : ", squares", inside ? ", inside" : ", outside"));
      Tape tape;
      const Tensor q_out = mla_q_rope_(q * 1.0, n.d_nope, tables, positions);
      const auto [k, v] =
          inside ? mla_kv_assemble(kv * 1.0, squeeze(k_pe * 1.0, 2), n.d_nope, tables, positions)
                 : mla_kv_assemble(kv * 1.0, squeeze(mla_q_rope(k_pe * 1.0, 0, tables, positions), 2), n.d_nope);
      const auto squares = [](const Tensor& x) { return sum(square(to(x, DType::fp32))); };
      const Gradients got = random ? tape.backward({{q_out, cotangents[0]}, {k, cotangents[1]}, {v, cotangents[2]}})
                                   : tape.backward(squares(q_out) + squares(k) + squares(v));
      CHECK(identical(q_out, outputs[0]));
      CHECK(identical(k, outputs[1]));
      CHECK(identical(v, outputs[2]));
      CHECK(identical(got[q].copy(options), dq));
      CHECK(identical(got[kv].copy(options), dkv));
      CHECK(identical(got[k_pe].copy(options), dk_pe));
    }
  }
}

DEVICE_TEST_CASE("mla glue: every output and gradient has the bits of the plain forms") {
  for (const DType dtype : {DType::bf16, DType::fp32}) {
    for (const Sizes& sizes : {Sizes{2, 9, 80, 16, 128, 64, 128},
                               {3, 5, 12, 12, 128, 64, 128, true},
                               {2, 5, 13, 80, 32, 32, 64, true},
                               {3, 7, 5, 7, 60, 20, 9, true},
                               {2, 3, 3, 6, 8, 48, 8},
                               {2, 3, 1, 1, 0, 2, 1}}) {
      check_glue(sizes, {dtype, device});
    }
  }
}

LARGE_TEST_CASE("mla glue: the bits of the plain forms at the benchmark's shape") {
  check_glue({8, 4096, 80, 16, 128, 64, 128}, {DType::bf16, Device::cuda});
}

DEVICE_TEST_CASE("mla_kv_assemble: v is a view, and an unused output's cotangent is zero") {
  const TensorOptions options{DType::bf16, device};
  const Tensor kv = normal({1, 3, 2, 24}, options).set_wants_grad(), k_pe = normal({1, 3, 8}, options).set_wants_grad();
  const Tensor values = kv.narrowed(3, 8, 16);
  Tape tape;
  const Tensor v = mla_kv_assemble(kv, k_pe, 8).v;
  CHECK_EQ(v.address(), values.address());
  CHECK_ERROR(rope_(v, rope_tables(3, 2, device)), "wants a gradient");
  const Gradients gradients = tape.backward(sum(v));
  CHECK(identical(gradients[kv], concat({zeros({1, 3, 2, 8}), ones({1, 3, 2, 16})}, 3)));
  CHECK(identical(gradients[k_pe], zeros(k_pe.shape())));
}

DEVICE_TEST_CASE("mla_attention: the results of its two parts, whichever inputs are frozen") {
  const TensorOptions options{DType::bf16, device};
  for (const Index group : {1, 2}) {  // on Hopper, a group is split among jobs
    const Tensor q = normal({2, 131, 2 * group, 192}, options), kv = normal({2, 131, 2, 256}, options);
    const Tensor k_pe = normal({2, 131, 96}, options).narrowed(2, 32, 64);
    const Tensor cotangent = normal({2, 131, 2 * group, 128}, options);
    for (const int wanted : {1, 2, 4, 7}) {
      INFO(text("group ", group, ", wanted ", wanted));
      std::array inputs{q.detached(), kv.detached(), k_pe.detached()};
      for (int i = 0; i < 3; ++i) inputs[i].set_wants_grad((wanted >> i & 1) != 0);
      const auto run = [&](bool fused) {
        Tape tape;
        const AttentionOptions mask{.causal = true, .window = 100};
        const auto [k, v] = fused ? MlaKvAssembleResult{} : mla_kv_assemble(inputs[1], inputs[2], 128);
        const Tensor o =
            fused ? mla_attention(inputs[0], inputs[1], inputs[2], mask) : attention(inputs[0], k, v, mask);
        return std::pair{o, tape.backward({{o, cotangent}})};
      };
      const auto [o, got] = run(true);
      const auto [expected_o, expected] = run(false);
      CHECK(identical(o, expected_o));
      for (const Tensor& input : inputs) {  // with two heads, the order of k_pe's sum cannot differ
        if (input.wants_grad()) CHECK(identical(got[input], expected[input]));
      }
    }
  }
}

GPU_TEST_CASE("mla_attention: Hopper builds no k") {
  const TensorOptions options{DType::bf16, Device::cuda};
  const Tensor q = normal({2, 150, 4, 192}, options), kv = normal({2, 150, 4, 256}, options);
  const Tensor k_pe = normal({2, 150, 576}, options).narrowed(2, 512, 64);
  take_path_used();
  reset_peak_memory(Device::cuda);
  const Index before = memory_stats(Device::cuda).live;
  const Tensor o = mla_attention(q, kv, k_pe, {.causal = true});
  const bool copies_nothing = memory_stats(Device::cuda).peak - before < o.bytes() + k_pe.bytes();
  CHECK_EQ(copies_nothing, take_path_used() == KernelPath::sm90);
}

/// A query with 8 plain and 16 rotary channels.
struct Query {
  explicit Query(Device device)
      : tables(rope_tables(5, 16, device)), q(normal({1, 5, 2, 24}, {DType::fp32, device}).set_wants_grad()) {}

  Tensor turn(const Tensor& x, bool in_place = true) const {
    return in_place ? mla_q_rope_(x, 8, tables) : mla_q_rope(x, 8, tables);
  }
  Tensor gradient(const Tensor& cotangent) const {
    return concat({cotangent.narrowed(3, 0, 8), plainly_turned(cotangent.narrowed(3, 8, 16), tables, {}, true)}, 3);
  }

  RopeTables tables;
  Tensor q;
};

DEVICE_TEST_CASE("mla_q_rope_: the bits of mla_q_rope, in the input's memory and nowhere else") {
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    for (const Index rotary : {2, 10, 48, 64, 640}) {
      const RopeTables tables = rope_tables(7, rotary, device);
      const Tensor whole = normal({2, 7, 6, 16 + rotary}, {dtype, device}), original = whole.copy();
      const Tensor q = whole.narrowed(2, 0, 5), expected = mla_q_rope(q, 16, tables);
      CHECK_EQ(mla_q_rope_(q, 16, tables).address(), q.address());
      CHECK(identical(q, expected));
      CHECK(identical(whole.narrowed(2, 5, 1), original.narrowed(2, 5, 1)));
    }
  }
}

DEVICE_TEST_CASE("mla_q_rope_: a reshape of a linear's output takes the call as its history") {
  const Query query(device);
  const TensorOptions options = query.q.options();
  const Tensor x = normal({1, 5, 3}, options), weight = normal({48, 3}, options).set_wants_grad();
  const Tensor cotangent = normal(query.q.shape(), options);
  const auto gradient = [&](bool in_place) {
    Tape tape;
    const Tensor heads = reshape(linear(x, weight), query.q.shape()), turned = query.turn(heads, in_place);
    return tape.backward({{in_place ? heads : turned, cotangent}})[weight];
  };
  CHECK(identical(gradient(true), gradient(false)));
}

DEVICE_TEST_CASE("mla_q_rope: a cotangent is overwritten only if nothing else can see it") {
  const Query query(device);
  const Tensor &q = query.q, seed = normal(q.shape(), q.options()), kept = seed.copy(), expected = query.gradient(seed);
  for (const bool in_place : {false, true}) {
    const auto turned = [&] { return query.turn(clone(q), in_place); };
    const auto moving_in = [&](Tensor cotangent, const std::function<Tensor(Tape&)>& f) {
      Tape tape;
      std::vector<Seed> seeds(1);
      seeds[0] = {f(tape), std::move(cotangent)};
      return tape.backward(std::move(seeds));
    };
    const auto alone = [&](Tape& /*tape*/) { return turned(); };

    Tensor own = seed.copy();
    const void* address = own.address();
    const Tensor reused = moving_in(std::move(own), alone)[q];
    CHECK_EQ(reused.address(), address);
    CHECK(identical(reused, expected));

    CHECK(identical(moving_in(seed, alone)[q], expected));
    CHECK(identical(moving_in(seed.detached(), alone)[q], expected));
    CHECK(identical(seed, kept));

    CHECK(identical(moving_in(seed.copy(), [&](Tape& /*tape*/) { return turned() + turned(); })[q], 2 * expected));

    Tensor watched;
    const Gradients both = moving_in(seed.copy(), [&](Tape& tape) {
      tape.watch(watched = turned());
      return watched;
    });
    CHECK(identical(both[watched], seed));
    CHECK(identical(both[q], expected));

    Tensor scalar = ones({}, q.options()).expanded(q.shape());
    CHECK(identical(moving_in(std::move(scalar), alone)[q], query.gradient(ones(q.shape(), q.options()))));
  }
}

DEVICE_TEST_CASE("mla_q_rope_: every misuse is an error") {
  const Query query(device);
  const Tensor &q = query.q, original = q.copy();
  Tape tape;
  CHECK_ERROR(query.turn(q), "mla_q_rope_", "wants a gradient");
  CHECK_ERROR(query.turn(slice(q, 2, 0, 1)), "mla_q_rope_", "wants a gradient");
  CHECK(identical(q, original));
  CHECK_ERROR(query.turn(original.expanded({3, 5, 2, 24})), "mla_q_rope_", "overlap");

  const Tensor base = clone(q);
  query.turn(slice(base, 2, 0, 1));
  CHECK_ERROR(base * 2, "mla_q_rope_", "overwritten");

  const Tensor kv = clone(q), v = mla_kv_assemble(kv, zeros({1, 5, 2}, q.options()), 8).v;
  query.turn(kv);
  CHECK_ERROR(v * 2, "mla_q_rope_", "overwritten");

  const Tensor saved = clone(q), squared = square(saved);
  query.turn(saved);
  CHECK_ERROR(tape.backward({{squared, original}}), "square", "mla_q_rope_", "overwritten");
}

}  // namespace
}  // namespace pb
