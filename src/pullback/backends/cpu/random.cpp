#include <pullback/backends/cpu/parallel.h>
#include <pullback/ops/random.h>

namespace pb::ops {
namespace {

/// A function from the number of a block to its bits.
auto blocks_of(const Tensor& key) {
  const auto seed = static_cast<std::uint64_t>(key.data<Index>()[0]),
             draw = static_cast<std::uint64_t>(key.data<Index>()[1]);
  return [=](Index block) { return philox(seed, draw, static_cast<std::uint64_t>(block)); };
}

/// y[i] = f(i, the block of bits that i falls in, i's word in it)
template <class T, class F>
void generate(const Buffer& y, const Tensor& key, const F& f) {
  const auto bits_of = blocks_of(key);
  T* out = y.data<T>();
  const Index count = y.numel();
  cpu::parallel_for(ceil_div(count, 4), 2048, [&](Index begin, Index end) {
    for (Index block = begin; block < end; ++block) {
      const RandomBits bits = bits_of(block);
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

void Randint::cpu() {
  const auto bits_of = blocks_of(key);
  Index* out = y.data<Index>();
  cpu::parallel_for(y.numel(), 2048, [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) out[i] = distribution::integer(bits_of(i), low, high);
  });
}

void Categorical::cpu() {
  const auto bits_of = blocks_of(key);
  const Index classes = logits.cols();
  cpu::parallel_for(ids.numel(), ceil_div(2048, classes), [&](Index begin, Index end) {
    for (Index r = begin; r < end; ++r) {
      const auto row = logits.row(r);
      double greatest = -HUGE_VAL, best = -HUGE_VAL;
      for (const double logit : row) greatest = std::max(greatest, std::isnan(logit) ? HUGE_VAL : logit);
      require(std::isfinite(greatest), "row ", r, " of the ", ids.numel(),
              " in logits holds NaN or +inf, or only -inf");
      for (Index k = 0; k < classes; ++k) {
        const double score = row[k] - greatest + distribution::gumbel(bits_of(r * classes + k));
        if (score <= best) continue;
        best = score;
        ids.data<Index>()[r] = k;
      }
    }
  });
}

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
