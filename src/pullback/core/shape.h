// Shapes and strides.
#pragma once

#include <pullback/core/dtype.h>

#include <algorithm>
#include <initializer_list>
#include <span>

namespace pb {

inline constexpr int max_rank = 8;

/// An integer that is no bool: what an axis or a size may be given as.
template <class T>
concept Whole =
    (std::is_integral_v<T> || (std::is_enum_v<T> && std::is_convertible_v<T, Index>)) && !std::is_same_v<T, bool>;

/// An axis as an argument. `softmax(x, 0.5)` and `cumsum(x, true)` do not compile.
struct Axis {
  // NOLINTBEGIN(google-explicit-constructor)
  constexpr Axis(Whole auto number) : number(static_cast<Index>(number)) {}
  constexpr operator Index() const { return number; }
  // NOLINTEND(google-explicit-constructor)
  Index number;
};

/// One number for each axis, held inline: sizes, strides, or a list of axes.
class Shape {
 public:
  Shape() = default;
  Shape(std::initializer_list<Index> sizes) : Shape(std::span(sizes.begin(), sizes.size())) {}
  explicit Shape(std::span<const Index> sizes) {
    for (const Index size : sizes) push_back(size);
  }

  int rank() const { return rank_; }
  /// Negative axes count from the end. Unchecked: see `axis_index`.
  Index& operator[](Index axis) { return sizes_[axis < 0 ? axis + rank_ : axis]; }
  Index operator[](Index axis) const { return sizes_[axis < 0 ? axis + rank_ : axis]; }
  const Index* begin() const { return sizes_; }
  const Index* end() const { return sizes_ + rank_; }

  void push_back(Index size) {
    require(rank_ < max_rank, "a tensor can have at most ", max_rank, " axes");
    sizes_[rank_++] = size;
  }
  /// Axes `first` to `last` - 1.
  Shape slice(int first, int last) const { return Shape(std::span(begin() + first, begin() + last)); }
  /// The product of the sizes. Throws if one is negative or the product overflows.
  Index numel() const;

  friend bool operator==(const Shape& a, const Shape& b) { return std::equal(a.begin(), a.end(), b.begin(), b.end()); }
  /// The axes of `a`, then those of `b`.
  friend Shape operator+(Shape a, const Shape& b) {
    for (const Index size : b) a.push_back(size);
    return a;
  }

 private:
  Index sizes_[max_rank] = {};
  int rank_ = 0;
};

std::string to_string(const Shape& shape);  ///< "[8, 512]"

/// `axis` counted from the front. Throws unless -rank <= axis < rank.
int axis_index(Index axis, int rank);

/// Row-major strides.
Shape dense_strides(const Shape& shape);

/// The common shape under NumPy's rule. Throws if there is none.
Shape broadcast_shapes(const Shape& a, const Shape& b);

/// Merges neighbouring axes wherever every operand's strides allow, and drops axes of size 1. At least one axis
/// remains.
void coalesce(Shape& shape, std::span<Shape> strides);

}  // namespace pb
