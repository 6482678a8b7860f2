#include <pullback/autograd/dispatch.h>
#include <pullback/autograd/tape.h>
#include <pullback/check/bench.h>
#include <pullback/check/draw.h>
#include <pullback/check/execute.h>
#include <pullback/check/flop.h>
#include <pullback/core/generator.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/mla.h>
#include <pullback/ops/random.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/unary.h>

namespace pb {
namespace {

/// Makes x the result of an earlier op, at no cost. As a leaf, it would have its gradient converted to fp32.
struct Activation {
  In<"*S", constant, any_dtype> x;
  In<"0", free_dtype> origin;
  Out<"*S", reused<"x">> y{};
  PB_OP("activation", x, origin, y);

  void forward() {}
  void vjp() { origin.grad = empty({0}, origin.options()); }
  static void samples(Samples& /*s*/) {}
};

double bytes_of(const NamedTensors& tensors) {
  double bytes = 0;
  for (const auto& [name, tensor] : tensors) bytes += static_cast<double>(tensor.bytes());
  return bytes;
}

template <class F>
auto without_own_places(const F& f) {
  try {
    return f();
  } catch (Error& error) {
    detail::forget_checker(error);
    throw;
  }
}

/// A GPU kernel can throw on a sound call, so there only the shape rule counts as a refusal.
void first_call(const AnyOp& op, Device device) {
  if (device == Device::cpu) return detail::blame_input([&] { call(op, detail::in_checker); });
  if (detail::is_inferable(op.def())) detail::blame_input([&] { infer(AnyOp(op), detail::in_checker); });
  without_own_places([&] { call(op, detail::in_checker); });
}

class TimedOp {
 public:
  TimedOp(const OpDef& def, const Sample& sample, TensorOptions options, bool backward)
      : case_(draw_case(def, sample, options, generator().seed)),
        blank_(case_.make_op(options.dtype)),
        origin_(empty({0}, {DType::fp32, options.device}).set_wants_grad()),
        in_place_(std::ranges::any_of(def.fields, [](const FieldDef& f) { return f.has(Flag::reused); })) {
    NamedTensors gradients;
    for (const auto& [name, input] : case_.inputs) blank_.set(name, input);
    for (const std::string& name : detail::differentiable_inputs(case_)) {
      gradients[name] = case_.inputs[name];
      if (case_.field(name).has(Flag::wide_grad)) {
        case_.inputs[name].set_wants_grad();  // a weight
      } else {
        activations_.push_back(name);
      }
    }
    const AnyOp trial = blank_;
    first_call(trial, options.device);
    for (const auto& [name, output] : trial.tensors(Role::output)) {
      if (backward && case_.field(name).differentiable() && is_float(output.dtype())) {
        seeded_[name] = Tensor::placeholder(output.shape(), output.options());
      }
    }
    const auto add = [&](Work declared, double flop, double bytes) {
      work.flop += declared.flop > 0 ? declared.flop : flop;
      work.bytes += declared.bytes > 0 ? declared.bytes : bytes;
    };
    const Flop flop = flop_of(trial);
    add(sample.forward_work, flop.forward, bytes_of(case_.inputs) + bytes_of(trial.tensors(Role::output)));
    if (backward) add(sample.backward_work, flop.backward, bytes_of(seeded_) + bytes_of(gradients));
  }

  /// An op that works in place gets cotangents of its own to overwrite.
  void prepare() {
    for (const auto& [name, like] : seeded_) {
      if (!cotangents_[name].defined())
        cotangents_[name] = normal(like.shape(), like.options(), 0, 1, detail::in_checker);
    }
  }

  void run() {
    Tape tape;
    const AnyOp op = blank_;
    for (const std::string& name : activations_) {
      op.set(name, call(Activation{.x = case_.inputs[name].detached(), .origin = origin_}, detail::in_checker).y);
    }
    call(op, detail::in_checker);
    std::vector<Seed> seeds;
    for (const auto& [name, output] : op.tensors(Role::output)) {
      if (!seeded_.contains(name)) continue;
      seeds.push_back({output, in_place_ ? std::exchange(cotangents_[name], {}) : cotangents_[name]});
    }
    if (!seeds.empty()) tape.backward(std::move(seeds));
  }

  Work work;

 private:
  Case case_;
  AnyOp blank_;
  Tensor origin_;
  bool in_place_;
  std::vector<std::string> activations_;
  NamedTensors seeded_, cotangents_;
};

/// `count` times y = step(y, x), on a tape.
template <class Step>
Workload chain(Index size, int count, bool backward, TensorOptions options, Step step) {
  return {.run = [=, x = normal({size}, options).set_wants_grad()] {
    Tape tape;
    Tensor y = x;
    for (int i = 0; i < count; ++i) y = step(y, x);
    if (backward) tape.backward(sum(y));
  }};
}

Workload small_ops(TensorOptions options) {
  Workload made = chain(64, 500, true, options, [](const Tensor& y, const Tensor& x) { return tanh(y + x); });
  made.ops = 1000;
  return made;
}

template <bool Backward>
Workload op_overhead(TensorOptions options) {
  Workload made = chain(4, 1000, Backward, options, [](const Tensor& y, const Tensor& x) { return y + x; });
  made.ops = 1000;
  return made;
}

/// `mla_q_rope_` and `mla_kv_assemble`, as a layer of 80 query heads and 16 key heads calls them.
template <bool Backward>
Workload mla_glue(TensorOptions options) {
  constexpr Index batch = 8, tokens = 4096, q_heads = 80, kv_heads = 16, d_nope = 128, rotary = 64, d_v = 128;
  const auto draw = [=](const Shape& shape) { return normal(shape, options, 0, 0.5); };
  const Tensor q = draw({batch, tokens, q_heads, d_nope + rotary}), k_pe = draw({batch, tokens, rotary});
  const Tensor kv_latent = draw({batch, tokens, kv_heads, d_nope + d_v});
  const Tensor origin = empty({0}, {DType::fp32, options.device}).set_wants_grad();
  const RopeTables tables = rope_tables(tokens, rotary, options.device);
  const auto seeds = std::make_shared<std::vector<Seed>>();

  Workload made{.run = [=] {
    Tape tape;
    const auto activation = [&](const Tensor& x) -> Tensor {
      return call(Activation{.x = x.detached(), .origin = origin}).y;
    };
    const Tensor q_out = mla_q_rope_(activation(q), d_nope, tables);
    const auto [k, v] = mla_kv_assemble(activation(kv_latent), activation(k_pe), d_nope, tables);
    if (!Backward) return;
    seeds->at(0).output = q_out;
    seeds->at(1).output = k;
    seeds->at(2).output = v;
    tape.backward(std::exchange(*seeds, {}));
  }};
  if (Backward) {
    made.prepare = [=] {
      *seeds = {{{}, draw(q.shape())},
                {{}, draw({batch, tokens, kv_heads, d_nope + rotary})},
                {{}, draw({batch, tokens, kv_heads, d_v})}};
    };
  }
  // Of a token, the channels that each pass must read or write. Only backward moves v.
  const Index pass = 2 * q_heads * rotary + kv_heads * (2 * d_nope + rotary) + rotary;
  const Index channels = Backward ? 2 * pass + 2 * kv_heads * d_v : pass;
  made.work.bytes = static_cast<double>(batch * tokens * channels * size_of(options.dtype));
  return made;
}

}  // namespace

std::vector<Benchmark> benchmarks_of(const OpDef& def, const Sample& sample) {
  std::vector<Benchmark> phases;
  for (const bool backward : {false, true}) {
    if (backward ? !def.differentiable() : def.differentiable() && !sample.times_forward) continue;
    const auto make = [&def, sample, backward](TensorOptions options) {
      const auto op = std::make_shared<TimedOp>(def, sample, options, backward);
      return Workload{.run = [op] { without_own_places([&] { op->run(); }); },
                      .prepare = [op] { without_own_places([&] { op->prepare(); }); },
                      .work = op->work};
    };
    phases.push_back({sample.label, backward ? "fwd+bwd" : "fwd", make});
  }
  return phases;
}

std::vector<Benchmark> benchmarks_of(const OpDef& def) {
  std::vector<Benchmark> all;
  for (const Sample& sample : samples_of(def).all) {
    if (sample.kind == Sample::Kind::bench) std::ranges::move(benchmarks_of(def, sample), std::back_inserter(all));
  }
  return all;
}

std::vector<Benchmark> runtime_benchmarks() {
  return {{"small_ops", "fwd+bwd", small_ops, {}, DType::fp32, true},
          {"op_overhead", "fwd", op_overhead<false>, Device::cpu, DType::fp32, true},
          {"op_overhead", "fwd+bwd", op_overhead<true>, Device::cpu, DType::fp32, true},
          {"mla_glue", "fwd", mla_glue<false>},
          {"mla_glue", "fwd+bwd", mla_glue<true>}};
}

}  // namespace pb
