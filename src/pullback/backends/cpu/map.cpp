// A tile is a box of a few thousand elements. It spans several axes where the last ones are short, and is a few cache
// lines deep along the unit-stride axis of a transposed operand, so that no line is fetched twice.
#include <pullback/backends/cpu/eigen.h>
#include <pullback/backends/cpu/map.h>
#include <pullback/backends/joint_layout.h>

#pragma GCC diagnostic ignored "-Wignored-attributes"  // of a packet, as a template argument

namespace pb::cpu {
namespace {

/// Two axes of an operand.
template <class T>
struct Plane2d {
  T* data;
  Index down, across;

  T* at(Index row, Index column) const { return data + row * down + column * across; }
  Plane2d transposed() const { return {data, across, down}; }
};

template <class T>
void copy_plane(Plane2d<T> to, Plane2d<T> from, Index rows, Index columns) {
  if (columns < 8 && rows > columns) return copy_plane(to.transposed(), from.transposed(), columns, rows);
  Index whole_rows = 0, whole_columns = 0;
  if constexpr (sizeof(T) == sizeof(float)) {
    if (to.across == 1 && from.down == 1 && from.across > 1) {  // squares are transposed in registers
      namespace eigen = Eigen::internal;
      using Packet = eigen::packet_traits<float>::type;
      constexpr int side = eigen::packet_traits<float>::size;
      whole_rows = rows - rows % side, whole_columns = columns - columns % side;
      for (Index j = 0; j < whole_columns; j += side) {
        for (Index i = 0; i < whole_rows; i += side) {
          eigen::PacketBlock<Packet, side> square;
          for (int k = 0; k < side; ++k) square.packet[k] = eigen::ploadu<Packet>(from.at(i, j + k));
          eigen::ptranspose(square);
          for (int k = 0; k < side; ++k) eigen::pstoreu(to.at(i + k, j), square.packet[k]);
        }
      }
    }
  }
  for (Index i = 0; i < rows; ++i) {
    if (to.across == 1 && from.across == 1) {
      std::copy_n(from.at(i, 0), columns, to.at(i, 0));
    } else if (to.across == 1 && from.across == 0) {
      std::fill_n(to.at(i, 0), columns, T{*from.at(i, 0)});
    } else if (to.across == 1 && from.across == 2) {  // a constant step can be vectorised
      for (Index j = 0; j < columns; ++j) to.at(i, 0)[j] = from.at(i, 0)[2 * j];
    } else {
#pragma GCC unroll 4
      for (Index j = i < whole_rows ? whole_columns : 0; j < columns; ++j) *to.at(i, j) = *from.at(i, j);
    }
  }
}

/// Copies a box as planes of the axis `down` and the last one.
template <class T>
void copy_box(T* to, const Shape& to_steps, T* from, const Shape& from_steps, const Shape& box, int down, int axis) {
  if (axis == box.rank() - 1) {
    copy_plane<T>({to, to_steps[down], to_steps[-1]}, {from, from_steps[down], from_steps[-1]},
                  down == axis ? 1 : box[down], box[-1]);
    return;
  }
  for (Index i = 0; i < (axis == down ? 1 : box[axis]); ++i) {
    copy_box(to + i * to_steps[axis], to_steps, from + i * from_steps[axis], from_steps, box, down, axis + 1);
  }
}

class Tiling {
 public:
  Tiling(const Loop& loop, const Shape& shape, std::span<const Shape> strides)
      : loop_(loop), strides_(strides.subspan(1)), shape_(shape), tile_(shape) {
    const int last = shape.rank() - 1;

    Index bytes = 0;
    bool transposed = false;
    for (std::size_t k = 0; k < strides_.size(); ++k) {
      bytes += loop.operands[k].element_size;
      for (int axis = 0; axis < last && !transposed; ++axis) {
        transposed = strides_[k][axis] == 1 && strides_[k][last] > 1;
        if (transposed) down_ = axis;
      }
    }
    by_rows_ = shape[last] >= (shape[last] % loop.block == 0 ? 64 : 256);
    const bool buffered = !by_rows_ || std::ranges::any_of(strides_, [](const Shape& steps) { return steps[-1] != 1; });
    if (buffered) capacity_ = std::min<Index>(buffer_bytes / bytes / 64 * 64, transposed ? 8192 : 2048);
    if (!transposed) down_ = std::max(last - 1, 0);

    for (int axis = 0; axis <= last; ++axis) tile_[axis] = 1;
    if (transposed) tile_[down_] = std::min<Index>(shape[down_], 32);
    for (int axis = last; axis >= 0; --axis) {
      if (by_rows_ && axis != last && axis != down_) continue;
      const Index room = (buffered ? capacity_ : light_grain) / (tile_.numel() / tile_[axis]);
      tile_[axis] = shape[axis] <= room ? shape[axis] : room > 32 ? room - room % 32 : room;
    }
    if (!transposed && !by_rows_ && last > 0) {
      down_ = static_cast<int>(std::max_element(tile_.begin(), tile_.end() - 1) - tile_.begin());
    }
  }

  void run() const {
    Index tiles = 1;
    for (int axis = 0; axis < shape_.rank(); ++axis) tiles *= ceil_div(shape_[axis], tile_[axis]);
    parallel_for(tiles, row_grain(tile_.numel()), [&](Index begin, Index end) { run_tiles(begin, end); });
  }

 private:
  static constexpr Index buffer_bytes = 65536;
  template <class T>
  using PerOperand = std::array<T, Loop::most_operands>;

  void copy(std::size_t k, void* to, const Shape& to_steps, void* from, const Shape& from_steps,
            const Shape& box) const {
    const auto as = [&]<class T>(T* typed) {
      copy_box(typed, to_steps, static_cast<T*>(from), from_steps, box, down_, 0);
    };
    switch (loop_.operands[k].element_size) {
      case 1: return as(static_cast<std::uint8_t*>(to));
      case 2: return as(static_cast<std::uint16_t*>(to));
      case 4: return as(static_cast<float*>(to));
      default: return as(static_cast<std::uint64_t*>(to));
    }
  }

  /// The last, partial block of a row. It reaches back into the block before, or else is padded with copies of its
  /// first element.
  [[gnu::noinline]] void run_rest(void* const* row, Index whole, Index rest) const {
    PerOperand<void*> padded;
    const bool in_place =
        std::find_first_of(row, row + loop_.results, row + loop_.results, row + strides_.size()) != row + loop_.results;
    if (whole > 0 && !in_place) {
      for (std::size_t k = 0; k < strides_.size(); ++k)
        padded[k] = static_cast<float*>(row[k]) + (whole + rest - loop_.block);
      return loop_.kernel(loop_.op, padded.data(), padded.data() + loop_.results, loop_.block);
    }
    float blocks[Loop::most_operands][32];
    for (std::size_t k = 0; k < strides_.size(); ++k) {
      padded[k] = blocks[k];
      if (k < loop_.results) continue;
      const float* from = static_cast<const float*>(row[k]) + whole;
      std::ranges::fill(blocks[k], *from);
      std::copy_n(from, rest, blocks[k]);
    }
    loop_.kernel(loop_.op, padded.data(), padded.data() + loop_.results, loop_.block);
    for (std::size_t k = 0; k < loop_.results; ++k) std::copy_n(blocks[k], rest, static_cast<float*>(row[k]) + whole);
  }

  void run_tiles(Index begin, Index end) const {
    alignas(64) std::byte buffers[buffer_bytes];
    PerOperand<std::byte*> homes, starts;  // where an operand's tile lies, and where the kernel finds it
    PerOperand<Index> row_bytes;
    PerOperand<void*> row;
    Shape box = shape_, corner = shape_, dense = shape_;
    for (Index index = begin; index < end; ++index) {
      bool same_box = index > begin;
      Index count = 1, rest = index;
      for (int axis = shape_.rank() - 1; axis >= 0; --axis) {
        const Index tiles = ceil_div(shape_[axis], tile_[axis]);
        corner[axis] = rest % tiles * tile_[axis];
        rest /= tiles;
        const Index size = std::min(tile_[axis], shape_[axis] - corner[axis]);
        same_box &= std::exchange(box[axis], size) == size;
        dense[axis] = std::exchange(count, count * size);
      }
      const Index length = by_rows_ ? box[-1] : count;

      std::byte* buffer = buffers;
      for (std::size_t k = 0; k < strides_.size(); ++k) {
        const Loop::Operand& operand = loop_.operands[k];
        auto* home = static_cast<std::byte*>(const_cast<void*>(operand.data));
        bool direct = home != nullptr;
        for (int axis = 0; axis < box.rank(); ++axis) {
          home += corner[axis] * strides_[k][axis] * operand.element_size;
          direct &= dense[axis] >= length || box[axis] == 1 || strides_[k][axis] == dense[axis];
        }
        const bool held = same_box && home == homes[k];  // a broadcast operand's tile is often that of before
        if (k >= loop_.results && !direct && !held) copy(k, buffer, dense, home, strides_[k], box);
        homes[k] = home;
        starts[k] = direct ? home : buffer;
        row_bytes[k] = (direct ? strides_[k][down_] : length) * operand.element_size;
        buffer += capacity_ * operand.element_size;
      }
      const Index whole = length - length % loop_.block;
      for (Index i = 0; i * length < count; ++i) {
        for (std::size_t k = 0; k < strides_.size(); ++k) row[k] = starts[k] + i * row_bytes[k];
        if (whole > 0) loop_.kernel(loop_.op, row.data(), row.data() + loop_.results, whole);
        if (whole < length) run_rest(row.data(), whole, length - whole);
      }
      for (std::size_t k = 0; k < loop_.results; ++k) {
        if (homes[k] != nullptr && starts[k] != homes[k]) copy(k, homes[k], strides_[k], starts[k], dense, box);
      }
    }
  }

  const Loop& loop_;
  std::span<const Shape> strides_;
  Shape shape_, tile_;
  Index capacity_ = 0;    ///< The elements of each operand's buffer, if any needs one.
  int down_ = 0;          ///< The axis that is copied together with the last.
  bool by_rows_ = false;  ///< The kernel takes long rows one by one, so that gaps between them need no buffer.
};

template <std::size_t MostTensors>
void run_with_layout(const Loop& loop, const Tensor& like) {
  std::array<const Tensor*, MostTensors> tensors{&like};
  std::ranges::transform(loop.operands, tensors.begin() + 1, &Loop::Operand::tensor);
  JointLayout<MostTensors> layout({tensors.data(), loop.operands.size() + 1});
  Tiling(loop, layout.shape, {layout.strides.data(), layout.count}).run();
}

}  // namespace

void run_tiled(const Loop& loop) {
  const auto results = loop.operands.first(loop.results);
  const auto first =
      std::ranges::find_if(results, [](const Loop::Operand& result) { return result.tensor->defined(); });
  if (first == results.end() || first->tensor->numel() == 0) return;
  loop.operands.size() < 6 ? run_with_layout<6>(loop, *first->tensor)
                           : run_with_layout<Loop::most_operands + 1>(loop, *first->tensor);
}

}  // namespace pb::cpu
