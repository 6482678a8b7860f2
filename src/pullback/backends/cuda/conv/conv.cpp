// `conv2d` and `conv_transpose2d` in bf16, as correlations of channels-last images.
#include <pullback/backends/channels_last.h>
#include <pullback/backends/cuda/conv/correlation.h>
#include <pullback/backends/cuda/kit/sum.h>
#include <pullback/ops/conv.h>

#include <numeric>

namespace pb::cuda::conv {
namespace {

using pb::detail::channels_last;
using pb::detail::channels_moved_back;
using pb::detail::channels_moved_last;
using pb::detail::laid_channels_last;

int as_int(Index value) { return static_cast<int>(value); }

Axis forward_axis(const ops::Sweep& s) {
  return {as_int(s.size), as_int(s.windows), as_int(s.taps), as_int(s.stride), as_int(-s.padding), as_int(s.dilation)};
}

/// The pixels of x at one remainder modulo the stride are all read by the same taps, so their gradient is a
/// correlation of the cotangent, with a stride of 1 and only those taps.
struct Phase {
  Axis axis;
  Index first_tap, tap_step;
};

/// Those that some tap reads.
std::vector<Phase> phases_of(const ops::Sweep& s) {
  const Index common = std::gcd(s.stride, s.dilation), tap_step = s.stride / common;
  std::vector<Phase> phases;
  for (Index tap = 0; tap < std::min(s.taps, tap_step); ++tap) {
    const Index origin = s.position(0, tap), first = (origin % s.stride + s.stride) % s.stride;
    if (first >= s.size) continue;
    const Axis axis{.size = as_int(s.windows),
                    .windows = as_int(ceil_div(s.size - first, s.stride)),
                    .taps = as_int(ceil_div(s.taps - tap, tap_step)),
                    .stride = 1,
                    .start = as_int((first - origin) / s.stride),
                    .dilation = as_int(-s.dilation / common),
                    .first = as_int(first),
                    .step = as_int(s.stride)};
    phases.push_back({axis, tap, tap_step});
  }
  return phases;
}

/// With the stride as the size of a block, the windows move by one block, and few channels fill a pack.
Blocks blocks_of(const ops::Sweep& s) {
  if (s.dilation > 1 || s.stride == 1 || s.stride > s.taps) return {s.size, 1, 0};
  const Index reached = s.windows + ceil_div(s.taps, s.stride) - 1;
  return {std::max(reached, ceil_div(s.size + s.padding, s.stride)), s.stride, s.padding};
}

ops::Sweep sweep_over(const Blocks& blocks, const ops::Sweep& s) {
  return blocks.size == 1 ? s : ops::Sweep{blocks.count, ceil_div(s.taps, blocks.size), 1, 0, 1, s.windows};
}

/// The inverse of `space_to_depth`, from its result to a view of `shape`.
Tensor depth_to_space(const Tensor& blocked, const Shape& shape, const Blocks& down, const Blocks& across) {
  const Index images = shape[0], channels = shape[1], rows = blocked.size(1), columns = blocked.size(2);
  const Tensor pixels = blocked.narrowed(3, 0, down.size * across.size * channels)
                            .reshaped({images, rows, columns, down.size, across.size * channels})
                            .transposed(2, 3)
                            .reshaped({images, rows * down.size, columns * across.size, channels});
  return channels_moved_back(pixels).narrowed(2, down.padding, shape[2]).narrowed(3, across.padding, shape[3]);
}

/// The three products of a convolution. It reads only the shape of the op's x, and its weight only where needed.
class Convolution {
 public:
  explicit Convolution(const ops::Conv2d& op)
      : weight_(op.weight), images_(op.x.shape()), groups_(op.groups), windows_(op.windows()) {
    if (!is_blocked()) return;
    down_ = blocks_of(windows_.down), across_ = blocks_of(windows_.across);
    windows_.down = sweep_over(down_, windows_.down), windows_.across = sweep_over(across_, windows_.across);
  }

  static bool takes(const ops::Conv2d& op) {
    if (op.x.dtype() != DType::bf16 || op.x.numel() == 0 || op.weight.numel() == 0) return false;
    const Convolution c(op);
    if (!fits_32_bits(op)) return false;
    if (c.is_depthwise()) return c.groups_ % 8 == 0;
    return op.weight.size(0) / op.groups % 8 == 0 && (op.groups == 1 || op.weight.size(1) % 8 == 0) &&
           use_path(KernelPath::sm80);
  }

  /// Unless the kernels read a copy in blocks, they read x channels-last, and the VJP would have to copy it again.
  void keep_channels_last(Field& x) const {
    if (!is_blocked()) pb::detail::replace_input(x, channels_last(x));
  }

  /// These two fill `blank`, which is dense, and return its channels-last view.
  Tensor forward(Stream stream, const Tensor& blank, const Tensor& x, const Tensor& bias) const {
    Tensor y = laid_channels_last(blank);
    correlate(stream, {forward_axis(windows_.down), forward_axis(windows_.across), pixels_of(stream, x),
                       channels_moved_last(y), filters(stream), bias});
    return y;
  }

  Tensor adjoint(Stream stream, const Tensor& blank, const Tensor& dy, const Tensor& bias) const {
    Tensor dx = laid_channels_last(blank);
    if (!is_blocked()) {
      correlate_phases(stream, channels_moved_last(dx), dy, bias);
      return dx;
    }
    const Tensor blocked = empty({images_[0], down_.count, across_.count, group_inputs()}, dx.options());
    const Shape block{1, images_[1], down_.size, across_.size};
    const Tensor block_bias = bias.defined() ? in_blocks(stream, bias.view(block, {0, 1, 0, 0})) : bias;
    correlate_phases(stream, blocked, dy, block_bias);
    assign(dx, depth_to_space(blocked, images_, down_, across_));
    return dx;
  }

  Tensor weight_gradient(Stream stream, const Tensor& x, const Tensor& dy) const {
    const Correlation c{forward_axis(windows_.down), forward_axis(windows_.across), pixels_of(stream, x),
                        channels_moved_last(channels_last(dy)), Tensor::placeholder(filter_shape(), x.options())};
    const Tensor by_group = is_depthwise() ? filter_gradient_depthwise(stream, c)
                            : on_hopper()  ? filter_gradient_by_gemm<KernelPath::sm90>(stream, c)
                                           : filter_gradient_by_gemm<KernelPath::sm80>(stream, c);
    const Tensor all = by_group.reshaped(Shape{weight_.size(0)} + by_group.shape().slice(2, 5));
    if (!is_blocked()) return channels_moved_back(all);
    return depth_to_space(all, weight_.shape(), {0, down_.size, 0}, {0, across_.size, 0});
  }

 private:
  /// The kernels count pixels, and packs of channels, in 32 bits.
  static bool fits_32_bits(const ops::Conv2d& op) {
    const ops::Windows w = op.windows();
    auto pixels = static_cast<double>(op.x.size(0));
    for (const ops::Sweep& s : {w.down, w.across}) {
      if (std::max(s.stride, s.dilation) > 1 << 20) return false;
      pixels *= static_cast<double>(s.size + 2 * s.padding);
    }
    const auto channels = static_cast<double>(std::max(op.x.size(1), op.weight.size(0)));
    return pixels < 0x1p28 && pixels * channels < 0x1p32 && op.weight.numel() < 1 << 28;
  }

  static bool on_hopper() { return use_path(KernelPath::sm80) && use_path(KernelPath::sm90); }

  bool is_depthwise() const { return groups_ > 1 && images_[1] == groups_ && weight_.size(0) == groups_; }
  /// Whether x and the weight go through `space_to_depth`, because x's channels do not fill packs.
  bool is_blocked() const { return groups_ == 1 && images_[1] % 8 != 0; }

  Index group_inputs() const {
    return is_blocked() ? round_up(down_.size * across_.size * images_[1], 8) : weight_.size(1);
  }
  Shape filter_shape() const {
    return {groups_, weight_.size(0) / groups_, windows_.down.taps, windows_.across.taps, group_inputs()};
  }

  Tensor in_blocks(Stream stream, const Tensor& kernels) const {
    return space_to_depth(stream, kernels, {ceil_div(kernels.size(2), down_.size), down_.size, 0},
                          {ceil_div(kernels.size(3), across_.size), across_.size, 0});
  }
  Tensor filters(Stream stream) const {
    return (is_blocked() ? in_blocks(stream, weight_) : channels_moved_last(weight_)).reshaped(filter_shape());
  }
  Tensor pixels_of(Stream stream, const Tensor& x) const {
    return is_blocked() ? space_to_depth(stream, x, down_, across_) : channels_moved_last(channels_last(x));
  }

  void correlate(Stream stream, const Correlation& c) const {
    if (is_depthwise()) return correlate_depthwise(stream, c);
    on_hopper() ? correlate_by_gemm<KernelPath::sm90>(stream, c) : correlate_by_gemm<KernelPath::sm80>(stream, c);
  }

  void correlate_phases(Stream stream, const Tensor& target, const Tensor& dy, const Tensor& bias) const {
    const ops::Sweep &down = windows_.down, &across = windows_.across;
    const std::vector<Phase> rows = phases_of(down), columns = phases_of(across);
    if (std::ssize(rows) < std::min(down.stride, down.size) ||
        std::ssize(columns) < std::min(across.stride, across.size))
      bias.defined() ? assign(target, bias.reshaped({target.cols()})) : pb::fill(target, 0);

    const Tensor source = channels_moved_last(channels_last(dy)), all = filters(stream).transposed(1, 4).dense();
    for (const Phase& row : rows) {
      for (const Phase& column : columns) {
        Shape shape = all.shape(), strides = all.strides();
        const Index offset = row.first_tap * strides[2] + column.first_tap * strides[3];
        shape[2] = row.axis.taps, strides[2] *= row.tap_step;
        shape[3] = column.axis.taps, strides[3] *= column.tap_step;
        correlate(stream, {row.axis, column.axis, source, target, all.view(shape, strides, offset), bias});
      }
    }
  }

  Tensor weight_;
  Shape images_;
  Index groups_;
  ops::Windows windows_;  ///< Over the blocks, if there are any.
  Blocks down_{}, across_{};
};

Tensor bias_gradient(Stream stream, const Tensor& dy) {
  Tensor gradient = empty({dy.size(1)}, dy.options(DType::fp32));
  const Tensor pixels = channels_moved_last(dy);
  sum_into(stream, gradient, pixels, ops::Reduction(pixels.shape(), {0, 1, 2}));
  return gradient;
}

}  // namespace
}  // namespace pb::cuda::conv

namespace pb::ops {

using cuda::conv::Convolution;

bool Conv2d::cuda_applies() const { return Convolution::takes(*this); }

void Conv2d::cuda(Stream stream) {
  const Convolution conv(*this);
  conv.keep_channels_last(x);
  y = conv.forward(stream, y, x, bias);
}

void Conv2d::cuda_vjp(Stream stream) {
  const Convolution conv(*this);
  y.grad = detail::channels_last(y.grad);
  if (x.wants_grad()) x.grad = conv.adjoint(stream, x.grad, y.grad, {});
  if (weight.wants_grad()) weight.grad = conv.weight_gradient(stream, x, y.grad);
  if (bias.wants_grad()) bias.grad = cuda::conv::bias_gradient(stream, y.grad);
}

bool ConvTranspose2d::cuda_applies() const {
  return Convolution::takes(adjoint(Tensor::placeholder(output_shape(), x.options())));
}

void ConvTranspose2d::cuda(Stream stream) {
  detail::replace_input(x, detail::channels_last(x));
  y = Convolution(adjoint(y)).adjoint(stream, y, x, bias);
}

void ConvTranspose2d::cuda_vjp(Stream stream) {
  const Convolution conv(adjoint(y.grad));
  y.grad = detail::channels_last(y.grad);
  if (x.wants_grad()) x.grad = conv.forward(stream, x.grad, y.grad, {});
  if (weight.wants_grad()) weight.grad = conv.weight_gradient(stream, y.grad, x);
  if (bias.wants_grad()) bias.grad = cuda::conv::bias_gradient(stream, y.grad);
}

}  // namespace pb::ops
