// The samples of `nsa`, which differ mostly in how they choose blocks.
#include <pullback/ops/detail/samples.h>
#include <pullback/ops/nsa.h>

#include <cmath>

namespace pb::ops {
namespace {

/// A row of block_idx. Its `token` counts from the start of the sequence.
struct Row {
  Index number, token, slots, tokens, block_size;

  Index own_block() const { return token / block_size; }
};

/// The first entries of a row; the rest are -1.
using Choice = std::vector<Index> (*)(const Row&);

using Offsets = std::vector<double>;

Filler blocks(Choice choose, Index block_size, const Offsets& offsets = {0}) {
  return [=](Draw& draw) {
    const Index tokens = draw.size("T"), heads = draw.size("Hkv"), slots = draw.size("S");
    std::vector<Index> row;
    draw.map("block_idx", [&](Index i, double /*drawn*/) {
      if (i % slots == 0) {
        const Index token = i / slots / heads % tokens;
        const auto start =
            static_cast<Index>(*std::prev(std::ranges::upper_bound(offsets, static_cast<double>(token))));
        row = choose({i / slots, token - start, slots, tokens, block_size});
      }
      return i % slots < std::ssize(row) ? static_cast<double>(row[i % slots]) : -1;
    });
  };
}

/// The finaliser of MurmurHash3.
std::uint32_t hash(Index value) {
  auto x = static_cast<std::uint32_t>(value);
  x = (x ^ x >> 16) * 0x85EBCA6B;
  x = (x ^ x >> 13) * 0xC2B2AE35;
  return x ^ x >> 16;
}

/// Up to `count` of the blocks from `begin` to `end` - 1, in the order of their hashes.
std::vector<Index> shuffled(const Row& row, Index begin, Index end, Index count) {
  std::vector<Index> all;
  for (Index j = begin; j < end; ++j) all.push_back(j);
  count = std::clamp<Index>(count, 0, std::ssize(all));
  const Index first = row.number * (row.tokens / row.block_size);
  std::ranges::partial_sort(all, all.begin() + count, {}, [first](Index j) { return hash(first + j); });
  all.resize(count);
  return all;
}

/// Complete blocks, in any order.
std::vector<Index> scattered(const Row& row) { return shuffled(row, 0, (row.token + 1) / row.block_size, row.slots); }

/// As from `nsa_select`: the first block and the last two, and others that neighbouring queries do not share.
std::vector<Index> typical(const Row& row) {
  const Index own = row.own_block();
  std::vector<Index> chosen = shuffled(row, 1, own - 1, row.slots - 3);
  chosen.insert(chosen.end(), {0, std::max<Index>(own - 1, 0), own});
  std::ranges::sort(chosen);
  chosen.erase(std::unique(chosen.begin(), chosen.end()), chosen.end());
  return chosen;
}

/// Padding anywhere, repeats, future blocks, blocks whose first token wraps round to 0 in 32 bits, and empty rows.
std::vector<Index> untidy(const Row& row) {
  const Index own = row.own_block(), wrapping = std::min<Index>((Index{1} << 32) / row.block_size, INT32_MAX);
  const std::array<Index, 6> unusable{-1, -7, INT32_MIN, INT32_MAX, own + 1, wrapping};
  std::vector<Index> chosen;
  for (Index slot = 0; slot < row.slots; ++slot) {
    const Index bits = hash(row.number * row.slots + slot + 1), kind = bits % 8, pick = bits / 8;
    if (kind < 2 || row.number % 7 == 3) {
      chosen.push_back(unusable[pick % std::ssize(unusable)]);
    } else if (kind == 2 && slot > 0) {
      chosen.push_back(chosen[pick % slot]);
    } else {
      chosen.push_back(kind == 3 ? own : pick % (own + 1));
    }
  }
  return chosen;
}

std::vector<Index> nothing(const Row& /*row*/) { return {}; }
std::vector<Index> own_block(const Row& row) { return {row.own_block()}; }
std::vector<Index> second_block(const Row& /*row*/) { return {-1, 1, 1}; }

void saturate_gates(Draw& draw) {
  draw.map("gate_logits", [](Index /*i*/, double x) { return std::abs(x) < 0.5 ? x : std::copysign(200, x); });
}

struct Sizes {
  Index batches, heads, kv_heads, channels, tokens, block_size, slots, window;

  std::string spec() const {
    return text("B=", batches, " T=", tokens, " Hq=", heads, " Hkv=", kv_heads, " D=", channels, " S=", slots,
                " block_size=", block_size, " window=", window);
  }
};

/// Adds samples of one kind.
struct Adder {
  Samples& s;
  Sample::Kind kind;

  Sample& operator()(const Sizes& sizes, Choice choose, const Filler& more = {}) const {
    const Filler filler = [more, choice = blocks(choose, sizes.block_size)](Draw& draw) {
      choice(draw);
      if (more) more(draw);
    };
    Sample& sample = kind == Sample::Kind::test ? s.test(sizes.spec(), filler) : s.large(sizes.spec(), filler);
    // With one visible key the softmax is constant, and the gradients of its scores are differences of equal terms.
    if (sizes.tokens / sizes.block_size == 1) sample.cancels("grad.kc", 1 / static_cast<double>(sizes.block_size));
    if (sizes.window == 1 || sizes.tokens == 1) sample.cancels("grad.kw", 1);
    if (sizes.tokens == 1) sample.cancels("grad.q", 1).cancels("grad.ks", 1);
    return sample;
  }

  Sample& packed(const Sizes& sizes, Choice choose, const Offsets& offsets) const {
    Sample& sample = (*this)(sizes, nothing, [=](Draw& draw) {
      detail::offsets(offsets)(draw);
      blocks(choose, sizes.block_size, offsets)(draw);
    });
    sample.spec += text(" Offsets=", offsets.size(), " +cu_seqlens");
    return sample;
  }
};

/// `usual`, and then one departure from it at a time.
void add_edges(const Adder& add, const Sizes& usual) {
  const auto with = [&](Index Sizes::* size, Index value) {
    Sizes changed = usual;
    changed.*size = value;
    return changed;
  };
  for (const Choice choose : {untidy, nothing, own_block, second_block}) add(usual, choose);
  add(usual, typical, saturate_gates);
  for (const Index window : {1, INT32_MAX}) add(with(&Sizes::window, window), scattered);
  for (const Index tokens : {Index{1}, usual.block_size - 1, usual.block_size, usual.block_size + 1}) {
    add(with(&Sizes::tokens, tokens), typical);
  }
}

void add_small(const Adder& add) {
  add({2, 4, 2, 5, 23, 7, 3, 4}, untidy).spec += " scale=0.3";
  add_edges(add, {2, 6, 2, 3, 14, 4, 3, 5});
  add({3, 2, 2, 1, 12, 1, 40, 3}, untidy);
  add({1, 1, 1, 2, 209, 100, 2, 9}, untidy);
  add({1, 2, 1, 300, 9, 2, 2, 3}, typical);
  add({1, 1, 1, 67, 9, 2, 2, 3}, typical);
  add({1, 2, 1, 4, 5, INT64_MAX, 2, INT64_MAX}, untidy);
  // The sizes that run on tensor cores.
  add({2, 2, 2, 32, 37, 16, 3, 9}, untidy);
  add({1, 3, 1, 64, 67, 32, 2, 5}, untidy);
  add({1, 1, 1, 128, 130, 64, 2, 20}, typical);
  add.packed({1, 4, 2, 3, 29, 4, 3, 5}, untidy, {0, 0, 9, 10, 10, 13, 26});
  add.packed({1, 2, 1, 32, 90, 16, 3, 9}, untidy, {0, 7, 7, 45, 83});
  add.packed({1, 1, 1, 64, 32, 16, 1, 3}, own_block, {0}).exact();
}

void add_large(const Adder& add) {
  for (Sizes sizes : std::initializer_list<Sizes>{{2, 4, 2, 32, 256, 16, 4},
                                                  {1, 8, 2, 64, 512, 32, 8},
                                                  {2, 12, 4, 64, 512, 16, 8},
                                                  {1, 16, 4, 128, 1024, 64, 16},
                                                  {1, 4, 4, 64, 384, 16, 6},
                                                  {2, 6, 3, 32, 256, 32, 3},
                                                  {1, 8, 2, 64, 512, 16, 32}}) {
    sizes.window = 2 * sizes.block_size + 5;
    add(sizes, scattered).label = "acceptance";
  }
  for (const Index channels : {32, 64, 128}) {
    for (const Index block : {16, 32, 64}) {
      for (const Index group : {1, 3, 4, 16}) {
        add({2, 2 * group, 2, channels, 5 * block + 61 + group, block, 4, 70}, untidy);
      }
    }
  }
  for (const Index channels : {8, 48, 96}) add({2, 6, 2, channels, 250, 32, 4, 70}, untidy);
  add_edges(add, {2, 8, 2, 32, 300, 32, 5, 40});
  add_edges(add, {2, 6, 2, 64, 257, 16, 32, 129});
  add_edges(add, {1, 16, 1, 128, 319, 64, 3, 64});
  add({2, 10, 2, 300, 330, 100, 3, 50}, untidy);
  add({2, 34, 2, 5, 400, 7, 40, 50}, untidy);
  add({1, 20, 1, 64, 300, 16, 4, 50}, untidy);
  // Over 32,768 rows for one head of keys, and blocks that few queries share.
  add({1, 16, 1, 128, 4200, 64, 6, 100}, typical);
  add({2, 26, 2, 64, 2700, 16, 16, 40}, untidy);
  // Sequences that are empty, shorter than a block, and a token either side of whole blocks and tiles.
  const Offsets uneven{0, 0, 1, 16, 79, 79, 144, 400, 401, 530, 913};
  add.packed({1, 6, 2, 32, 1000, 32, 4, 70}, untidy, uneven);
  add.packed({1, 8, 2, 64, 913, 16, 8, 40}, typical, uneven);
  add.packed({1, 16, 1, 128, 920, 64, 3, 200}, untidy, uneven);
  add.packed({1, 4, 2, 5, 1000, 7, 40, 50}, untidy, uneven);
  add.packed({1, 2, 2, 128, 640, 64, 4, 64}, scattered, {0, 256, 576});
  add.packed({1, 4, 1, 64, 3000, 16, 5, 30}, typical, {0, 70});
  // Sections and tiles of pooled keys that hold parts of several.
  add.packed({1, 16, 1, 64, 5000, 16, 6, 100}, typical, {0, 333, 2801, 2830, 4950});
}

void add_refusals(Samples& s) {
  s.refuses("B=1 T=3 Hq=3 Hkv=2 D=4 S=1", "the heads of q must be a positive multiple of those of kc");
  s.refuses("B=1 T=3 Hq=2 Hkv=0 D=4 S=1", "multiple");
  s.refuses("B=1 T=3 Hq=0 Hkv=2 D=4 S=1", "multiple");
  s.refuses("B=1 T=3 Hq=1 Hkv=1 D=0 S=1", "q must have at least 1 channel");
  s.refuses("B=0 T=2147483648 Hq=1 Hkv=1 D=1 S=1", "q can have at most");
  const std::string sound = "B=1 T=3 Hq=1 Hkv=1 D=4 S=1 ";
  s.refuses(sound + "block_size=0", "block_size must be at least 1");
  s.refuses(sound + "window=0", "window must be at least 1");
  s.refuses(sound + "scale=0", "scale must be positive");
  s.refuses(sound + "scale=1e39", "scale");
  s.refuses(sound + "vw=1x4x1x4", "vw must have shape");
  s.refuses(sound + "gate_logits=1x3x1x2", "gate_logits must have shape");
  s.refuses(sound + "block_idx=1x3x2x1", "block_idx must have shape");
  detail::refuse_bad_offsets(s, "T=9 Hq=2 Hkv=1 D=4 S=2 block_size=2");
  const std::string tiled = "B=1 T=200 Hq=2 Hkv=1 D=64 S=2 block_size=16 Offsets=5 +cu_seqlens";
  s.refuses(tiled, "cu_seqlens must never decrease", detail::offsets({0, 150, 3, 170, 200}));
  s.refuses(tiled, "cu_seqlens must start at 0", detail::offsets({70, 150, 160, 170, 200}));
}

/// On average a query sees 256 pooled keys, 978 selected ones and 508 in its window.
void add_bench(Samples& s, std::string name, Index heads, Index kv_heads) {
  const Sizes sizes{1, heads, kv_heads, 128, 32768, 64, 16, 512};
  const double flop = 4.0 * static_cast<double>(sizes.channels * heads * sizes.tokens) * (256 + 978 + 508);
  s.bench(std::move(name), sizes.spec()).work({.flop = flop}, {.flop = 2.5 * flop}).with_forward();
}

}  // namespace

void Nsa::samples(Samples& s) {
  s.fill(blocks(typical, NsaOptions{}.block_size));
  detail::pad_after_sequences(s, {"q", "kc", "vc", "ks", "vs", "kw", "vw", "gate_logits", "o"});
  add_small({s, Sample::Kind::test});
  add_large({s, Sample::Kind::large});
  add_refusals(s);
  add_bench(s, "nsa_g16", 64, 4);
  add_bench(s, "nsa_g4", 32, 8);
}

}  // namespace pb::ops
