// The samples of `attention`: masks, lengths at the edges of tiles, and scores far from 0.
#include <pullback/ops/attention.h>
#include <pullback/ops/detail/samples.h>

#include <cmath>

namespace pb::ops {
namespace {

using detail::offsets;

constexpr double bf16_tolerance = 1e-2;

/// The head sizes that fill the tiles of Hopper's kernels.
constexpr std::array<const char*, 3> tuned_heads{"Dqk=64 Dv=64", "Dqk=128 Dv=128", "Dqk=192 Dv=128"};

/// Adds `shift` to every score through the last channel, which leaves the softmax as it was.
Filler shifted_scores(double shift) {
  return [shift](Draw& draw) {
    const Index size = draw.size("Dqk");
    const auto last_channel = [size](double value) {
      return [size, value](Index i, double drawn) { return i % size == size - 1 ? value : drawn; };
    };
    draw.map("q", last_channel(shift * std::sqrt(size)));
    draw.map("k", last_channel(1));
  };
}

/// With one visible key the softmax is constant, and the gradients of q and k are differences of equal terms.
void single_key(Sample& sample) { sample.cancels("grad.q", 1).cancels("grad.k", 1); }

void add_masks(Samples& s, std::string_view heads) {
  const auto test = [&](std::string_view spec, Filler filler = {}) -> Sample& {
    return s.test(text(spec, ' ', heads), std::move(filler));
  };
  test("B=1 Tq=65 Tk=129 Hq=1 Hkv=1");
  test("B=1 Tq=129 Tk=129 Hq=1 Hkv=1 causal=true");
  test("B=1 Tq=191 Tk=191 Hq=1 Hkv=1 causal=true window=20");
  test("B=1 Tq=127 Tk=63 Hq=1 Hkv=1 window=40");
  test("B=1 Tq=140 Tk=140 Hq=1 Hkv=1 Offsets=7 +cu_seqlens causal=true", offsets({0, 0, 31, 32, 32, 133, 133}));
  test("B=1 Tq=150 Tk=150 Hq=2 Hkv=1 Offsets=2 +cu_seqlens", offsets({0, 5}));
  test("B=2 Tq=1 Tk=65 Hq=2 Hkv=1 causal=true");
  single_key(test("B=2 Tq=1 Tk=1 Hq=2 Hkv=2"));
}

/// Every length next to a tile's edge, every group size and every mask, over many tiles.
void add_large(Samples& s, std::string_view heads) {
  for (const int t : {63, 64, 65, 127, 128, 129, 191, 192, 193}) {
    s.large(text("B=2 Tq=", t, " Tk=", t, " Hq=", 5 + t % 3, " Hkv=1 causal=", t % 2 ? "true " : "false ", heads));
  }
  for (const char* spec : {"Tq=1000 Tk=1000", "Tq=1000 Tk=1000 causal=true", "Tq=1000 Tk=1000 causal=true window=300",
                           "Tq=1000 Tk=1000 window=200", "Tq=300 Tk=1000 causal=true", "Tq=1000 Tk=300 causal=true"}) {
    s.large(text("B=1 Hq=4 Hkv=2 ", spec, ' ', heads));
  }
  for (const char* mask : {"causal=false", "causal=true", "causal=true window=150"}) {
    s.large(text("B=1 Tq=1000 Tk=1000 Hq=2 Hkv=1 Offsets=7 +cu_seqlens ", mask, ' ', heads),
            offsets({0, 1, 1, 256, 300, 811, 811}));
  }
  // More jobs than a card has processors: with groups of heads that are split, that are not, and with idle jobs.
  for (const char* spec : {"B=6 Tq=400 Tk=400 Hq=12 Hkv=4 causal=true", "B=17 Tq=390 Tk=390 Hq=8 Hkv=4 window=130",
                           "B=5 Tq=900 Tk=200 Hq=8 Hkv=8 causal=true"}) {
    s.large(text(spec, ' ', heads));
  }
  s.large(text("B=1 Tq=900 Tk=900 Hq=40 Hkv=40 Offsets=6 +cu_seqlens causal=true ", heads),
          offsets({0, 130, 130, 131, 500, 600}));
  for (const double shift : {-100, 100}) {
    s.large(text("B=1 Tq=130 Tk=192 Hq=2 Hkv=1 ", heads), shifted_scores(shift));
  }
}

/// Heads that leave a part of each tile empty, down to whole panels of 64 channels, and the widest.
void add_other_heads(Samples& s) {
  for (const char* heads : {"Dqk=8 Dv=40", "Dqk=96 Dv=80", "Dqk=56 Dv=72", "Dqk=136 Dv=24", "Dqk=72 Dv=200",
                            "Dqk=256 Dv=256", "Dqk=24 Dv=32", "Dqk=176 Dv=160", "Dqk=512 Dv=264"}) {
    s.test(text("B=1 Tq=40 Tk=40 Hq=2 Hkv=1 Offsets=3 +cu_seqlens causal=true ", heads), offsets({0, 11, 35}));
    s.large(text("B=2 Tq=300 Tk=333 Hq=6 Hkv=2 causal=true ", heads));
    s.large(text("B=17 Tq=260 Tk=260 Hq=8 Hkv=8 window=20 ", heads));
  }
}

/// Masks and biases along each choice of axes, sinks and dropout, alone and together.
void add_edited_scores(Samples& s) {
  const Filler hiding_bias = [](Draw& draw) {
    draw.map("bias", [](Index i, double x) { return i % 7 == 3 ? -HUGE_VAL : i % 7 == 5 ? -3e38 : x; });
  };
  for (const char* edit : {"mask=2x1x1x7", "mask=5x1", "bias=4x5x7 causal=true", "bias=7", "bias=2x1x5x7 mask=4x1x7",
                           "+sinks", "+sinks mask=5x7 causal=true", "+key dropout=0.3"}) {
    s.test(text("B=2 Tq=5 Tk=7 Hq=4 Hkv=2 Dqk=4 Dv=3 ", edit));
  }
  s.test("B=1 Tq=5 Tk=7 Hq=1 Hkv=1 Dqk=8 Dv=8 +key dropout=1").exact();
  s.test("B=2 Tq=3 Tk=0 Hq=2 Hkv=1 Dqk=8 Dv=8 bias=3x1 +sinks").exact();
  s.test("B=1 Tq=9 Tk=7 Hq=2 Hkv=1 Dqk=8 Dv=8 bias=9x7 causal=true", hiding_bias).no_gradcheck("the bias holds -inf");
  s.test("B=1 Tq=40 Tk=40 Hq=2 Hkv=1 Dqk=16 Dv=8 Offsets=3 +cu_seqlens bias=40x40 +sinks +key dropout=0.2",
         offsets({0, 11, 35}));
  for (const char* heads : {"Dqk=32 Dv=32", "Dqk=64 Dv=64", "Dqk=96 Dv=96", "Dqk=128 Dv=128", "Dqk=192 Dv=128",
                            "Dqk=192 Dv=192", "Dqk=256 Dv=256", "Dqk=512 Dv=512", "Dqk=20 Dv=33"}) {
    for (const char* edit :
         {"mask=2x1x1x275", "mask=2x1x203x1 +sinks", "bias=4x203x275 +key dropout=0.1 causal=true window=90"}) {
      s.large(text("B=2 Tq=203 Tk=275 Hq=4 Hkv=2 ", heads, ' ', edit), hiding_bias);
    }
  }
  s.large("B=1 Tq=1100 Tk=530 Hq=2 Hkv=1 Dqk=512 Dv=512 causal=true window=300");
}

void add_refusals(Samples& s) {
  s.refuses("B=1 Tq=3 Tk=3 Hq=1 Hkv=1 Dqk=4 Dv=4 mask=2x3", "mask must broadcast to");
  s.refuses("B=1 Tq=3 Tk=3 Hq=1 Hkv=1 Dqk=4 Dv=4 bias=1x1x1x3x3", "bias must broadcast to");
  s.refuses("B=1 Tq=3 Tk=3 Hq=1 Hkv=1 Dqk=4 Dv=4 dropout=0.1", "dropout needs a key");
  s.refuses("B=1 Tq=3 Tk=3 Hq=1 Hkv=1 Dqk=4 Dv=4 +key dropout=1.5", "dropout must be between");
  s.refuses("B=1 Tq=3 Tk=3 Hq=3 Hkv=2 Dqk=4 Dv=4", "multiple");
  s.refuses("B=1 Tq=3 Tk=3 Hq=2 Hkv=0 Dqk=4 Dv=4", "multiple");
  s.refuses("B=1 Tq=3 Tk=3 Hq=1 Hkv=1 Dqk=513 Dv=4", "q and k must have 1 to 512 channels");
  s.refuses("B=1 Tq=3 Tk=3 Hq=1 Hkv=1 Dqk=4 Dv=0", "v must have 1 to 512 channels");
  s.refuses("B=1 Tq=3 Tk=3 Hq=1 Hkv=1 Dqk=4 Dv=4 window=-1", "window");
  s.refuses("B=1 Tq=3 Tk=3 Hq=1 Hkv=1 Dqk=4 Dv=4 scale=0", "scale");
  s.refuses("B=1 Tq=3 Tk=4 Hq=1 Hkv=1 Dqk=64 Dv=64 Offsets=2 +cu_seqlens", "cu_seqlens needs B = 1");
  detail::refuse_bad_offsets(s, "Tq=9 Tk=9 Hq=1 Hkv=1 Dqk=64 Dv=64");
}

/// Causal, so half of the square counts: two products forward and five backward.
Sample& add_bench(Samples& s, std::string name, int b, int t, int hq, int hkv, int dqk, int dv) {
  const double pairs = 1.0 * b * hq * t * t;
  const std::string spec =
      text("B=", b, " Tq=", t, " Tk=", t, " Hq=", hq, " Hkv=", hkv, " Dqk=", dqk, " Dv=", dv, " causal=true");
  return s.bench(std::move(name), spec).work({.flop = pairs * (dqk + dv)}, {.flop = pairs * (3 * dqk + 2 * dv)});
}

}  // namespace

void Attention::samples(Samples& s) {
  detail::pad_after_sequences(s, {"q", "k", "v", "o"});
  s.fill([](Draw& draw) { draw.integers("key", 0, 1 << 20); });
  s.test("B=2 Tq=5 Tk=5 Hq=2 Hkv=2 Dqk=4 Dv=3");
  s.test("B=2 Tq=7 Tk=7 Hq=10 Hkv=2 Dqk=3 Dv=5 causal=true scale=0.3");
  s.test("B=8 Tq=4 Tk=9 Hq=6 Hkv=1 Dqk=1 Dv=1 causal=true window=3");
  s.test("B=1 Tq=9 Tk=4 Hq=7 Hkv=1 Dqk=5 Dv=2 causal=true");
  s.test("B=1 Tq=9 Tk=9 Hq=2 Hkv=1 Dqk=4 Dv=4 window=4000000000");
  s.test("B=1 Tq=12 Tk=12 Hq=2 Hkv=1 Dqk=4 Dv=4 Offsets=5 +cu_seqlens window=3", offsets({0, 5, 5, 6, 10}));
  s.test("B=1 Tq=3 Tk=3 Hq=1 Hkv=1 Dqk=64 Dv=64 Offsets=1 +cu_seqlens").exact();
  s.test("B=1 Tq=3 Tk=3 Hq=4 Hkv=2 Dqk=192 Dv=128 Offsets=2 +cu_seqlens").exact();
  s.test("B=2 Tq=3 Tk=0 Hq=2 Hkv=1 Dqk=64 Dv=64").exact();
  s.test("B=2 Tq=0 Tk=3 Hq=2 Hkv=1 Dqk=64 Dv=64").exact();
  single_key(s.test("B=1 Tq=6 Tk=6 Hq=2 Hkv=1 Dqk=4 Dv=4 window=1"));
  s.test("B=1 Tq=33 Tk=65 Hq=1 Hkv=1 Dqk=256 Dv=255 causal=true");
  s.test("B=1 Tq=193 Tk=192 Hq=2 Hkv=1 Dqk=7 Dv=65 causal=true window=70");
  s.test("B=2 Tq=64 Tk=64 Hq=6 Hkv=2 Dqk=64 Dv=64 causal=true");
  s.test("B=1 Tq=128 Tk=128 Hq=1 Hkv=1 Dqk=64 Dv=64 Offsets=3 +cu_seqlens", offsets({0, 64, 128}));
  s.test("B=1 Tq=20 Tk=192 Hq=1 Hkv=1 Dqk=64 Dv=64", shifted_scores(-100));
  s.test("B=1 Tq=20 Tk=70 Hq=1 Hkv=1 Dqk=64 Dv=64", shifted_scores(-100));
  s.test("B=1 Tq=70 Tk=70 Hq=1 Hkv=1 Dqk=64 Dv=64 causal=true", shifted_scores(100));
  for (const char* heads : tuned_heads) {
    add_masks(s, heads);
    add_large(s, heads);
  }
  add_large(s, "Dqk=80 Dv=33");
  add_other_heads(s);
  add_edited_scores(s);
  add_refusals(s);

  add_bench(s, "attention_gqa", 4, 2048, 12, 2, 128, 128);
  add_bench(s, "attention_long", 2, 8192, 16, 16, 128, 128).with_forward();
  add_bench(s, "attention_d64", 16, 1024, 12, 12, 64, 64);
  add_bench(s, "attention_mla", 2, 4096, 16, 16, 192, 128);
  for (Sample& sample : s.all) sample.tolerance(DType::bf16, bf16_tolerance);
}

}  // namespace pb::ops
