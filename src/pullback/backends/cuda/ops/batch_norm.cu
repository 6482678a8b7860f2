// A team takes a piece of one plane, so it reads the plane's statistics once and then streams packs. Planes of one
// element, as in a batch of vectors, get one thread each, and neighbouring threads still read neighbouring addresses.
#include <pullback/backends/channel_norm.h>
#include <pullback/backends/channels_last.h>
#include <pullback/backends/cuda/kit/sum.h>
#include <pullback/backends/cuda/ops/batch_norm_channels_last.h>

#include <pullback/backends/cuda/kit/team.cuh>

namespace pb::ops {
namespace {

using namespace cuda;

constexpr Index packs_per_thread = 8;

/// What all three kernels read.
template <class T>
struct Pieces {
  detail::Planes planes;
  const T *x, *weight;
  const float *mean, *variance;
  float eps;
  Index packs;  ///< In a plane.
  Team team = Team::for_row(packs, packs_per_thread, 256);
  Index per_plane = std::max<Index>(ceil_div(packs, team.size* packs_per_thread), 1);

  Grid grid() const { return team.grid(planes.count() * per_plane); }
};

/// This thread's share of a piece: the packs `first`, `first + team.size` and so on, below `last`.
struct Share {
  template <class T>
  __device__ explicit Share(const Pieces<T>& p) : plane(p.team.index() / p.per_plane), live(plane < p.planes.count()) {
    if (!live) return;
    const Index length = p.team.size * packs_per_thread, start = p.team.index() % p.per_plane * length;
    first = plane * p.packs + start + p.team.rank();
    last = plane * p.packs + std::min(start + length, p.packs);
    set = p.planes.set(plane);
    center = p.mean[set];
    scale = 1 / sqrtf(p.variance[set] + p.eps);
    if (p.weight) weight = convert<float>(p.weight[p.planes.channel(plane)]);
  }

  Index plane;
  bool live;
  Index first = 0, last = 0, set = 0;
  float center = 0, scale = 0, weight = 1;
};

template <class T, int N>
__global__ void normalize_planes(Pieces<T> p, const T* bias, T* __restrict__ y) {
  const Share s(p);
  if (!s.live) return;
  const float gain = s.scale * s.weight, shift = bias ? convert<float>(bias[p.planes.channel(s.plane)]) : 0;
  for (Index pack = s.first; pack < s.last; pack += p.team.size) {
    const auto x = Pack<T, N>::load(p.x + pack * N);
    make_pack<T, N>([&](int i) { return (convert<float>(x[i]) - s.center) * gain + shift; }).store(y + pack * N);
  }
}

/// `sums` is [2, planes, pieces of a plane].
template <class T, int N>
__global__ void sum_planes(Pieces<T> p, const T* dy, float* sums) {
  const Share s(p);
  Sums<2> totals{};
  for (Index pack = s.first; pack < s.last; pack += p.team.size) {
    const auto x = Pack<T, N>::load(p.x + pack * N), g = Pack<T, N>::load(dy + pack * N);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      totals.of[0] += convert<float>(g[i]);
      totals.of[1] += convert<float>(g[i]) * (convert<float>(x[i]) - s.center);
    }
  }
  totals = totals.over(p.team);
  if (!s.live || p.team.rank() > 0) return;
  sums[p.team.index()] = totals.of[0];
  sums[p.planes.count() * p.per_plane + p.team.index()] = totals.of[1] * s.scale;
}

template <class T, int N>
__global__ void differentiate_planes(Pieces<T> p, const T* dy, const float* pooled, T* __restrict__ dx) {
  const Share s(p);
  if (!s.live) return;
  const float gain = s.scale * s.weight, share = s.scale / static_cast<float>(p.planes.set_size());
  const float shift = pooled ? pooled[s.set] * share : 0;
  const float tilt = pooled ? pooled[p.planes.sets() + s.set] * s.scale * share : 0;
  for (Index pack = s.first; pack < s.last; pack += p.team.size) {
    const auto g = Pack<T, N>::load(dy + pack * N);
    const auto x = pooled ? Pack<T, N>::load(p.x + pack * N) : Pack<T, N>{};
    make_pack<T, N>([&](int i) {
      return convert<float>(g[i]) * gain - ((convert<float>(x[i]) - s.center) * tilt + shift);
    }).store(dx + pack * N);
  }
}

struct PlaneKernels {
  Stream stream;
  const detail::ChannelNorm& n;

  /// Calls `f.operator()<T, N>(pieces)`.
  template <class F>
  void with_pieces(const F& f) const {
    with_row_packs(n.x.dtype(), n.planes.size, [&]<class T, int N>() {
      f.template operator()<T, N>(Pieces<T>{n.planes, n.x.data<T>(), n.weight.data<T>(), n.mean.data<float>(),
                                            n.variance.data<float>(), static_cast<float>(n.eps), n.planes.size / N});
    });
  }

  void find_moments() const {
    const detail::Planes& p = n.planes;
    const auto count = static_cast<double>(p.set_size());
    if (!p.across_batch) {
      moments_into(stream, n.mean, n.variance, n.x, Reduction({p.sets(), p.set_size()}, {1}), count);
    } else if (p.size == 1) {
      moments_into(stream, n.mean, n.variance, n.x, Reduction({p.batch, p.groups}, {0}), count);
    } else {
      moments_into(stream, n.mean, n.variance, n.x, Reduction({p.groups, p.size}, {1}), count, p.batch);
    }
  }

  void normalize() const {
    with_pieces([&]<class T, int N>(const Pieces<T>& p) {
      launch(normalize_planes<T, N>, p.grid(), stream, p, n.bias.data<T>(), Buffer(n.y).data<T>());
    });
  }

  Tensor plane_sums() const {
    Buffer sums;
    with_pieces([&]<class T, int N>(const Pieces<T>& p) {
      sums = empty({2, n.planes.batch, n.x.size(1), p.per_plane}, n.x.options(DType::fp32));
      launch(sum_planes<T, N>, p.grid(), stream, p, n.y.grad.data<T>(), sums.data<float>());
    });
    return sums.size(-1) > 1 ? sum(sums, -1) : static_cast<Tensor>(sums);
  }

  void input_gradient(const Tensor& pooled) const {
    with_pieces([&]<class T, int N>(const Pieces<T>& p) {
      launch(differentiate_planes<T, N>, p.grid(), stream, p, n.y.grad.data<T>(), pooled.data<float>(),
             n.x.grad.data<T>());
    });
  }
};

void normalize_channels(Stream stream, const detail::ChannelNorm& norm) { norm.forward(PlaneKernels{stream, norm}); }

void differentiate_channels(Stream stream, const detail::ChannelNorm& norm) {
  norm.backward(PlaneKernels{stream, norm});
}

}  // namespace

void BatchNorm::cuda(Stream stream) {
  if (takes_channels_last(*this)) return batch_norm_channels_last(stream, *this);
  detail::make_dense(x);
  normalize_channels(stream, detail::ChannelNorm(*this));
}

void BatchNorm::cuda_vjp(Stream stream) {
  if (takes_channels_last(*this)) return batch_norm_channels_last_vjp(stream, *this);
  detail::make_dense(x);
  detail::make_dense(y.grad);
  differentiate_channels(stream, detail::ChannelNorm(*this));
}

void GroupNorm::cuda(Stream stream) { normalize_channels(stream, detail::ChannelNorm(*this)); }

void GroupNorm::cuda_vjp(Stream stream) { differentiate_channels(stream, detail::ChannelNorm(*this)); }

}  // namespace pb::ops
