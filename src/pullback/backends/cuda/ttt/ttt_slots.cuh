// Packed sequences on the general path of `ttt`. The host does not know their lengths, yet must queue a fixed list of
// products. So each chunk is copied to a slot of its own and filled up with zeros, and the slots run in turn like the
// chunks of one sequence. Before each, a kernel chooses the weights that enter it.
#pragma once

#include <pullback/backends/cuda/ttt/ttt_norms.cuh>
#include <pullback/backends/cuda/ttt/ttt_sequences.cuh>

namespace pb::cuda::fast_weights {

/// Between [B, L, width] and [B, slots x chunk_size, width], a thread for each word of the second.
template <class Word>
__global__ void move_tokens(Sequences sequences, Word* packed, Word* slotted, Index width, Index count, bool to_slots) {
  const Index i = thread_index(), per_row = Index{sequences.slots()} * sequences.chunk_size;
  if (i >= count) return;
  const Index row = i / width / per_row, place = i / width % per_row;
  const auto sequence = sequences[sequences.owner(static_cast<int>(place / sequences.chunk_size))];
  const Index token = sequence.first + place - Index{sequence.slot} * sequences.chunk_size;
  const bool is_real = token >= sequence.first && token < sequence.end;
  Word* own = packed + (row * sequences.tokens + token) * width + i % width;
  if (to_slots) {
    slotted[i] = is_real ? *own : Word{};
  } else if (is_real) {
    *own = slotted[i];
  }
}

/// A packed call, as one whose tokens lie in slots.
class SlottedCall {
 public:
  SlottedCall(Stream stream, const ops::Ttt& packed, bool backward)
      : op(packed), stream_(stream), packed_(packed), sequences_(Sequences::of(packed)) {
    op.chunk_size = sequences_.chunk_size;
    const std::array<Field*, 6> inputs{&op.q, &op.k, &op.v, &op.lr0, &op.lr1, &op.lr2};
    for (Field* input : inputs) {
      input->set(gathered(*input));
      if (input->grad.defined()) input->grad = room_for(input->grad);
    }
    if (backward) {
      op.o.grad = gathered(op.o.grad);
    } else {
      op.o = room_for(op.o);
    }
  }

  const Sequences& sequences() const { return sequences_; }

  /// These leave the padding as it is.
  void scatter_output() const { move(packed_.o, op.o, false); }
  void scatter_gradients() const {
    for (std::size_t i = 0; i < op.token_inputs().size(); ++i) {
      if (const Buffer& to = packed_.token_inputs()[i]->grad; to.defined()) move(to, op.token_inputs()[i]->grad, false);
    }
  }

  ops::Ttt op;

 private:
  Tensor room_for(const Tensor& x) const {
    return empty({x.size(0), Index{sequences_.slots()} * sequences_.chunk_size, x.size(2)}, x.options());
  }

  Tensor gathered(const Tensor& x) const {
    Tensor slotted = room_for(x);
    move(x, slotted, true);
    return slotted;
  }

  void move(const Buffer& packed, const Buffer& slotted, bool to_slots) const {
    const Index bytes = packed.size(2) * size_of(packed.dtype());
    const auto by = [&]<class Word>(Word /*tag*/) {
      const Index width = bytes / Index{sizeof(Word)}, count = slotted.rows() * width;
      launch(move_tokens<Word>, per_item(count), stream_, sequences_, static_cast<Word*>(packed.address()),
             static_cast<Word*>(slotted.address()), width, count, to_slots);
    };
    bytes % 16 == 0 ? by(uint4{}) : by(std::uint16_t{});
  }

  Stream stream_;
  const ops::Ttt& packed_;
  Sequences sequences_;
};

/// What happens before a slot, or after the last.
struct Boundary {
  bool continues = false;  ///< The slot takes the weights that the one before left, and not the first ones.
  int ended = -1;          ///< The sequence whose last chunk came before.
  int empty = -1;          ///< The sequence of no tokens that starts here.

  __device__ Boundary(const Sequences& sequences, int slot) {
    if (slot > 0) {
      const int n = sequences.owner(slot - 1);
      const auto sequence = sequences[n];
      continues = slot > sequence.slot && slot < sequence.slot + sequence.chunks;
      if (sequence.chunks > 0 && slot == sequence.slot + sequence.chunks) ended = n;
    }
    if (slot < sequences.slots()) {
      const int n = sequences.owner(slot);
      if (sequences[n].chunks == 0 && sequences[n].slot == slot) empty = n;
    }
  }
};

/// The states round a boundary, or their gradients: `after` is absent at the last.
struct Handover {
  Matrices<float> start, before, after;
};

/// Sequence n's share of the op's last weights, or of their cotangents; absent if n is -1.
template <class T>
__device__ Strip::Column<T> of_sequence(Strip::Column<T> all, const Strips& strips, int n) {
  return {all.top != nullptr && n >= 0 ? all.top + n * strips.batch * strips.d * strips.dh : nullptr, all.stride};
}

template <class T>
__global__ void __launch_bounds__(strip_threads, strip_blocks)
    hand_over(Strips strips, Sequences sequences, int slot, Handover states, Matrices<T> operands, Matrices<T> last) {
  const Strip strip(strips);
  const Boundary boundary(sequences, slot);
  const auto start = strip.of(states.start), before = strip.of(states.before), after = strip.of(states.after);
  const auto narrow = strip.of(operands), ended = of_sequence(strip.of(last), strips, boundary.ended),
             empty = of_sequence(strip.of(last), strips, boundary.empty);
  strip.sweep([&](int row) { return Floats<2>{start[row], before[row]}; },
              [&](int row, const Floats<2>& loaded) {
                const auto [first, latest] = loaded.items;
                if (ended.top != nullptr) ended[row] = convert<T>(latest);
                if (empty.top != nullptr) empty[row] = convert<T>(first);
                if (after.top == nullptr) return;
                after[row] = boundary.continues ? latest : first;
                narrow[row] = convert<T>(boundary.continues ? latest : first);
              });
}

template <class T>
__global__ void __launch_bounds__(strip_threads, strip_blocks)
    hand_over_vjp(Strips strips, Sequences sequences, int slot, Handover gradients, Matrices<T> d_last) {
  const Strip strip(strips);
  const Boundary boundary(sequences, slot);
  const auto add = [&](Strip::Column<float> to, auto from) {
    if (from.top == nullptr) return;
    strip.sweep([&](int row) { return to[row] + convert<float>(from[row]); }, [&](int row, float x) { to[row] = x; });
  };
  const auto start = strip.of(gradients.start), before = strip.of(gradients.before);
  add(boundary.continues ? before : start, strip.of(gradients.after));
  add(before, of_sequence(strip.of(d_last), strips, boundary.ended));
  add(start, of_sequence(strip.of(d_last), strips, boundary.empty));
}

}  // namespace pb::cuda::fast_weights
