// x is a matrix with a row for each pixel. A thread keeps one pack of channels, so it reads their statistics once, and
// then streams its share of a block's rows.
#include <pullback/backends/channels_last.h>
#include <pullback/backends/cuda/kit/sum.h>
#include <pullback/backends/cuda/ops/batch_norm_channels_last.h>

#include <pullback/backends/cuda/launch.cuh>
#include <pullback/backends/cuda/pack.cuh>

namespace pb::cuda {
namespace {

constexpr int row_threads = 256, rows_in_flight = 4;

/// What all three kernels read. A block of `width` x `depth` threads takes a strip of a piece of the rows.
template <class T>
struct PixelRows {
  const T *x, *weight;
  const float *mean, *variance;
  float eps;
  Index rows, channels;
  Index packs = channels / pack_size<T>, strips = ceil_div(packs, 32);
  int width = static_cast<int>(ceil_div(packs, strips)), depth = row_threads / width;
  /// Six blocks for each multiprocessor make whole waves of two or three. A thread sums at most 1,024 rows.
  Index piece = std::min<Index>(round_up(ceil_div(rows * strips, 6 * sm_count()), depth* rows_in_flight), 1024 * depth);
  Index pieces = ceil_div(rows, piece);

  Grid grid() const { return {pieces * strips, row_threads}; }
};

/// This thread's channels, from `channel`, and its rows: `first`, `first + depth` and so on, below `last`.
template <class T>
struct Column {
  static constexpr int N = pack_size<T>;

  __device__ explicit Column(const PixelRows<T>& p)
      : level(static_cast<int>(threadIdx.x) / p.width),
        piece(blockIdx.x / p.strips),
        channel((blockIdx.x % p.strips * p.width + threadIdx.x % p.width) * N),
        live(level < p.depth && channel < p.channels),
        first(piece * p.piece + level),
        last(live ? std::min((piece + 1) * p.piece, p.rows) : 0) {}

  __device__ float scale(const PixelRows<T>& p, int i) const { return 1 / sqrtf(p.variance[channel + i] + p.eps); }
  __device__ float weight(const PixelRows<T>& p, int i) const {
    return p.weight ? convert<float>(p.weight[channel + i]) : 1;
  }

  /// Calls `f(offset, pack of a, pack of b)` for each row. A null tensor reads as zeros.
  template <class F>
  __device__ void for_rows(const PixelRows<T>& p, const T* a, const T* b, const F& f) const {
    const Index step = p.depth * p.channels, end = last * p.channels;
    for (Index at = first * p.channels + channel; at < end; at += rows_in_flight * step) {
      Pack<T> of_a[rows_in_flight] = {}, of_b[rows_in_flight] = {};
#pragma unroll
      for (int k = 0; k < rows_in_flight; ++k) {
        if (a && at + k * step < end) of_a[k] = Pack<T>::load(a + at + k * step);
        if (b && at + k * step < end) of_b[k] = Pack<T>::load(b + at + k * step);
      }
#pragma unroll
      for (int k = 0; k < rows_in_flight; ++k) {
        if (at + k * step < end) f(at + k * step, of_a[k], of_b[k]);
      }
    }
  }

  int level;
  Index piece, channel;
  bool live;
  Index first, last;
};

template <class T, int N = pack_size<T>>
__global__ void __launch_bounds__(row_threads, 2) normalize_rows(PixelRows<T> p, const T* bias, T* y) {
  const Column<T> own(p);
  if (!own.live) return;
  float center[N], gain[N], shift[N];
#pragma unroll
  for (int i = 0; i < N; ++i) {
    center[i] = p.mean[own.channel + i];
    gain[i] = own.scale(p, i) * own.weight(p, i);
    shift[i] = bias ? convert<float>(bias[own.channel + i]) : 0;
  }
  own.for_rows(p, p.x, nullptr, [&](Index at, const Pack<T>& x, const Pack<T>& /*zeros*/) {
    store_whole(y + at, make_pack<T, N>([&](int i) { return (x[i] - center[i]) * gain[i] + shift[i]; }));
  });
}

/// `sums` is [2, pieces, channels].
template <class T, int N = pack_size<T>>
__global__ void __launch_bounds__(row_threads, 2) sum_rows(PixelRows<T> p, const T* dy, float* sums) {
  __shared__ float of_thread[2 * N][row_threads + 1];
  const Column<T> own(p);
  float center[N], plain[N] = {}, weighted[N] = {};
#pragma unroll
  for (int i = 0; i < N; ++i) center[i] = own.live ? p.mean[own.channel + i] : 0;
  own.for_rows(p, p.x, dy, [&](Index /*at*/, const Pack<T>& x, const Pack<T>& g) {
#pragma unroll
    for (int i = 0; i < N; ++i) plain[i] += g[i], weighted[i] += g[i] * (x[i] - center[i]);
  });
#pragma unroll
  for (int i = 0; i < N; ++i) of_thread[i][threadIdx.x] = plain[i], of_thread[N + i][threadIdx.x] = weighted[i];
  __syncthreads();
  if (!own.live) return;
  // The threads of a column share out its 2 N sums.
  for (int k = own.level; k < 2 * N; k += p.depth) {
    float total = 0;
    for (int level = 0; level < p.depth; ++level) total += of_thread[k][level * p.width + threadIdx.x % p.width];
    sums[(k / N * p.pieces + own.piece) * p.channels + own.channel + k % N] =
        k < N ? total : total * own.scale(p, k - N);
  }
}

template <class T, int N = pack_size<T>>
__global__ void __launch_bounds__(row_threads, 2)
    differentiate_rows(PixelRows<T> p, const T* dy, const float* pooled, T* dx) {
  const Column<T> own(p);
  if (!own.live) return;
  float center[N], gain[N], shift[N], tilt[N];
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float scale = own.scale(p, i), share = scale / static_cast<float>(p.rows);
    center[i] = p.mean[own.channel + i];
    gain[i] = scale * own.weight(p, i);
    shift[i] = pooled ? pooled[own.channel + i] * share : 0;
    tilt[i] = pooled ? pooled[p.channels + own.channel + i] * scale * share : 0;
  }
  own.for_rows(p, pooled ? p.x : nullptr, dy, [&](Index at, const Pack<T>& x, const Pack<T>& g) {
    store_whole(dx + at,
                make_pack<T, N>([&](int i) { return g[i] * gain[i] - ((x[i] - center[i]) * tilt[i] + shift[i]); }));
  });
}

struct RowKernels {
  Stream stream;
  const pb::detail::ChannelNorm& n;
  Index rows = n.planes.set_size(), channels = n.planes.groups;

  /// Calls `f.operator()<T>(rows)`.
  template <class F>
  void with_rows(const F& f) const {
    with_float(n.x.dtype(), [&]<class T>() {
      f.template operator()<T>(PixelRows<T>{n.x.data<T>(), n.weight.data<T>(), n.mean.data<float>(),
                                            n.variance.data<float>(), static_cast<float>(n.eps), rows, channels});
    });
  }

  void find_moments() const {
    moments_into(stream, n.mean, n.variance, n.x, ops::Reduction({rows, channels}, {0}), static_cast<double>(rows));
  }

  void normalize() const {
    with_rows([&]<class T>(const PixelRows<T>& p) {
      launch(normalize_rows<T>, p.grid(), stream, p, n.bias.data<T>(), Buffer(n.y).data<T>());
    });
  }

  Tensor plane_sums() const {
    Buffer sums;
    with_rows([&]<class T>(const PixelRows<T>& p) {
      sums = empty({2, p.pieces, channels}, n.x.options(DType::fp32));
      launch(sum_rows<T>, p.grid(), stream, p, n.y.grad.data<T>(), sums.data<float>());
    });
    return sums;
  }

  void input_gradient(const Tensor& pooled) const {
    with_rows([&]<class T>(const PixelRows<T>& p) {
      launch(differentiate_rows<T>, p.grid(), stream, p, n.y.grad.data<T>(), pooled.data<float>(), n.x.grad.data<T>());
    });
  }
};

}  // namespace

bool takes_channels_last(const ops::BatchNorm& op) {
  return op.x.numel() > 0 && op.x.size(1) * size_of(op.x.dtype()) % 16 == 0 && pb::detail::is_channels_last(op.x);
}

void batch_norm_channels_last(Stream stream, ops::BatchNorm& op) {
  op.y = pb::detail::laid_channels_last(op.y);
  const pb::detail::ChannelNorm norm(op);
  norm.forward(RowKernels{stream, norm});
}

void batch_norm_channels_last_vjp(Stream stream, ops::BatchNorm& op) {
  op.y.grad = pb::detail::channels_last(op.y.grad);
  if (op.x.wants_grad()) op.x.grad = pb::detail::laid_channels_last(op.x.grad);
  const pb::detail::ChannelNorm norm(op);
  norm.backward(RowKernels{stream, norm});
}

}  // namespace pb::cuda
