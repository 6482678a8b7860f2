#include <pullback/core/shape.h>

namespace pb {

Index Shape::numel() const {
  // Zeros are passed over, so that the strides and bytes of an empty tensor cannot overflow either.
  constexpr Index most = Index{1} << 59;
  Index product = 1;
  bool has_zero = false;
  for (const Index size : *this) {
    require(size >= 0, "the shape ", *this, " has a negative size");
    has_zero |= size == 0;
    const bool overflows = __builtin_mul_overflow(product, std::max<Index>(size, 1), &product);
    require(!overflows && product <= most, "the shape ", *this, " has too many elements: their count overflows");
  }
  return has_zero ? 0 : product;
}

std::string to_string(const Shape& shape) { return text('[', comma_separated(shape), ']'); }

int axis_index(Index axis, int rank) {
  require(-rank <= axis && axis < rank, "axis ", axis, " is out of range for a tensor of rank ", rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

Shape dense_strides(const Shape& shape) {
  Shape strides = shape;
  Index stride = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= std::max<Index>(shape[axis], 1);
  }
  return strides;
}

Shape broadcast_shapes(const Shape& a, const Shape& b) {
  Shape common = a.rank() >= b.rank() ? a : b;
  for (int axis = -1; axis >= -std::min(a.rank(), b.rank()); --axis) {
    require(a[axis] == b[axis] || a[axis] == 1 || b[axis] == 1, "the shapes ", a, " and ", b, " do not broadcast");
    common[axis] = a[axis] == 1 ? b[axis] : a[axis];
  }
  return common;
}

void coalesce(Shape& shape, std::span<Shape> strides) {
  int kept = 0;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (shape[axis] == 1) continue;
    const auto continues = [&](const Shape& s) { return s[kept - 1] == s[axis] * shape[axis]; };
    if (kept > 0 && std::all_of(strides.begin(), strides.end(), continues)) {
      shape[kept - 1] *= shape[axis];
    } else {
      shape[kept++] = shape[axis];
    }
    for (Shape& s : strides) s[kept - 1] = s[axis];
  }
  shape = kept > 0 ? shape.slice(0, kept) : Shape{1};
  for (Shape& s : strides) s = kept > 0 ? s.slice(0, kept) : Shape{1};
}

}  // namespace pb
