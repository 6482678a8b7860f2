// `ttt` as batched cuBLASLt products, with a formula over the hidden units between them and two kernels over the
// weights after them. backends/cpu/ttt.cpp has the maths. Large heads spend their time in the products and in moving
// the hidden units, so:
//  - W0 and W2 lie side by side, and in the VJP so do dU and W: products that share an operand or a result are one.
//  - The VJP repeats the products before each formula, so no hidden unit is kept. For large bf16 heads, they and
//    the formula are one kernel.
//  - Only the updates are serial. If the chunks are equal, all their queries are one batch.
// W, U and their gradients are fp32. Only what the products over tokens read is rounded to the op's dtype.
#include <pullback/backends/cuda/gemm.h>
#include <pullback/backends/cuda/ttt/ttt_general.h>
#include <pullback/backends/cuda/ttt/ttt_muon.h>
#include <pullback/backends/ttt_schedule.h>
#include <pullback/core/settings.h>

#include <pullback/backends/cuda/ttt/ttt_hidden.cuh>
#include <pullback/backends/cuda/ttt/ttt_hidden_tiled.cuh>
#include <pullback/backends/cuda/ttt/ttt_slots.cuh>

namespace pb::cuda::fast_weights {
namespace {

using Span = ops::TttSchedule::Span;
using Pairs = ops::TttSchedule::Pairs;
using Three = std::array<Tensor, 3>;

/// [W0 W2] and W1, or tensors of their shapes.
struct Layers {
  Tensor first, second;

  Three parts() const {
    const Index dh = second.size(1);
    return {first.narrowed(2, 0, dh), second, first.narrowed(2, dh, dh)};
  }
};

template <class T>
Matrices<T> matrices(const Three& parts) {
  const auto one = [](const Buffer& x) -> typename Matrices<T>::Batch {
    if (!x.defined()) return {};
    return {x.data<T>(), x.stride(0), static_cast<int>(x.stride(1))};
  };
  return {one(parts[0]), one(parts[1]), one(parts[2])};
}

template <class T>
Matrices<T> matrices(const Layers& layers) {
  return matrices<T>(layers.parts());
}

Tensor tokens(const Tensor& x, Span span) { return x.narrowed(1, span.first, span.count); }

Rates rates(const Pairs& pairs, bool gradients = false) {
  const auto data = [&](int i) { return (gradients ? pairs.rates[i]->grad : Buffer(*pairs.rates[i])).data<float>(); };
  return {data(0), data(1), data(2), pairs.span.first, pairs.span.count, pairs.k.size(1)};
}

/// Chunks whose queries make one batch: a single chunk, or all of them.
struct Group {
  Index first, count;
};

/// One pass over a call. Unless it `keeps` things for a VJP, each state and each update overwrites the one before.
/// If the chunks are the slots of `packed` sequences, it must keep them. The states that enter the slots then follow
/// those that the updates leave.
template <class T>
class Pass {
 public:
  Pass(Stream stream, const ops::Ttt& op, bool keeps, std::optional<Sequences> packed = {})
      : stream_(stream),
        op_(op),
        schedule_(op),
        keeps_(keeps),
        packed_(packed),
        start_(schedule_.updates() - schedule_.chunks()),
        first_seen_(packed && op.causal ? entering(start_) : schedule_.first_seen()),
        batch_(op.q.size(0)),
        d_(op.q.size(2)),
        dh_(op.w0.size(2)),
        state_size_(3 * d_ * dh_),
        strips_{batch_, static_cast<int>(d_), static_cast<int>(dh_)} {}

  const Pass& allocate(ops::Ttt& op) const {
    const Index updates = keeps_ ? schedule_.updates() : 1, states = keeps_ ? entering(updates) + (packed_ ? 0 : 1) : 1;
    op.states = wide({states * batch_ * state_size_});
    op.operands = narrow({states * batch_ * state_size_});
    op.updates = wide({updates * batch_ * state_size_});
    op.squares = wide({updates * strips_.grid().blocks});
    return *this;
  }

  void forward() const {
    on_strips(load_weights<T>, matrices<T>(Three{op_.w0, op_.w1, op_.w2}), matrices<float>(in_order(op_.states, 0)),
              matrices<T>(by_chunk(op_.operands, 0)), targets(true));
    const Index last = schedule_.updates();
    for (Index state = 0; state <= last; ++state) {
      if (!has_one_group() && schedule_.is_seen(state)) apply({state - schedule_.first_seen(), 1});
      if (packed_ && state >= start_) cross_boundary(state);
      if (state < last) update(state);
    }
    if (has_one_group()) apply({0, schedule_.chunks()});
    if (!packed_) on_strips(transfer<T, float>, last_weights(), matrices<float>(in_order(op_.states, last)), false);
  }

  void backward() const {
    const Index last = schedule_.updates(), chunks = schedule_.chunks();
    // The gradient of each state starts as what its queries give it, or as zero.
    const Tensor gradients = wide(op_.operands.shape());
    const Index seen = chunks * batch_ * state_size_;
    backend(gradients.device()).fill(gradients.narrowed(0, seen, gradients.numel() - seen), 0);
    const Index together = has_one_group() ? chunks : 1;
    for (Index first = 0; first < chunks; first += together) apply_vjp({first, together}, gradients);

    if (!packed_) on_strips(transfer<float, T>, matrices<float>(by_chunk(gradients, last)), last_cotangents(), true);
    for (Index state = last; state >= 0; --state) {
      if (state < last) update_vjp(state, by_chunk(gradients, state + 1), by_chunk(gradients, entering(state)));
      if (packed_ && state >= start_) cross_boundary_vjp(state, gradients);
    }
    on_strips(transfer<T, float>, matrices<T>(Three{op_.w0.grad, op_.w1.grad, op_.w2.grad}),
              matrices<float>(by_chunk(gradients, 0)), false);
  }

 private:
  /// The state that enters update i, which leaves state i + 1.
  Index entering(Index i) const { return packed_ && i >= start_ ? schedule_.chunks() + 1 + i : i; }

  Matrices<T> last_weights() const { return matrices<T>(Three{op_.w0_out, op_.w1_out, op_.w2_out}); }
  Matrices<T> last_cotangents() const { return matrices<T>(Three{op_.w0_out.grad, op_.w1_out.grad, op_.w2_out.grad}); }

  /// Before update i, or after the last. `at(state)` finds a state.
  template <class At>
  Handover handover(Index i, const At& at) const {
    return {matrices<float>(at(start_)), matrices<float>(at(i)),
            i < schedule_.updates() ? matrices<float>(at(entering(i))) : Matrices<float>{}};
  }

  void cross_boundary(Index i) const {
    on_strips(hand_over<T>, *packed_, static_cast<int>(i - start_),
              handover(i, [&](Index state) { return in_order(op_.states, state); }),
              i < schedule_.updates() ? matrices<T>(by_chunk(op_.operands, entering(i))) : Matrices<T>{},
              last_weights());
  }

  void cross_boundary_vjp(Index i, const Tensor& gradients) const {
    on_strips(hand_over_vjp<T>, *packed_, static_cast<int>(i - start_),
              handover(i, [&](Index state) { return by_chunk(gradients, state); }), last_cotangents());
  }

  void apply(Group group) const {
    const Layers w = seen_by(group, op_.operands);
    const Tensor h = hidden<Gate>({.k = queries(op_.q, group), .first = w.first});
    gemm(stream_, queries(op_.o, group), h, w.second);
  }

  void apply_vjp(Group group, const Tensor& gradients) const {
    const Layers w = seen_by(group, op_.operands), g = seen_by(group, gradients);
    const Tensor q = queries(op_.q, group), d_o = queries(op_.o.grad, group);
    const Tensor work = hidden<Ascent>({q, d_o, w.first, w.second});
    if (op_.q.wants_grad()) gemm(stream_, queries(op_.q.grad, group), arrays(work, 0, 2), w.first.transposed());
    gemm(stream_, g.first, q.transposed(), arrays(work, 0, 2));
    gemm(stream_, g.second, arrays(work, 2, 1).transposed(), d_o);
  }

  void update(Index i) const {
    const Pairs pairs = schedule_.pairs(i);
    const Layers w = by_chunk(op_.operands, entering(i)), u = in_order(op_.updates, i);
    const Tensor k = tokens(pairs.k, pairs.span), v = tokens(pairs.v, pairs.span);
    const Tensor work = hidden<Ascent>({k, v, w.first, w.second, rates(pairs)});
    gemm(stream_, u.first, k.transposed(), arrays(work, 0, 2));
    gemm(stream_, u.second, arrays(work, 2, 1).transposed(), v);

    const Direction direction(*this, i);
    on_strips(sum_products, matrices<float>(u), matrices<float>(u), squares(i));
    on_strips(take_step<T>, matrices<float>(in_order(op_.states, entering(i))), direction.step, targets(),
              matrices<float>(in_order(op_.states, i + 1)), matrices<T>(by_chunk(op_.operands, i + 1)));
  }

  /// Adds to `g`, the gradient of the state that enters update i, and destroys `d_next`, that of the next.
  void update_vjp(Index i, const Layers& d_next, const Layers& g) const {
    // [dU0 dU2 W0 W2], and dU1 above W1.
    const Layers both{narrow({batch_, d_, 4 * dh_}), narrow({batch_, 2 * dh_, d_})};
    const Layers du{arrays(both.first, 0, 2), both.second.narrowed(1, 0, dh_)};
    step_vjp(i, d_next, g, du, {arrays(both.first, 2, 2), both.second.narrowed(1, dh_, dh_)});

    const Pairs pairs = schedule_.pairs(i);
    const Tensor k = tokens(pairs.k, pairs.span), v = tokens(pairs.v, pairs.span);
    const Tensor work = hidden<AscentVjp>({k, v, both.first, both.second, rates(pairs), rates(pairs, true)});
    if (pairs.k.wants_grad()) {
      gemm(stream_, tokens(pairs.k.grad, pairs.span), arrays(work, 0, 4), both.first.transposed());
    }
    gemm(stream_, g.first, k.transposed(), arrays(work, 2, 2), {.accumulate = true});
    if (pairs.v.wants_grad()) gemm(stream_, tokens(pairs.v.grad, pairs.span), arrays(work, 4, 2), both.second);
    gemm(stream_, g.second, arrays(work, 5, 1).transposed(), v, {.accumulate = true});
  }

  void step_vjp(Index i, const Layers& d_next, const Layers& g, const Layers& du, const Layers& copy_of_w) const {
    const Direction direction(*this, i);
    const Buffer sums = wide({strips_.grid().blocks});
    const Three d = d_next.parts();
    const Step update{matrices<float>(in_order(op_.updates, i)), squares(i)};
    on_strips(take_step_vjp, matrices<float>(in_order(op_.states, entering(i))), direction.step, targets(),
              matrices<float>(d), matrices<float>(g), sums.data<float>());
    if (op_.muon_steps > 0) {
      for (int m = 0; m < 3; ++m) backend(sums.device()).copy(d[m], direction.muon[m].vjp(d[m]));
      on_strips(sum_products, matrices<float>(d), update.direction, sums.data<float>());
    }
    on_strips(normalize_vjp<T>, matrices<float>(d), update, sums.data<float>(), matrices<T>(du),
              matrices<T>(by_chunk(op_.operands, entering(i))), matrices<T>(copy_of_w));
  }

  /// What update i adds to W, with the tensors that this refers to.
  struct Direction {
    Direction(const Pass& pass, Index i) : parts(pass.in_order(pass.op_.updates, i).parts()) {
      if (pass.op_.muon_steps > 0) {
        for (Tensor& part : parts) part = muon.emplace_back(part, pass.op_.muon_steps).result();
      }
      step = {matrices<float>(parts), muon.empty() ? pass.squares(i) : nullptr};
    }
    Three parts;
    std::vector<NewtonSchulz> muon;
    Step step{};
  };

  template <class Kernel, class... Arguments>
  void on_strips(Kernel kernel, const Arguments&... arguments) const {
    launch(kernel, strips_.grid(), stream_, strips_, arguments...);
  }

  template <class Formula>
  Tensor hidden(const UnitInputs& inputs) const {
    if (fuses_hidden_units(inputs.k.dtype(), d_, dh_, inputs.k.size(1))) {
      if (use_path(KernelPath::sm90)) return fused_hidden_units<KernelPath::sm90, Formula>(stream_, inputs);
      if (use_path(KernelPath::sm80)) return fused_hidden_units<KernelPath::sm80, Formula>(stream_, inputs);
    }
    return hidden_units<Formula, T>(stream_, inputs);
  }

  Tensor narrow(const Shape& shape) const { return empty(shape, op_.q.options()); }
  Tensor wide(const Shape& shape) const { return empty(shape, op_.q.options(DType::fp32)); }

  Layers layers(const Tensor& all, Index first, Index count, Index stride) const {
    const Index offset = first * state_size_, step = stride * state_size_;
    return {all.view({count, d_, 2 * dh_}, {step, 2 * dh_, 1}, offset),
            all.view({count, dh_, d_}, {step, d_, 1}, offset + 2 * d_ * dh_)};
  }
  /// Entry i of [entries, B].
  Layers in_order(const Tensor& all, Index i) const { return layers(all, keeps_ ? i * batch_ : 0, batch_, 1); }
  /// A state, where those that queries see lie as the queries do, [B, chunks], and the others follow in order.
  Layers by_chunk(const Tensor& all, Index state) const {
    const Index chunk = state - first_seen_, chunks = schedule_.chunks();
    if (keeps_ && chunk >= 0 && chunk < chunks) return layers(all, chunk, batch_, chunks);
    return in_order(all, chunk < 0 ? chunks + state : state);
  }

  bool has_one_group() const { return keeps_ && schedule_.has_equal_chunks(); }
  Layers seen_by(Group group, const Tensor& all) const {
    if (group.count == 1) return by_chunk(all, first_seen_ + group.first);
    return layers(all, 0, batch_ * group.count, 1);
  }
  Tensor queries(const Tensor& x, Group group) const {
    const Span span = schedule_.chunk(group.first);
    return group.count == 1 ? tokens(x, span) : x.reshaped({batch_ * group.count, span.count, d_});
  }

  /// Some of the arrays of hidden units in each row of x.
  Tensor arrays(const Tensor& x, Index first, Index count) const { return x.narrowed(2, first * dh_, count * dh_); }

  float* squares(Index i) const {
    return op_.squares.template data<float>() + (keeps_ ? i : 0) * strips_.grid().blocks;
  }

  /// Each as a matrix of one row.
  Matrices<float> targets(bool only_missing = false) const {
    const auto one = [&](const auto& n) -> Matrices<float>::Batch {
      return {only_missing && n.given() ? nullptr : n.template data<float>(), n.cols(), 0};
    };
    return {one(op_.n0), one(op_.n1), one(op_.n2)};
  }

  Stream stream_;
  const ops::Ttt& op_;
  ops::TttSchedule schedule_;
  bool keeps_;
  std::optional<Sequences> packed_;
  Index start_, first_seen_;  // states: the one after the context, and the one that the first chunk's queries see
  Index batch_, d_, dh_, state_size_;
  Strips strips_;
};

}  // namespace
}  // namespace pb::cuda::fast_weights

namespace pb::cuda {

void ttt_general(Stream stream, ops::Ttt& op) {
  if (op.q.size(0) == 0) return;
  with_float(op.q.dtype(), [&]<class T>() {
    if (!op.cu_seqlens.defined()) return fast_weights::Pass<T>(stream, op, op.wants_any_grad()).allocate(op).forward();
    fast_weights::SlottedCall slotted(stream, op, false);
    fast_weights::Pass<T>(stream, slotted.op, true, slotted.sequences()).allocate(slotted.op).forward();
    slotted.scatter_output();
    op.states = slotted.op.states, op.operands = slotted.op.operands;
    op.updates = slotted.op.updates, op.squares = slotted.op.squares;
  });
}

void ttt_general_vjp(Stream stream, const ops::Ttt& op) {
  if (op.q.size(0) == 0) return;
  with_float(op.q.dtype(), [&]<class T>() {
    if (!op.cu_seqlens.defined()) return fast_weights::Pass<T>(stream, op, true).backward();
    const fast_weights::SlottedCall slotted(stream, op, true);
    fast_weights::Pass<T>(stream, slotted.op, true, slotted.sequences()).backward();
    slotted.scatter_gradients();
  });
}

}  // namespace pb::cuda
