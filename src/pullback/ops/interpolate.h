// Resizing images, [N, C, H, W].
#pragma once

#include <pullback/ops/unfold.h>

namespace pb {

enum class Interpolation : std::uint8_t { nearest, bilinear };
constexpr auto names_of(Interpolation /*tag*/) { return std::array{"nearest", "bilinear"}; }

namespace ops {

/// How one axis is resized: output o lies at max(o scale + offset, 0) / unit among the inputs. The numbers are whole,
/// so both devices and every dtype choose the same pixels.
struct Resampling {
  Resampling(Index inputs, Index outputs, Interpolation mode, bool align_corners);

  /// An output is (1 - share) x[first] + share x[second].
  template <class T>
  struct Blend {
    Index first, second;
    T share;
  };
  template <class T>
  PB_HOST_DEVICE Blend<T> blend(Index output) const {
    const Index place = std::max<Index>(output * scale + offset, 0), first = place / unit;
    if (!blends || first + 1 == inputs) return {first, first, 0};
    return {first, first + 1, static_cast<T>(place - first * unit) / static_cast<T>(unit)};
  }
  /// Of the four pixels that a row's and a column's blend name, in a plane with rows of `width`.
  template <class Pixel, class T>
  PB_HOST_DEVICE static T blended(const Pixel* plane, Index width, const Blend<T>& row, const Blend<T>& column) {
    const auto in_row = [&](Index i) {
      return (1 - column.share) * plane[i * width + column.first] + column.share * plane[i * width + column.second];
    };
    return (1 - row.share) * in_row(row.first) + row.share * in_row(row.second);
  }
  /// How many outputs have their `first` below `input`.
  PB_HOST_DEVICE Index outputs_below(Index input) const {
    if (input <= 0) return 0;
    return scale == 0 ? outputs : std::clamp<Index>(ceil_div(input * unit - offset, scale), 0, outputs);
  }

  Index inputs, outputs, scale, offset = 0, unit;
  bool blends;
};

/// Resizes each plane to `size`. `nearest` takes row floor(i H / OH) for row i, and likewise for columns. `bilinear`
/// blends the four pixels around (i + 1/2) H / OH - 1/2; or, with `align_corners`, around i (H - 1) / (OH - 1).
struct Interpolate {
  In<"N C H W"> x;
  Shape size;
  Interpolation mode = Interpolation::nearest;
  bool align_corners = false;
  Out<"N C OH OW"> y{};
  PB_OP("interpolate", x, size, mode, align_corners, y);
  static constexpr bool native_fp32 = true, is_linear = true;

  Resampling down() const { return {x.size(2), size[0], mode, align_corners}; }
  Resampling across() const { return {x.size(3), size[-1], mode, align_corners}; }
  void shapes(Dims& d) const;
  void cpu();
  void cpu_vjp();
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  static void samples(Samples& s);
};

}  // namespace ops

struct InterpolateOptions {
  Interpolation mode = Interpolation::nearest;
  bool align_corners = false;  ///< For `bilinear`: the corner pixels of the result are those of x.
};

Tensor interpolate(const Tensor& x, const Size2d& size, const InterpolateOptions& options = {}, Location where = {});

}  // namespace pb
