// Convolution as an implicit GEMM. The matrix of patches has a row for each window, and a column for each tap and
// channel of a group. It never exists: the GEMM's loads gather its packs of 8 channels from the images.
//
//   target = patches filters^T          the gradient of filters^T = patches^T target, split along the windows
#include <pullback/backends/cuda/conv/correlation.h>
#include <pullback/backends/cuda/kit/sum.h>

#include <pullback/backends/cuda/gemm/product.cuh>
#include <pullback/backends/cuda/kit/divisor.cuh>

namespace pb::cuda::PB_PATH {
namespace {

using conv::Axis;
using conv::Correlation;

struct Window {
  int image, row, column;
};

/// The windows of all images, numbered in row-major order.
struct WindowGrid {
  explicit WindowGrid(const Correlation& c)
      : rows(c.down.windows),
        columns(c.across.windows),
        count(static_cast<int>(c.source.size(0)) * c.down.windows * c.across.windows) {}

  __device__ Window operator[](int number) const {
    const int column = columns.take(number), row = rows.take(number);
    return {number, row, column};
  }

  Divisor rows, columns;
  int count;
};

/// The matrix of patches as a gathered operand. The batch is the group.
template <bool Transposed>
struct Patches {
  static constexpr bool transposed = Transposed;

  /// A window's or a tap's term in a pixel's coordinates, and in a pack's number. Negative terms wrap round.
  struct Shift {
    unsigned y, x, pack;
  };
  using Line = Shift;
  static constexpr unsigned outside = 1U << 30;

  explicit Patches(const Correlation& c)
      : source(reinterpret_cast<const Eight*>(c.source.data<BFloat16>())),
        down(c.down),
        across(c.across),
        windows(c),
        pixel_packs(static_cast<unsigned>(c.source.cols() / 8)),
        group_packs(c.filters.cols() / 8),
        taps_across(c.across.taps),
        columns(down.taps * across.taps * static_cast<int>(c.filters.cols())) {}

  __device__ Shift of_window(int number) const {
    const Window w = windows[number];
    const unsigned y = w.row * down.stride + down.start, x = w.column * across.stride + across.start;
    const unsigned line = static_cast<unsigned>(w.image) * down.size + y;
    return {number < windows.count ? y : outside, x, (line * across.size + x) * pixel_packs};
  }

  __device__ Shift of_column(int column, int group) const {
    int rest = column >> 3;
    const unsigned pack = group * group_packs.value() + group_packs.take(rest);
    const unsigned x = taps_across.take(rest) * across.dilation, y = rest * down.dilation;
    return {column < columns ? y : outside, x, (y * across.size + x) * pixel_packs + pack};
  }

  __device__ Shift line(int index, int group) const { return Transposed ? of_column(index, group) : of_window(index); }
  __device__ Shift depth(int k, int group) const { return Transposed ? of_window(k) : of_column(k, group); }
  __device__ const BFloat16* at(Shift a, Shift b) const {
    const bool inside = a.y + b.y < static_cast<unsigned>(down.size) && a.x + b.x < static_cast<unsigned>(across.size);
    return inside ? reinterpret_cast<const BFloat16*>(source + (a.pack + b.pack)) : nullptr;
  }

  const Eight* source;
  Axis down, across;
  WindowGrid windows;
  unsigned pixel_packs;
  Divisor group_packs, taps_across;
  int columns;
};

template <int Cols>
struct Filtering {
  static constexpr int tile_cols = Cols;
  Patches<false> a;
  Dense<> b;
  BFloat16* target;
  const BFloat16* bias;
  int groups, group_channels, height, width;

  __host__ __device__ Extent extent() const { return {a.windows.count, group_channels, a.columns, 1, groups}; }

  __device__ void write(const Work& work, int row, int col, Eight sums) const {
    if (row >= a.windows.count || col >= group_channels) return;
    const int channel = work.batch * group_channels + col;
    if (bias) {
      const Eight terms = Eight::load(bias + channel), products = sums;
      sums = make_pack<BFloat16, 8>([&](int i) { return products[i] + terms[i]; });
    }
    int pixel = row;
    if (a.down.step > 1 || a.across.step > 1) {
      const Window w = a.windows[row];
      pixel =
          (w.image * height + a.down.first + w.row * a.down.step) * width + a.across.first + w.column * a.across.step;
    }
    store_whole(target + Index{pixel} * (groups * group_channels) + channel, sums);
  }
};

template <int Cols>
struct FilterGradient {
  static constexpr int tile_cols = Cols;
  Patches<true> a;
  Dense<true> b;
  Output<float> first_part;  ///< Of [splits, groups] like it.
  int splits, groups;

  __host__ __device__ Extent extent() const { return {a.columns, first_part.cols, a.windows.count, splits, groups}; }

  __device__ void use(auto& sums, const Work& work, int row) const {
    Output<float> part = first_part;
    part.data += Index{work.split * groups + work.batch} * part.rows * part.stride;
    part.store(row, work.col, sums);
  }
};

/// Calls `f.operator()<Cols>()` with the width of a tile.
template <class F>
void with_tile(Index cols, const F& f) {
  cols <= 64 ? f.template operator()<64>() : f.template operator()<128>();
}

void filter_images(Stream stream, const Correlation& c) {
  const Patches<false> patches(c);
  const int groups = static_cast<int>(c.filters.size(0)), channels = static_cast<int>(c.filters.size(1));
  const Index depth = patches.columns;
  const Tensor filters = c.filters.dense().view({groups, channels, depth}, {channels * depth, depth, 1});
  with_tile(channels, [&]<int Cols>() {
    launch_product(stream,
                   Filtering<Cols>{patches, filters, Buffer(c.target).data<BFloat16>(), c.bias.data<BFloat16>(), groups,
                                   channels, static_cast<int>(c.target.size(1)), static_cast<int>(c.target.size(2))});
  });
}

Tensor sum_over_windows(Stream stream, const Correlation& c) {
  const Patches<true> patches(c);
  const Index groups = c.filters.size(0), channels = c.filters.size(1), rows = patches.columns;
  const Tensor cotangent = c.target.view({groups, channels, patches.windows.count}, {channels, 1, groups * channels});
  const Buffer gradient =
      empty(Shape{groups} + c.filters.shape().slice(2, 5) + Shape{channels}, c.source.options(DType::fp32));
  with_tile(channels, [&]<int Cols>() {
    using Problem = FilterGradient<Cols>;
    const int tiles = static_cast<int>(groups * ceil_div(rows, tile_rows<Problem>) * ceil_div(channels, Cols));
    const int steps = static_cast<int>(ceil_div(patches.windows.count, step_depth)), workers = worker_count<Problem>();
    const int splits = best_splits(tiles, steps, workers, 4 * workers / tiles);
    const Tensor parts = splits > 1 ? empty({splits, gradient.numel()}, gradient.options()) : Tensor(gradient);
    launch_product(stream, Problem{patches, cotangent, parts.view({rows, channels}, {channels, 1}), splits,
                                   static_cast<int>(groups)});
    if (splits > 1) sum_into(stream, gradient, parts, ops::Reduction(parts.shape(), {0}));
  });
  return gradient.transposed(3, 4).transposed(2, 3).transposed(1, 2);
}

}  // namespace
}  // namespace pb::cuda::PB_PATH

namespace pb::cuda::conv {

template <>
void correlate_by_gemm<PB_PATH::path>(Stream stream, const Correlation& c) {
  PB_PATH::filter_images(stream, c);
}

template <>
Tensor filter_gradient_by_gemm<PB_PATH::path>(Stream stream, const Correlation& c) {
  return PB_PATH::sum_over_windows(stream, c);
}

}  // namespace pb::cuda::conv
