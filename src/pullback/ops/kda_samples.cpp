// The samples of `kda`: packings, lengths at the edges of chunks, and extreme decays and keys.
#include <pullback/ops/detail/samples.h>
#include <pullback/ops/kda.h>

#include <cmath>
#include <random>

namespace pb::ops {
namespace {

using detail::offsets;

/// The usual head sizes, which fill the tiles of the tensor cores.
constexpr std::array<const char*, 3> tuned_heads{"K=64 V=64", "K=128 V=128", "K=128 K_or_1=1 V=128"};

/// q and k have a length near 1, and a state lasts for some tens of tokens.
void usual_inputs(Draw& draw) {
  const double bound = std::sqrt(3 / static_cast<double>(std::max<Index>(draw.size("K"), 1)));
  for (const char* input : {"q", "k"}) draw.uniform(input, -bound, bound);
  draw.uniform("g", -0.05, 0);
  draw.uniform("beta", 0, 1);
}

void normalize_heads(Draw& draw, const char* input) {
  const Index size = draw.size("K");
  std::vector<double> lengths(draw.size("B") * draw.size("T") * draw.size("H"));
  draw.map(input, [&](Index i, double x) { return lengths[i / size] += x * x, x; });
  for (double& length : lengths) length = std::sqrt(length);
  draw.map(input, [&](Index i, double x) { return x / lengths[i / size]; });
}

Filler constant_input(const char* input, double value) {
  return [=](Draw& draw) { draw.map(input, [=](Index /*i*/, double /*drawn*/) { return value; }); };
}

Filler decays(double low, double high) {
  return [=](Draw& draw) { draw.uniform("g", low, high); };
}

/// A third of the channels never forget, and now and then one of the others forgets everything.
void mixed_decays(Draw& draw) {
  const Index size = draw.size("K_or_1");
  draw.uniform("g", 0, 1);
  draw.map("g",
           [size](Index i, double unit) { return size > 1 && i % size % 3 == 0 ? 0 : -1000 * std::pow(unit, 40); });
}

/// Each step reflects the state.
void reflections(Draw& draw) {
  normalize_heads(draw, "k");
  constant_input("beta", 2)(draw);
}

/// All keys are within `spread` of one key, and each overwrites what the last wrote: the worst case for an inverse.
Filler repeated_keys(double spread) {
  return [spread](Draw& draw) {
    const Index size = draw.size("K");
    std::vector<double> key(size);
    draw.map("k", [&](Index i, double x) { return i < size ? key[i] = x : key[i % size] + spread * x; });
    normalize_heads(draw, "k");
    constant_input("g", 0)(draw);
    draw.uniform("beta", 0.97, 1);
  };
}

/// What a newly initialised layer passes: a rate for each head, and a step for each channel.
void layer_inputs(Draw& draw) {
  for (const char* input : {"q", "k"}) {
    draw.normal(input, 0, 1);
    normalize_heads(draw, input);
  }
  const Index size = draw.size("K_or_1"), channels = draw.size("HV") * size;
  std::mt19937 bits;  // NOLINT(cert-msc32-c, cert-msc51-cpp): the same layer every time
  const auto unit = [&] { return static_cast<double>(bits()) / std::mt19937::max(); };
  std::vector<double> rates(channels), steps(channels);
  for (Index c = 0; c < channels; ++c) {
    rates[c] = c % size == 0 ? 1 + 15 * unit() : rates[c - 1];
    steps[c] = std::expm1(1e-3 * std::pow(100, unit()));
  }
  draw.normal("g", 0, 1);
  draw.map("g", [&](Index i, double x) {
    return -rates[i % channels] * std::log1p(static_cast<float>(steps[i % channels]) * std::exp(static_cast<float>(x)));
  });
  draw.normal("beta", 0, 1);
  draw.map("beta", [](Index /*i*/, double x) { return 1 / (1 + std::exp(-x)); });
}

/// Decays, keys and rates at the ends of their ranges.
void add_extremes(const std::function<Sample&(Filler)>& add) {
  for (const double g : {0, -5, -20, -1000}) add(constant_input("g", g));
  add(decays(-25, -20));
  add(mixed_decays);
  add(repeated_keys(0));
  add(repeated_keys(0.05));
  add(reflections);
  add(constant_input("beta", 0));
  add(constant_input("k", 0));
}

void add_tuned(Samples& s, std::string_view heads) {
  s.test(text("B=2 T=1 N=2 H=1 HV=1 +initial_state ", heads));
  s.test(text("B=1 T=65 N=1 H=1 HV=2 +initial_state ", heads));
  s.test(text("B=1 T=24 H=1 HV=1 Offsets=6 +cu_seqlens ", heads), offsets({0, 0, 17, 17, 20, 21}));
}

/// Every length next to a tile's edge, every kind of packing and every extreme, over many chunks.
void add_large(Samples& s, std::string_view heads) {
  const auto large = [&](std::string_view spec, Filler filler = {}) -> Sample& {
    return s.large(text(spec, ' ', heads), std::move(filler));
  };
  for (const int t : {1, 15, 16, 17, 63, 64, 65, 128, 129, 1000}) {
    large(text("B=2 T=", t, " H=2 HV=", 2 + 2 * (t % 3), t % 2 ? " N=2 +initial_state" : ""));
  }
  large("B=1 T=1000 N=8 H=1 HV=2 Offsets=9 +cu_seqlens +initial_state", offsets({0, 0, 1, 65, 65, 256, 300, 811, 811}));
  large("B=1 T=322 H=2 HV=2 Offsets=5 +cu_seqlens", offsets({0, 128, 191, 321, 322}));
  add_extremes(
      [&](Filler filler) -> Sample& { return large("B=1 T=200 N=1 H=2 HV=2 +initial_state", std::move(filler)); });
  // More heads, and more chunks, than a card has processors.
  large("B=5 T=130 H=14 HV=28", layer_inputs);
  large("B=1 T=400 H=28 HV=28 Offsets=6 +cu_seqlens", offsets({0, 130, 130, 131, 300, 390}));
}

/// K of each number of panels and V of several, whose last panel is full or not.
void add_other_sizes(Samples& s) {
  s.test("B=1 T=9 N=1 H=1 HV=2 K=136 V=72 +initial_state");
  for (const char* heads :
       {" K=16 V=16", " K=8 V=256", " K=64 V=128", " K=96 V=192", " K=128 V=48", " K=144 V=80", " K=192 V=192",
        " K=208 V=136", " K=256 V=256", " K=16 K_or_1=1 V=16", " K=64 K_or_1=1 V=128", " K=96 K_or_1=1 V=192",
        " K=144 K_or_1=1 V=80", " K=256 K_or_1=1 V=256"}) {
    s.large(text("B=2 T=200 N=2 H=1 HV=2 +initial_state", heads));
    s.large(text("B=1 T=200 H=2 HV=2 Offsets=5 +cu_seqlens", heads), offsets({0, 0, 130, 131, 190}));
    s.large(text("B=1 T=70 N=1 H=1 HV=1 +initial_state", heads), constant_input("beta", 0));
  }
  s.large("B=3 T=130 H=16 HV=32 K=160 V=96", layer_inputs);
}

/// Long rows with few heads, which a GPU cuts into segments of 512 tokens. The state outlasts a segment.
void add_long_rows(Samples& s) {
  const auto lasting = [](Draw& draw) {
    draw.uniform("g", -1e-3, 0);
    draw.uniform("beta", 0, 0.1);
  };
  for (const char* heads : {" K=64 V=64", " K=128 V=128", " K=200 V=72", " K=128 K_or_1=1 V=128"}) {
    s.large(text("B=2 T=2049 N=2 H=1 HV=2 +initial_state", heads), lasting);
    s.large(text("B=1 T=5000 N=5 H=1 HV=1 Offsets=6 +cu_seqlens +initial_state", heads), [=](Draw& draw) {
      lasting(draw);
      offsets({0, 1537, 1537, 2100, 4660, 4900})(draw);
    });
  }
  add_extremes([&](Filler filler) -> Sample& {
    return s.large("B=1 T=1600 N=1 H=1 HV=1 K=64 V=64 +initial_state", std::move(filler));
  });
}

void add_refusals(Samples& s) {
  s.refuses("B=1 T=3 H=2 HV=3 K=4 V=4", "the heads of v must be a positive multiple of those of q and k");
  s.refuses("B=1 T=3 H=2 HV=0 K=4 V=4", "multiple");
  s.refuses("B=1 T=3 H=0 HV=2 K=4 V=4", "multiple");
  s.refuses("B=1 T=3 H=1 HV=1 K=257 V=4", "q and k must have 1 to 256 channels");
  s.refuses("B=1 T=3 H=1 HV=1 K=4 V=0", "v must have 1 to 256 channels");
  s.refuses("B=1 T=3 H=1 HV=1 K=4 K_or_1=2 V=4", "the decay must have the 4 channels of k, or 1");
  s.refuses("B=1 T=3 H=1 HV=1 K=4 V=4 chunk_size=128", "chunk_size must be 16, 32 or 64");
  s.refuses("B=1 T=3 H=1 HV=1 K=4 V=4 scale=1e39", "scale");
  s.refuses("B=2 T=3 N=1 H=1 HV=1 K=4 V=4 +initial_state", "initial_state must hold one state for each of the 2");
  s.refuses("B=1 T=3 N=1 H=1 HV=1 K=64 V=64 Offsets=4 +cu_seqlens +initial_state",
            "initial_state must hold one state for each of the 3");
  detail::refuse_bad_offsets(s, "T=9 H=1 HV=1 K=64 V=64");
}

/// The work is that of the chunkwise form, with chunks of 64 tokens.
Sample& add_bench(Samples& s, std::string name, int b, int t, int heads, const char* rest = "") {
  constexpr int size = 128, chunk = 64;
  const double flop = 1.0 * b * t * heads * (6 * size * size + 3 * chunk * size + chunk * chunk);
  const std::string spec = text("B=", b, " T=", t, " H=", heads, " HV=", heads, " K=", size, " V=", size, rest);
  return s.bench(std::move(name), spec, layer_inputs).work({.flop = flop}, {.flop = 2 * flop});
}

}  // namespace

void Kda::samples(Samples& s) {
  s.fill(usual_inputs);
  detail::pad_after_sequences(s, {"q", "k", "v", "g", "beta", "o"});
  s.test("B=2 T=5 H=2 HV=2 K=4 V=3");
  s.test("B=2 T=17 N=2 H=2 HV=6 K=3 V=5 +initial_state scale=0.3 chunk_size=16");
  s.test("B=2 T=17 N=2 H=2 HV=4 K=3 K_or_1=1 V=5 +initial_state");
  s.test("B=3 T=1 N=3 H=1 HV=1 K=1 V=1 +initial_state");
  s.test("B=1 T=12 N=5 H=1 HV=2 K=4 V=4 Offsets=6 +cu_seqlens +initial_state", offsets({0, 0, 5, 5, 9, 10}));
  s.test("B=1 T=140 H=1 HV=1 K=5 V=2 Offsets=4 +cu_seqlens chunk_size=32", offsets({0, 70, 139, 140}));
  s.test("B=1 T=3 H=1 HV=1 K=64 V=64 Offsets=1 +cu_seqlens").exact();
  s.test("B=2 T=0 N=2 H=1 HV=1 K=64 V=64 +initial_state").exact();
  s.test("B=1 T=129 H=1 HV=1 K=7 V=65", layer_inputs);
  s.test("B=1 T=3 H=1 HV=1 K=256 V=255");
  add_extremes([&](Filler filler) -> Sample& {
    return s.test("B=1 T=20 N=1 H=1 HV=1 K=6 V=5 +initial_state", std::move(filler));
  });
  for (const char* heads : tuned_heads) {
    add_tuned(s, heads);
    add_large(s, heads);
  }
  add_large(s, "K=80 V=33");
  s.large("B=1 T=200 H=2 HV=4 K=80 K_or_1=1 V=33 Offsets=4 +cu_seqlens", offsets({0, 130, 131, 190}));
  s.large("B=1 T=200 N=1 H=1 HV=2 K=255 V=256 +initial_state");
  add_other_sizes(s);
  add_long_rows(s);
  add_refusals(s);

  add_bench(s, "kda_long", 2, 8192, 32).with_forward();
  add_bench(s, "kda_short", 8, 2048, 16);
  add_bench(s, "kda_row", 1, 32768, 8);
  add_bench(s, "gdn_long", 2, 8192, 32, " K_or_1=1");
}

}  // namespace pb::ops
