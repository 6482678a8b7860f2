#include <pullback/ops/random.h>

#include <pullback/backends/cuda/kit/team.cuh>
#include <pullback/backends/cuda/pack.cuh>

namespace pb::ops {
namespace {

template <class T>
struct Drop {
  const T* x;
  float p, scale;
  __device__ float operator()(const RandomBits& bits, int word, Index i) const {
    return unit_interval(bits.word[word]) < p ? 0.0F : x[i] * scale;
  }
};

template <class Distribution>
struct Draws {
  Distribution distribution;
  __device__ float operator()(const RandomBits& bits, int word, Index /*i*/) const { return distribution(bits, word); }
};

/// A thread makes one Philox block, and so four neighbouring elements.
template <class T, class F>
__global__ void generate(T* y, Index count, const Index* key, F f) {
  const Index block = cuda::thread_index(), first = 4 * block;
  if (first >= count) return;
  const RandomBits bits = philox(key[0], key[1], block);
  const auto values =
      cuda::make_pack<T, 4>([&](int word) { return first + word < count ? f(bits, word, first + word) : 0; });
  if (first + 4 <= count) return values.store(y + first);
#pragma unroll
  for (int word = 0; word < 3; ++word) {
    if (first + word < count) y[first + word] = convert<T>(values[word]);
  }
}

template <class T, class F>
void launch_generate(Stream stream, const Buffer& y, const Tensor& key, F f) {
  cuda::launch(generate<T, F>, cuda::per_item(ceil_div(y.numel(), 4)), stream, y.data<T>(), y.numel(),
               key.data<Index>(), f);
}

template <class Distribution>
void sample(Stream stream, const Buffer& y, const Tensor& key, Distribution distribution) {
  cuda::with_float(y.dtype(),
                   [&]<class T>() { launch_generate<T>(stream, y, key, Draws<Distribution>{distribution}); });
}

__global__ void draw_integers(Index* y, Index count, const Index* key, Index low, Index high) {
  const Index i = cuda::thread_index();
  if (i < count) y[i] = distribution::integer(philox(key[0], key[1], i), low, high);
}

struct Candidate {
  double score;
  Index id;

  __device__ static Candidate better(Candidate a, Candidate b) {
    return a.score > b.score || (a.score == b.score && a.id < b.id) ? a : b;
  }
};

/// A team takes a row. The greatest logit is subtracted first, so that large ones do not swallow the noise.
template <class T>
__global__ void __launch_bounds__(256) draw_classes(const T* logits, const Index* key, Index* ids, Index rows,
                                                    Index classes, cuda::Team team, cuda::Fault bad_row) {
  const Index row = team.index(), first = row * classes, length = row < rows ? classes : 0;
  float greatest = -INFINITY;
  for (Index k = team.rank(); k < length; k += team.size) {
    const float logit = logits[first + k];
    greatest = fmaxf(greatest, isnan(logit) ? INFINITY : logit);
  }
  greatest = team.reduce(greatest, [](float a, float b) { return fmaxf(a, b); });

  const bool sound = isfinite(greatest);
  Candidate best{-INFINITY, 0};
  for (Index k = team.rank(); sound && k < length; k += team.size) {
    const double logit = static_cast<float>(logits[first + k]);
    best = Candidate::better(best, {logit - greatest + distribution::gumbel(philox(key[0], key[1], first + k)), k});
  }
  best = team.reduce(best, [](Candidate a, Candidate b) { return Candidate::better(a, b); });
  if (row >= rows || team.rank() > 0) return;
  if (!sound) bad_row.report(row, rows);
  ids[row] = best.id;
}

}  // namespace

void Uniform::cuda(Stream stream) { sample(stream, y, key, distribution::Uniform{low, high}); }
void Normal::cuda(Stream stream) { sample(stream, y, key, distribution::Normal{mean, deviation}); }

void Randint::cuda(Stream stream) {
  cuda::launch(draw_integers, cuda::per_item(y.numel()), stream, y.data<Index>(), y.numel(), key.data<Index>(), low,
               high);
}

void Categorical::cuda(Stream stream) {
  const auto team = cuda::Team::for_row(logits.cols(), 1, 256);
  cuda::with_float(logits.dtype(), [&]<class T>() {
    cuda::launch(draw_classes<T>, team.grid(ids.numel()), stream, logits.data<T>(), key.data<Index>(),
                 ids.data<Index>(), ids.numel(), logits.cols(), team,
                 cuda::fault("categorical: row {0} of the {1} in logits holds NaN or +inf, or only -inf"));
  });
}

void Dropout::cuda(Stream stream) {
  cuda::with_float(x.dtype(), [&]<class T>() {
    launch_generate<T>(stream, y, key, Drop<T>{x.data<T>(), static_cast<float>(p), static_cast<float>(scale())});
  });
}

}  // namespace pb::ops
