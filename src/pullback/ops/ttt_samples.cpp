// The samples of `ttt`: contexts, chunk sizes, packed sequences, and extreme rates and weights.
#include <pullback/ops/detail/samples.h>
#include <pullback/ops/ttt.h>

#include <cmath>

namespace pb::ops {
namespace {

/// The rounding of bf16 operands adds up from update to update.
constexpr double bf16_tolerance = 4e-2;

constexpr std::array rates{"lr0", "lr1", "lr2", "ctx_lr0", "ctx_lr1", "ctx_lr2"};

std::string context(Index tokens) { return text(" T=", tokens, " +ctx_k +ctx_v +ctx_lr0 +ctx_lr1 +ctx_lr2"); }

/// Scaled as the layer scales them: q and k have a length near 1.
void usual_inputs(Draw& draw) {
  const auto per = [&](const char* size) { return 1 / std::sqrt(std::max<Index>(draw.size(size), 1)); };
  for (const char* input : {"q", "k", "ctx_k"}) draw.normal(input, 0, per("d"));
  for (const char* input : {"w0", "w2"}) draw.normal(input, 0, std::sqrt(2) * per("d"));
  draw.normal("w1", 0, std::sqrt(2) * per("dh"));
  for (const char* input : rates) draw.uniform(input, 0.001, 0.021);
}

void signed_rates(Draw& draw) {
  for (const char* input : rates) draw.normal(input, 0, 1);
}

void zero_rates(Draw& draw) {
  for (const char* input : rates) draw.map(input, [](Index /*i*/, double /*drawn*/) { return 0.0; });
}

void idle_tokens(Draw& draw) {
  for (const char* input : rates) draw.map(input, [](Index i, double lr) { return i % 3 == 0 ? 0 : lr; });
}

void zero_columns(Draw& draw) {
  const auto clear = [&](const char* input, Index cols, Index col) {
    draw.map(input, [=](Index i, double x) { return i % cols == col ? 0 : x; });
  };
  clear("w0", draw.size("dh"), 1);
  clear("w1", draw.size("d"), 0);
  clear("w2", draw.size("dh"), 2);
}

/// The argument of silu passes 100 on both sides.
void saturated(Draw& draw) { draw.normal("w0", 0, 60); }

/// An update ignores the scale of its rates, so in a chunk of one token their gradient is all but zero: a difference of
/// terms of the size 1 / rate.
void lone_rates_cancel(Sample& sample) {
  for (const char* result : {"grad.lr0", "grad.lr1", "grad.lr2"}) sample.cancels(result, 100);
}

void add_extremes(const std::function<Sample&(Filler)>& add) {
  for (const auto filler : {signed_rates, idle_tokens, zero_columns, saturated}) add(filler);
  add(zero_rates).no_gradcheck("an update of zero is normalised over a range of 1e-7");
}

/// The sizes whose state stays on chip, where tokens come in tiles of 64.
void add_tuned(Samples& s) {
  const std::string size = " d=64 dh=64";
  s.test("B=1 L=70" + size + context(5));
  s.test("B=1 L=20 chunk_size=12 causal=false" + size);
  s.test("B=1 L=0" + size + context(3));
  s.test("B=2 L=20 d=24 dh=16 chunk_size=12" + context(5));
  s.large("B=3 L=330 d=32 dh=32 chunk_size=100" + context(65));
  s.large("B=3 L=200 d=56 dh=24 chunk_size=64 causal=false");
  s.large("B=2 L=150 d=16 dh=64 chunk_size=70" + context(20));
  for (const std::string form : {" causal=true", " causal=false"}) {
    const auto large = [&](const std::string& spec, Filler filler = {}) -> Sample& {
      return s.large(text(spec, size, form), std::move(filler));
    };
    large("B=2 L=100 chunk_size=24" + context(7));
    large("B=2 L=256 chunk_size=64" + context(64));
    large("B=3 L=191 chunk_size=64");
    large("B=2 L=330 chunk_size=100" + context(65));
    large("B=2 L=600 chunk_size=256" + context(200));
    large("B=2 L=63 chunk_size=256" + context(0));
    large("B=2 L=129 chunk_size=64");
    lone_rates_cancel(large("B=2 L=1"));
    large("B=2 L=2");
    large("B=270 L=80" + context(16));  // more rows than a card holds at once
    add_extremes([&](Filler filler) -> Sample& { return large("B=2 L=150" + context(20), std::move(filler)); });
  }
}

/// The sizes at which a formula runs in the kernel of its products.
void add_large_heads(Samples& s) {
  s.test("B=1 L=70 d=128 dh=64 chunk_size=66");
  s.large("B=2 L=1024 d=256 dh=256 chunk_size=256");
  s.large("B=16 L=600 d=256 dh=128 chunk_size=600");  // blocks share a row, and each takes several tiles
  s.large("B=3 L=700 d=256 dh=64 chunk_size=321 causal=false" + context(63));
  s.large("B=70 L=600 d=128 dh=128 chunk_size=300");  // a warpgroup takes several tiles
  s.large("B=1 L=200 d=128 dh=320 chunk_size=200 muon_steps=1" + context(129));
  add_extremes(
      [&](Filler filler) -> Sample& { return s.large("B=2 L=150 d=128 dh=64 chunk_size=75", std::move(filler)); });
}

/// Sequences that are empty, shorter than a chunk, or end inside a chunk or at its edge; with and without padding.
void add_packed(Samples& s) {
  const auto packed = [&](bool large, const std::string& sizes, const std::vector<double>& offsets) -> Sample& {
    const std::string spec = text(sizes, " Offsets=", offsets.size(), " +cu_seqlens");
    return large ? s.large(spec, detail::offsets(offsets)) : s.test(spec, detail::offsets(offsets));
  };
  packed(false, "B=2 L=24 d=5 dh=6 chunk_size=4" + context(3), {0, 0, 7, 15, 15, 18, 21});
  packed(false, "B=2 L=16 d=8 dh=4 chunk_size=4 causal=false muon_steps=1", {0, 4, 11, 16, 16});
  packed(false, "B=1 L=3 d=4 dh=3" + context(2), {0}).exact();
  packed(false, "B=1 L=90 d=64 dh=64 chunk_size=32", {0, 70, 70, 85});
  for (const std::string size : {" d=64 dh=64", " d=24 dh=48", " d=128 dh=64"}) {
    packed(true, "B=3 L=700 chunk_size=100" + size + context(70), {0, 0, 130, 330, 335, 399, 399, 650});
    packed(true, "B=2 L=512 chunk_size=64 causal=false" + size, {0, 128, 190, 512, 512});
    packed(true, "B=2 L=300 chunk_size=4096 causal=false" + size + context(9), {0, 150, 170, 290});
    packed(true, "B=2 L=70 chunk_size=64" + size, {0, 0});
  }
  detail::pad_after_sequences(s, {"q", "k", "v", "lr0", "lr1", "lr2", "o"});

  for (const char* size : {"d=4 dh=3", "d=64 dh=64"}) {
    const std::string three = text("B=2 L=9 chunk_size=2 Offsets=4 +cu_seqlens ", size);
    s.refuses(three, "cu_seqlens must start at 0", detail::offsets({5, 6, 7, 9}));
    s.refuses(three, "cu_seqlens must never decrease", detail::offsets({0, 6, -2e9, 9}));
    s.refuses(three, "cu_seqlens holds 2000000000", detail::offsets({0, 4, 5, 2e9}));
  }
  s.refuses("B=2 L=9 d=4 dh=3 Offsets=0 +cu_seqlens", "cu_seqlens must start at 0");
  s.refuses("B=0 L=600000000 d=4 dh=3 Offsets=1 +cu_seqlens", "cu_seqlens needs fewer than");
}

void add_refusals(Samples& s) {
  const std::string sizes = "B=2 L=5 d=4 dh=3 ";
  s.refuses("B=2 L=5 d=0 dh=3", "q, k and v must have at least one channel");
  s.refuses("B=2 L=5 d=4 dh=0", "w0, w1 and w2 must have at least one hidden unit");
  s.refuses("B=0 L=0 d=1 dh=300000000", "at most 268435456 rows and columns");
  s.refuses(sizes + "chunk_size=0", "chunk_size must be at least 1");
  s.refuses(sizes + "muon_steps=-1", "muon_steps must be 0 to 5");
  s.refuses(sizes + "muon_steps=6", "muon_steps must be 0 to 5");
  for (const char* shape : {"2x5", "2x5x4", "2x4x1", "1x5x1"}) s.refuses(text(sizes, "lr1=", shape), "lr1 must have");
  s.refuses(sizes + "w1=2x4x3", "w1 must have");
  s.refuses(sizes + "T=3 +ctx_k +ctx_v +ctx_lr0 +ctx_lr1 ctx_lr2=2x5x1", "ctx_lr2 must have");
  s.refuses(sizes + "T=3 +ctx_k +ctx_v +ctx_lr0 +ctx_lr2", "ctx_lr1 is missing");
  s.refuses(sizes + "T=3 +ctx_v", "ctx_k is missing");
}

Sample& add_bench(Samples& s, std::string name, int b, int length, int context_length, int size, int chunk) {
  const std::string spec = text("B=", b, " L=", length, " d=", size, " dh=", size, " chunk_size=", chunk,
                                context_length > 0 ? context(context_length) : "");
  return s.bench(std::move(name), spec);
}

}  // namespace

void Ttt::samples(Samples& s) {
  s.fill(usual_inputs);
  s.test("B=2 L=11 d=5 dh=6 chunk_size=4" + context(3));
  s.test("B=2 L=12 d=8 dh=16 chunk_size=4");
  s.test("B=2 L=8 d=7 dh=4 chunk_size=4 causal=false" + context(13));
  s.test("B=1 L=5 d=4 dh=4 chunk_size=9223372036854775807" + context(0));
  s.test("B=2 L=0 d=4 dh=3").exact();
  // The rescaling all but undoes the update of a matrix of one row.
  s.test("B=2 L=9 d=5 dh=1 chunk_size=9").cancels("grad.lr1", 0.1);
  s.test("B=2 L=9 d=1 dh=5 chunk_size=9").cancels("grad.lr0", 0.1).cancels("grad.lr2", 0.1);
  s.test("B=2 L=20 d=4 dh=9 chunk_size=10 muon_steps=2" + context(9));
  s.test("B=1 L=40 d=16 dh=4 muon_steps=5 causal=false");
  lone_rates_cancel(s.test("B=2 L=3 d=6 dh=5 chunk_size=1"));
  add_extremes([&](Filler filler) -> Sample& {
    return s.test("B=1 L=14 d=6 dh=8 chunk_size=8" + context(5), std::move(filler));
  });
  add_tuned(s);
  s.large("B=3 L=700 d=80 dh=33 chunk_size=128" + context(50));
  add_large_heads(s);
  s.large("B=2 L=300 d=128 dh=520 chunk_size=100 causal=false" + context(40));
  s.large("B=2 L=512 d=64 dh=64 chunk_size=256 muon_steps=2");
  s.large("B=1 L=17000 d=64 dh=64 chunk_size=4096");
  add_packed(s);
  add_refusals(s);

  add_bench(s, "ttt_vision", 192, 256, 64, 64, 64).with_forward();
  add_bench(s, "ttt_long", 96, 4096, 64, 64, 256).with_forward();
  add_bench(s, "ttt_lm", 16, 16384, 0, 256, 2048).with_forward();
  for (Sample& sample : s.all) sample.tolerance(DType::bf16, bf16_tolerance);
}

}  // namespace pb::ops
