#include <pullback/backends/cpu/parallel.h>
#include <pullback/backends/cpu/pointwise.h>
#include <pullback/backends/joint_layout.h>

namespace pb::cpu {
namespace {

/// Copies `count` elements of `source`, as broadcast to the shape of `like`, from the row-major position `first` on.
template <class T>
void gather_piece(T* to, const Tensor& source, const Tensor& like, Index first, Index count) {
  const JointLayout<2> layout(std::array{&like, &source});
  const Index step = layout.strides[1][-1];
  const T* const data = source.data<T>();
  layout.for_each_run(first, first + count, [&](Index length, const Index* offsets) {
    const T* from = data + offsets[1];
    if (step == 1) {
      std::copy_n(from, length, to);
    } else if (step == 0) {
      std::fill_n(to, length, *from);
    } else {
      for (Index i = 0; i < length; ++i) to[i] = from[i * step];
    }
    to += length;
  });
}

template <class T>
void run_pieces(PieceKernel kernel, const void* op, std::span<const Tensor* const> to,
                std::span<const Tensor* const> from, const Tensor& like, T absent) {
  constexpr Index block = std::is_same_v<T, float> ? formula::block::size : 1;
  constexpr Index buffered = 16384 / sizeof(T), most_operands = 128;  // the buffers stay in the L1 cache
  const Index operands = std::ssize(to) + std::ssize(from);
  require(operands <= most_operands, "a pointwise kernel takes at most ", most_operands, " tensors, got ", operands);
  const Index piece = buffered / operands / block * block;

  parallel_for(like.numel(), light_grain, [&](Index begin, Index end) {
    alignas(64) T buffers[buffered];
    void* results[most_operands];
    const void* sources[most_operands];
    for (Index first = begin, count = 0; first < end; first += count) {
      count = std::min(piece, end - first);
      if (count > block) count -= count % block;
      const Index padded = round_up(count, block);
      T* buffer = buffers;
      for (std::size_t k = 0; k < to.size(); ++k, buffer += piece) {
        results[k] = to[k]->defined() && count == padded ? static_cast<T*>(to[k]->address()) + first : buffer;
      }
      for (std::size_t k = 0; k < from.size(); ++k, buffer += piece) {
        const Tensor& source = *from[k];
        sources[k] = buffer;
        if (!source.defined() || source.numel() == 1) {
          if (first == begin) std::fill_n(buffer, padded, source.defined() ? *source.data<T>() : absent);
        } else if (!source.is_dense() || source.numel() != like.numel()) {
          gather_piece(buffer, source, like, first, count);
        } else if (count < padded) {
          std::copy_n(source.data<T>() + first, count, buffer);
        } else {
          sources[k] = source.data<T>() + first;
        }
        if (count < padded) std::fill(buffer + count, buffer + padded, buffer[0]);
      }
      kernel(op, results, sources, padded);
      for (std::size_t k = 0; k < to.size() && count < padded; ++k) {
        if (to[k]->defined())
          std::copy_n(static_cast<T*>(results[k]), count, static_cast<T*>(to[k]->address()) + first);
      }
    }
  });
}

}  // namespace

void for_each_piece(PieceKernel kernel, const void* op, std::span<const Tensor* const> to,
                    std::span<const Tensor* const> from, const Tensor& like, double absent) {
  with_type<double, float, std::int64_t, std::int32_t>(
      like.dtype(), [&]<class T>() { run_pieces(kernel, op, to, from, like, convert<T>(absent)); });
}

}  // namespace pb::cpu
