// A thread makes one Philox block, and so four neighbouring elements.
#include <pullback/ops/random.h>

#include <pullback/backends/cuda/launch.cuh>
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

}  // namespace

void Uniform::cuda(Stream stream) { sample(stream, y, key, distribution::Uniform{low, high}); }
void Normal::cuda(Stream stream) { sample(stream, y, key, distribution::Normal{mean, deviation}); }

void Dropout::cuda(Stream stream) {
  cuda::with_float(x.dtype(), [&]<class T>() {
    launch_generate<T>(stream, y, key, Drop<T>{x.data<T>(), static_cast<float>(p), static_cast<float>(scale())});
  });
}

}  // namespace pb::ops
