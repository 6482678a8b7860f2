#include <pullback/backends/cpu/parallel.h>
#include <pullback/ops/random.h>

namespace pb::ops {
namespace {

/// y[i] = f(i, the block of bits that i falls in, i's word in it)
template <class T, class F>
void generate(const Buffer& y, const Tensor& key, const F& f) {
  const auto seed = static_cast<std::uint64_t>(key.data<Index>()[0]),
             draw = static_cast<std::uint64_t>(key.data<Index>()[1]);
  T* out = y.data<T>();
  const Index count = y.numel();
  cpu::parallel_for(ceil_div(count, 4), 2048, [&](Index begin, Index end) {
    for (Index block = begin; block < end; ++block) {
      const RandomBits bits = philox(seed, draw, static_cast<std::uint64_t>(block));
      for (int word = 0; word < 4 && 4 * block + word < count; ++word)
        out[4 * block + word] = f(4 * block + word, bits, word);
    }
  });
}

template <class Distribution>
void sample(const Buffer& y, const Tensor& key, Distribution distribution) {
  with_type<double, float>(y.dtype(), [&]<class T>() {
    generate<T>(y, key, [&](Index /*i*/, const RandomBits& bits, int word) { return distribution(bits, word); });
  });
}

}  // namespace

void Uniform::cpu() { sample(y, key, distribution::Uniform{low, high}); }
void Normal::cpu() { sample(y, key, distribution::Normal{mean, deviation}); }

void Dropout::cpu() {
  with_type<double, float>(y.dtype(), [&]<class T>() {
    generate<T>(y, key,
                [in = x.data<T>(), limit = static_cast<float>(p), gain = static_cast<T>(scale())](
                    Index i, const RandomBits& bits, int word) {
                  return unit_interval(bits.word[word]) < limit ? T{0} : in[i] * gain;
                });
  });
}

}  // namespace pb::ops
