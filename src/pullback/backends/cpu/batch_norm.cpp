#include <pullback/backends/channel_norm.h>
#include <pullback/backends/channels_last.h>
#include <pullback/backends/cpu/eigen.h>

#include <cmath>

namespace pb::ops {
namespace {

template <class T>
class PlaneKernels {
 public:
  explicit PlaneKernels(const detail::ChannelNorm& norm) : n_(norm), planes_(norm.planes) {}

  void find_moments() const {
    const Index members = planes_.across_batch ? planes_.batch : planes_.width;
    cpu::parallel_for(planes_.sets(), cpu::row_grain(planes_.set_size()), [&](Index begin, Index end) {
      for (Index set = begin; set < end; ++set) {
        const auto average = [&](const auto& terms) {
          double total = 0;
          for (Index i = 0; i < members; ++i)
            total += sum_of(terms(plane(n_.x, planes_.across_batch ? i * planes_.groups + set : set * members + i)));
          return static_cast<T>(total / static_cast<double>(planes_.set_size()));
        };
        const T center = mean_[set] = average([](const auto& x) { return x; });
        variance_[set] = average([center](const auto& x) { return (x - center).square(); });
      }
    });
  }

  void normalize() const {
    const Buffer y = n_.y;
    const T* bias = n_.bias.data<T>();
    for_each_plane([&](Index p, T center, T scale, T weight) {
      plane_to_fill(y, p) = (plane(n_.x, p) - center) * (scale * weight) + (bias ? bias[planes_.channel(p)] : T{0});
    });
  }

  Tensor plane_sums() const {
    Buffer sums = empty({2, planes_.batch, n_.x.size(1)}, n_.x.options());
    T* to = sums.data<T>();
    for_each_plane([&](Index p, T center, T scale, T /*weight*/) {
      to[p] = static_cast<T>(sum_of(plane(n_.y.grad, p)));
      to[planes_.count() + p] = scale * static_cast<T>(sum_of(plane(n_.y.grad, p) * (plane(n_.x, p) - center)));
    });
    return sums;
  }

  void input_gradient(const Tensor& pooled) const {
    const T* sums = pooled.data<T>();
    for_each_plane([&](Index p, T center, T scale, T weight) {
      auto dx = plane_to_fill(n_.x.grad, p);
      dx = plane(n_.y.grad, p) * (scale * weight);
      if (sums == nullptr) return;
      const T share = scale / static_cast<T>(planes_.set_size()), *of_set = sums + planes_.set(p);
      dx -= (plane(n_.x, p) - center) * (of_set[planes_.sets()] * scale * share) + of_set[0] * share;
    });
  }

 private:
  Eigen::Map<const cpu::RowArray<T>> plane(const Tensor& all, Index p) const {
    return {all.data<T>() + p * planes_.size, planes_.size};
  }
  Eigen::Map<cpu::RowArray<T>> plane_to_fill(const Buffer& all, Index p) const {
    return {all.data<T>() + p * planes_.size, planes_.size};
  }

  /// Short pieces are summed in T, and their sums in fp64, so that the error does not grow with the length.
  static double sum_of(const auto& terms) {
    constexpr Index piece = 1024;
    double total = 0;
    for (Index i = 0; i < terms.size(); i += piece) total += terms.segment(i, std::min(piece, terms.size() - i)).sum();
    return total;
  }

  /// Calls `body(plane, its mean, 1 / sqrt(its variance + eps), its weight)`.
  void for_each_plane(const auto& body) const {
    const T* weight = n_.weight.data<T>();
    cpu::parallel_for(planes_.count(), cpu::row_grain(planes_.size), [&](Index begin, Index end) {
      for (Index p = begin; p < end; ++p) {
        const Index set = planes_.set(p);
        body(p, mean_[set], 1 / std::sqrt(variance_[set] + static_cast<T>(n_.eps)),
             weight ? weight[planes_.channel(p)] : T{1});
      }
    });
  }

  const detail::ChannelNorm& n_;
  detail::Planes planes_;
  T *mean_ = n_.mean.data<T>(), *variance_ = n_.variance.data<T>();
};

void normalize_channels(const detail::ChannelNorm& norm) {
  cpu::with_real(norm.x.dtype(), [&]<class T>() { norm.forward(PlaneKernels<T>(norm)); });
}

void differentiate_channels(const detail::ChannelNorm& norm) {
  cpu::with_real(norm.x.dtype(), [&]<class T>() { norm.backward(PlaneKernels<T>(norm)); });
}

}  // namespace

void BatchNorm::cpu() {
  detail::make_dense(x);
  normalize_channels(detail::ChannelNorm(*this));
}

void BatchNorm::cpu_vjp() {
  detail::make_dense(x);
  detail::make_dense(y.grad);
  differentiate_channels(detail::ChannelNorm(*this));
}

void GroupNorm::cpu() { normalize_channels(detail::ChannelNorm(*this)); }

void GroupNorm::cpu_vjp() { differentiate_channels(detail::ChannelNorm(*this)); }

}  // namespace pb::ops
