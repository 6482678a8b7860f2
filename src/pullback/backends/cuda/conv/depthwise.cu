// Depthwise convolution, directly. A thread takes 4 channels of a strip of 8 neighbouring windows. Where those are one
// pixel apart, it loads the pixels under a row of `Taps` taps once, and slides the taps over them in registers. Other
// strides, dilations and widths take one tap at a time.
//
// Neighbouring threads take a slab of up to 64 channels, and then the rows below, which share their pixels in L1.
#include <pullback/backends/cuda/conv/correlation.h>
#include <pullback/backends/cuda/kit/sum.h>

#include <pullback/backends/cuda/kit/divisor.cuh>
#include <pullback/backends/cuda/kit/occupancy.cuh>
#include <pullback/backends/cuda/launch.cuh>
#include <pullback/backends/cuda/pack.cuh>

namespace pb::cuda::conv {
namespace {

constexpr int strip_windows = 8, quad = 4, strip_threads = 128, strip_blocks = 4;
using Quad = Pack<BFloat16, quad>;

struct Strip {
  int image, row, left;  ///< Of its first window.
};

struct Strips {
  explicit Strips(const Correlation& c)
      : down(c.down),
        across(c.across),
        source(c.source.data<BFloat16>()),
        target(Buffer(c.target).data<BFloat16>()),
        channels(static_cast<int>(c.source.cols())),
        height(static_cast<int>(c.target.size(1))),
        width(static_cast<int>(c.target.size(2))),
        slabs(ceil_div(channels, 16 * quad)),
        slab_quads(ceil_div(channels / quad, slabs.value())),
        rows(down.windows),
        in_row(ceil_div(across.windows, strip_windows)),
        images(static_cast<int>(c.source.size(0))),
        mirrored(across.dilation < 0) {
    if (!mirrored) return;
    across.start += (across.taps - 1) * across.dilation;
    across.dilation = -across.dilation;
  }

  PB_HOST_DEVICE int count() const { return images * in_row.value() * rows.value(); }
  Index threads_across_channels() const { return Index{slabs.value()} * slab_quads.value(); }

  __device__ Strip strip(int number) const {
    const int row = rows.take(number), left = in_row.take(number) * strip_windows;
    return {number, row, left};
  }

  /// The row of the source under taps `i`, or null for padding.
  __device__ const BFloat16* line(Strip s, int i, int channel) const {
    const int y = s.row * down.stride + down.start + i * down.dilation;
    return y >= 0 && y < down.size ? source + (Index{s.image} * down.size + y) * across.size * channels + channel
                                   : nullptr;
  }

  /// The pixels of `line` that the taps from `j` read. With several taps, the stride and the dilation are 1.
  template <int Count>
  __device__ void load(Quad (&pixels)[Count], const BFloat16* line, Strip s, int j) const {
    const int x = s.left * across.stride + across.start + j * across.dilation;
    const int stride = Count > strip_windows ? 1 : across.stride;
    line += Index{x} * channels;
#pragma unroll
    for (int k = 0; k < Count; ++k, line += Index{stride} * channels)
      pixels[k] =
          static_cast<unsigned>(x + k * stride) < static_cast<unsigned>(across.size) ? Quad::load(line) : Quad{};
  }

  /// Calls `f(k, address in the target)` for the strip's windows that exist.
  template <class F>
  __device__ void for_results(Strip s, int channel, const F& f) const {
    const Index line = Index{s.image} * height + down.first + s.row * down.step;
    BFloat16* at = target + (line * width + across.first + s.left * across.step) * channels + channel;
#pragma unroll
    for (int k = 0; k < strip_windows; ++k, at += Index{across.step} * channels) {
      if (s.left + k < across.windows) f(k, at);
    }
  }

  Axis down, across;
  const BFloat16* source;
  BFloat16* target;
  int channels, height, width;
  Divisor slabs, slab_quads, rows, in_row;
  int images;
  bool mirrored;  ///< The taps of a row are taken from its last, so that they move right.
};

/// `filters` is [taps down, taps across, C].
template <int Taps>
__global__ void __launch_bounds__(strip_threads, blocks_to_fit(strip_blocks, 3))
    correlate_strips(const __grid_constant__ Strips p, const float* filters, const BFloat16* bias) {
  int rest = static_cast<int>(thread_index());
  const int in_slab = p.slab_quads.take(rest);
  Strip s = p.strip(rest);
  const int channel = (p.slabs.take(s.image) * p.slab_quads.value() + in_slab) * quad;
  if (s.image >= p.images || channel >= p.channels) return;

  const Quad start = bias ? Quad::load(bias + channel) : Quad{};
  float sums[strip_windows][quad];
#pragma unroll
  for (int k = 0; k < strip_windows * quad; ++k) sums[k / quad][k % quad] = start[k % quad];
#pragma unroll 1
  for (int i = 0; i < p.down.taps; ++i) {
    const BFloat16* line = p.line(s, i, channel);
    if (!line) continue;
    const float* tap = filters + (i * p.across.taps + (p.mirrored ? p.across.taps - 1 : 0)) * p.channels + channel;
#pragma unroll 1
    for (int j = 0; j < p.across.taps; j += Taps) {
      Quad pixels[strip_windows + Taps - 1];
      p.load(pixels, line, s, j);
#pragma unroll
      for (int t = 0; t < Taps; ++t, tap += p.mirrored ? -p.channels : p.channels) {
        const auto weights = Pack<float, quad>::load(tap);
#pragma unroll
        for (int k = 0; k < strip_windows * quad; ++k)
          sums[k / quad][k % quad] += weights[k % quad] * pixels[k / quad + t][k % quad];
      }
    }
  }
  p.for_results(s, channel,
                [&](int k, BFloat16* at) { make_pack<BFloat16, quad>([&](int c) { return sums[k][c]; }).store(at); });
}

/// A thread sums one of `runs` runs of `Taps` taps, over `share` strips. `parts` is [parts, taps, C].
template <int Taps>
__global__ void __launch_bounds__(strip_threads, blocks_to_fit(strip_blocks, 3))
    sum_strips(const __grid_constant__ Strips p, Divisor runs, int share, float* parts) {
  int part = static_cast<int>(thread_index());
  const int in_slab = p.slab_quads.take(part), tap = runs.take(part) * Taps;
  const int channel = (p.slabs.take(part) * p.slab_quads.value() + in_slab) * quad;
  if (Index{part} * share >= p.count() || channel >= p.channels) return;
  const int i = tap / p.across.taps, j = tap % p.across.taps, end = std::min((part + 1) * share, p.count());

  Pack<float, quad> sums[Taps] = {};
#pragma unroll 1
  for (int number = part * share; number < end; ++number) {
    const Strip s = p.strip(number);
    const BFloat16* line = p.line(s, i, channel);
    if (!line) continue;
    Quad pixels[strip_windows + Taps - 1], cotangents[strip_windows] = {};
    p.load(pixels, line, s, j);
    p.for_results(s, channel, [&](int k, const BFloat16* at) { cotangents[k] = Quad::load(at); });
#pragma unroll
    for (int k = 0; k < strip_windows * quad; ++k) {
#pragma unroll
      for (int t = 0; t < Taps; ++t)
        sums[t][k % quad] += cotangents[k / quad][k % quad] * pixels[k / quad + t][k % quad];
    }
  }
#pragma unroll
  for (int t = 0; t < Taps; ++t)
    sums[t].store(parts + (Index{part} * runs.value() * Taps + tap + t) * p.channels + channel);
}

/// Calls `f.operator()<Taps>()`.
template <class F>
void with_taps(const Axis& across, const F& f) {
  const bool slides = across.stride == 1 && across.dilation == 1;
  if (slides && across.taps % 7 == 0) return f.template operator()<7>();
  if (slides && across.taps % 3 == 0) return f.template operator()<3>();
  f.template operator()<1>();
}

}  // namespace

void correlate_depthwise(Stream stream, const Correlation& c) {
  const Strips p(c);
  const Tensor filters = c.filters.transposed(0, 4).copy(c.filters.options(DType::fp32));
  with_taps(p.across, [&]<int Taps>() {
    launch(correlate_strips<Taps>, per_item(p.count() * p.threads_across_channels(), strip_threads), stream, p,
           filters.data<float>(), c.bias.data<BFloat16>());
  });
}

Tensor filter_gradient_depthwise(Stream stream, const Correlation& c) {
  const Strips p(c);
  const Buffer gradient = empty({1, 1, p.down.taps, p.across.taps, p.channels}, c.source.options(DType::fp32));
  with_taps(p.across, [&]<int Taps>() {
    // As many parts as run at once, since each costs a pass over the gradient.
    const Index runs = p.down.taps * p.across.taps / Taps, threads = runs * p.threads_across_channels();
    const Index resident = Index{sm_count()} * strip_blocks * strip_threads;
    const Index share = ceil_div(p.count(), std::max<Index>(resident / threads, 1)), count = ceil_div(p.count(), share);
    const PartialSums parts(gradient, {count, gradient.numel()});
    launch(sum_strips<Taps>, per_item(count * threads, strip_threads), stream, p, Divisor(runs),
           static_cast<int>(share), parts.data());
    parts.add_up(stream);
  });
  return gradient.transposed(0, 4);
}

}  // namespace pb::cuda::conv
