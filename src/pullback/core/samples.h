// An op's samples: all the test code it needs. check/ turns them into gradchecks, parity runs and benchmarks.
#pragma once

#include <pullback/core/tensor.h>

#include <deque>
#include <optional>

namespace pb {

/// Fills the inputs for which N(0, 1) will not do. Unless told otherwise, integers are 0 and booleans random.
class Draw {
 public:
  virtual ~Draw() = default;
  /// A size of the sample, such as "V"; for a group such as "N=2x3", the product.
  virtual Index size(std::string_view name) const = 0;
  /// Whether the sample has this optional input. Filling one that it lacks does nothing.
  virtual bool has(std::string_view input) const = 0;
  virtual void normal(std::string_view input, double mean, double deviation) = 0;
  virtual void uniform(std::string_view input, double low, double high) = 0;
  /// Whole numbers from `low` to `high` - 1.
  virtual void integers(std::string_view input, Index low, Index high) = 0;
  /// Replaces each element by `f(row-major index, value so far)`.
  virtual void map(std::string_view input, const std::function<double(Index, double)>& f) = 0;

  void values(std::string_view input, const std::vector<double>& all) {
    map(input, [&](Index i, double /*value*/) { return all.at(static_cast<std::size_t>(i)); });
  }
};

using Filler = std::function<void(Draw&)>;

/// Judges one result in place of the usual error measure. `name` is "out.y" or "grad.x", and all tensors are on the
/// CPU. Returns what is wrong, or nothing.
using Comparison = std::function<std::optional<std::string>(std::string_view name, const Tensor& got,
                                                            const Tensor& expected, const NamedTensors& inputs)>;

/// Says which positions are padding: a bool tensor over the leading axes of the fields that have some, or no tensor if
/// this call has none. It gets what a `Comparison` gets as `inputs`.
using PaddingFinder = std::function<Tensor(const NamedTensors& inputs)>;

/// The work of a benchmark, for its share of the roofline.
struct Work {
  double flop = 0;
  double bytes = 0;  ///< 0: count each input, output, cotangent and gradient once.
};

/// One call of an op. `spec` is a list of words:
///   D=7  N=2x3  N=     the size of an axis; the sizes of a group of axes; a group of none
///   x=3x1  parts=2x3,2x5   the shape of an input, or those of a list, where the pattern does not give them
///   +bias              an optional input that is present (as is one whose shape is given)
///   eps=0.1  causal=true  style=half  axes=0,2    an attribute
struct Sample {
  enum class Kind : std::uint8_t { test, large, refused, bench };
  struct Elementwise {
    double rtol = 0, atol = 0;
  };

  Kind kind = Kind::test;
  std::string spec;
  Filler filler;
  std::string label;  ///< A benchmark's case name, or the words that a refusal's message must contain.
  std::optional<Elementwise> elementwise_bound;
  std::map<DType, double> tolerances;
  std::string no_gradcheck_reason;
  std::map<std::string, double, std::less<>> scales;
  Work forward_work, backward_work;
  bool times_forward = false;

  /// Every element must be within atol + rtol |reference| of the reference, rounded to the dtype under test.
  Sample& elementwise(double rtol, double atol) { return elementwise_bound = {rtol, atol}, *this; }
  Sample& exact() { return elementwise(0, 0); }
  /// The relative L2 error that the op's specification allows in `dtype`, where that is not the default.
  Sample& tolerance(DType dtype, double bound) { return tolerances[dtype] = bound, *this; }
  /// For values that finite differences cannot resolve, such as infinities.
  Sample& no_gradcheck(std::string reason) { return no_gradcheck_reason = std::move(reason), *this; }
  /// The result `name` ("grad.q") vanishes by cancellation; judge it against terms of this root-mean-square size.
  Sample& cancels(const std::string& name, double term_size) { return scales[name] = term_size, *this; }
  Sample& work(Work forward, Work backward) { return forward_work = forward, backward_work = backward, *this; }
  /// A benchmark reports "fwd+bwd"; this adds "fwd".
  Sample& with_forward() { return times_forward = true, *this; }
};

struct Samples {
  std::deque<Sample> all;
  Filler common_filler;
  Comparison comparison;
  std::vector<std::string> padded_fields;
  PaddingFinder find_padding;
  std::string no_gradcheck_reason;

  /// Small enough for finite differences in fp64.
  Sample& test(std::string spec, Filler filler = {}) {
    return add(Sample::Kind::test, std::move(spec), std::move(filler));
  }
  /// Too big for the everyday suite, but not for a single fp64 run. Only checked on a GPU.
  Sample& large(std::string spec, Filler filler = {}) {
    return add(Sample::Kind::large, std::move(spec), std::move(filler));
  }
  /// A call that must throw, by the next synchronisation, with `words` in its message.
  void refuses(std::string spec, std::string words, Filler filler = {}) {
    add(Sample::Kind::refused, std::move(spec), std::move(filler)).label = std::move(words);
  }
  Sample& bench(std::string name, std::string spec, Filler filler = {}) {
    Sample& sample = add(Sample::Kind::bench, std::move(spec), std::move(filler));
    sample.label = std::move(name);
    return sample;
  }

  /// Runs for every sample, before the sample's own filler.
  void fill(Filler filler) { common_filler = std::move(filler); }
  void compare_with(Comparison custom) { comparison = std::move(custom); }
  /// These inputs, and the cotangents of these outputs, have padding. The checker fills it with NaN.
  void padding(std::vector<std::string> fields, PaddingFinder find) {
    padded_fields = std::move(fields), find_padding = std::move(find);
  }
  /// The whole op cannot be gradchecked; `check` prints the reason.
  void no_gradcheck(std::string reason) { no_gradcheck_reason = std::move(reason); }

 private:
  Sample& add(Sample::Kind kind, std::string spec, Filler filler) {
    Sample& sample = all.emplace_back();
    sample.kind = kind;
    sample.spec = std::move(spec);
    sample.filler = std::move(filler);
    return sample;
  }
};

}  // namespace pb
