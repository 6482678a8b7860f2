// The samples of `nsa_select`, and the comparison that lets rounding decide between blocks of nearly equal importance.
#include <pullback/ops/detail/samples.h>
#include <pullback/ops/nsa.h>

#include <cmath>
#include <numeric>

namespace pb::ops {
namespace {

/// Judges rows that differ from the reference's, by importances in fp64.
class Referee {
 public:
  explicit Referee(const NamedTensors& arguments)
      : q_(arguments.at("q")),
        heads_(arguments.at("kc").size(2)),
        channels_(q_.size(3)),
        block_size_(arguments.at("block_size").item<Index>()),
        init_blocks_(arguments.at("init_blocks").item<Index>()),
        local_blocks_(arguments.at("local_blocks").item<Index>()),
        blocks_(q_.size(1) / block_size_),
        scale_(arguments.contains("scale") ? arguments.at("scale").item() : 1 / std::sqrt(channels_)),
        slack_(q_.dtype() == DType::bf16 ? 0.02 : 1e-4),
        means_(q_.size(0) * heads_ * blocks_ * channels_) {
    const std::vector<double> keys = arguments.at("kc").narrowed(1, 0, blocks_ * block_size_).to_vector();
    for (Index row = 0; row < std::ssize(keys) / channels_; ++row) {
      const Index block = row / heads_ / block_size_;
      double* mean = &means_[place(block / blocks_, row % heads_, block % blocks_)];
      for (Index c = 0; c < channels_; ++c) mean[c] += keys[row * channels_ + c] / static_cast<double>(block_size_);
    }
  }

  /// What is wrong with `got`, if anything.
  std::optional<std::string> fault(Index row, std::span<const int> got, std::span<const int> expected) const {
    const Index token = row / heads_ % q_.size(1), used = std::ranges::find(expected, -1) - expected.begin();
    const std::span<const int> chosen = got.first(used);
    if (std::ranges::adjacent_find(chosen, std::greater_equal()) != chosen.end() ||
        !std::ranges::equal(got.subspan(used), expected.subspan(used))) {
      return text("it must hold ", used, " ascending blocks, and then -1");
    }
    const Index end = std::min((token + 1) / block_size_, token / block_size_ - local_blocks_ + 1);
    const auto competes = [&](Index j) { return j >= init_blocks_ && j < end; };
    std::vector<int> differing;
    std::ranges::set_symmetric_difference(chosen, expected.first(used), std::back_inserter(differing));
    if (!std::ranges::all_of(differing, competes)) return "a forced block is missing, or a block may not be chosen";

    const std::vector<double> importance = importances(row / heads_ / q_.size(1), token, row % heads_);
    for (Index loser = init_blocks_; loser < end; ++loser) {
      if (std::ranges::binary_search(chosen, loser)) continue;
      for (const int winner : chosen) {
        if (!competes(winner)) continue;
        const double lost = importance[loser], won = importance[winner];
        if (lost > won * (1 + slack_) + underflow || (lost == won && loser < winner)) {
          return text("block ", winner, " of importance ", won, " displaces block ", loser, " of importance ", lost);
        }
      }
    }
    return {};
  }

 private:
  static constexpr double underflow = 1e-30;

  Index place(Index batch, Index head, Index block) const {
    return ((batch * heads_ + head) * blocks_ + block) * channels_;
  }

  std::vector<double> importances(Index batch, Index token, Index head) const {
    const Index group = q_.size(2) / heads_;
    const auto queries = q_.narrowed(0, batch, 1).narrowed(1, token, 1).narrowed(2, head * group, group).to_vector();
    std::vector<double> sums((token + 1) / block_size_), weights(sums.size());
    for (auto query = queries.begin(); query != queries.end(); query += channels_) {
      for (Index j = 0; j < std::ssize(weights); ++j) {
        weights[j] = scale_ * std::transform_reduce(query, query + channels_, &means_[place(batch, head, j)], 0.0);
      }
      double total = 0;
      for (const double largest = std::ranges::max(weights); double& x : weights) total += x = std::exp(x - largest);
      for (Index j = 0; j < std::ssize(weights); ++j) sums[j] += weights[j] / total;
    }
    return sums;
  }

  Tensor q_;
  Index heads_, channels_, block_size_, init_blocks_, local_blocks_, blocks_;
  double scale_, slack_;
  std::vector<double> means_;  // [B, Hkv, blocks, D]
};

std::optional<std::string> compare_rows(const Tensor& got, const Tensor& expected, const NamedTensors& arguments) {
  const Tensor ours = got.copy({DType::int32}), theirs = expected.copy({DType::int32});
  std::optional<Referee> referee;
  for (Index r = 0; r < ours.rows(); ++r) {
    const std::span<const int> a = ours.row<int>(r), b = theirs.row<int>(r);
    if (std::ranges::equal(a, b)) continue;
    if (!referee) referee.emplace(arguments);
    if (const auto fault = referee->fault(r, a, b)) {
      return text("row ", r, " is ", comma_separated(a), ", expected ", comma_separated(b), ": ", *fault);
    }
  }
  return {};
}

/// Each packed sequence is judged alone.
std::optional<std::string> compare_choices(std::string_view /*name*/, const Tensor& got, const Tensor& expected,
                                           const NamedTensors& arguments) {
  if (!arguments.contains("cu_seqlens")) return compare_rows(got, expected, arguments);
  const std::vector<Index> offsets = arguments.at("cu_seqlens").to_vector<Index>();
  for (std::size_t n = 1; n < offsets.size(); ++n) {
    const auto own = [&](const Tensor& x) { return x.narrowed(1, offsets[n - 1], offsets[n] - offsets[n - 1]); };
    NamedTensors alone = arguments;
    for (const char* name : {"q", "kc"}) alone[name] = own(alone[name]);
    if (const auto fault = compare_rows(own(got), own(expected), alone)) return text("sequence ", n - 1, ", ", *fault);
  }
  const auto padding = got.narrowed(1, offsets.back(), got.size(1) - offsets.back()).to_vector<Index>();
  if (std::ranges::any_of(padding, [](Index block) { return block != -1; })) return "the padding selects a block";
  return {};
}

enum class Keys : std::uint8_t { distinct, repeating, ignored };

/// Scores vary by about 1, so that few importances are close. Blocks repeat with a period of 3; q = 0 ignores them.
Filler filler_of(Keys keys, Index block_size) {
  return [=](Draw& draw) {
    draw.normal("kc", 0, std::sqrt(block_size));
    if (keys == Keys::ignored) draw.map("q", [](Index /*i*/, double /*drawn*/) { return 0; });
    if (keys != Keys::repeating) return;
    const Index period = 3 * block_size * draw.size("Hkv") * draw.size("D");
    std::vector<double> first(period);
    draw.map("kc", [&](Index i, double x) { return i < period ? first[i] = x : first[i % period]; });
  };
}

void add_refusals(Samples& s) {
  s.refuses("B=1 T=3 Hq=3 Hkv=2 D=4", "the heads of q must be a positive multiple of those of kc");
  const std::string sound = "B=1 T=3 Hq=1 Hkv=1 D=4 ";
  s.refuses(sound + "kc=1x3x1x5", "kc must have shape");
  s.refuses(sound + "block_size=0", "block_size must be at least 1");
  s.refuses(sound + "scale=-1", "scale must be positive");
  s.refuses(sound + "top_k=0 init_blocks=0 local_blocks=0", "top_k must be at least 1");
  s.refuses(sound + "init_blocks=-1", "init_blocks must not be negative");
  s.refuses(sound + "local_blocks=-1", "local_blocks must not be negative");
  s.refuses(sound + "top_k=2", "init_blocks + local_blocks must be at most top_k");
  s.refuses(sound + "init_blocks=9223372036854775807", "init_blocks + local_blocks must be at most top_k");
  detail::refuse_bad_offsets(s, "T=9 Hq=2 Hkv=1 D=64 block_size=2");
}

void add_packed(Samples& s) {
  detail::pad_after_sequences(s, {"q", "kc"});
  const auto add = [&](Sample::Kind kind, std::string_view sizes, Index block_size,
                       const std::vector<double>& offsets) {
    const std::string spec = text("B=1 ", sizes, " Offsets=", offsets.size(), " +cu_seqlens block_size=", block_size);
    const Filler filler = [=](Draw& draw) {
      filler_of(Keys::distinct, block_size)(draw);
      detail::offsets(offsets)(draw);
    };
    kind == Sample::Kind::test ? s.test(spec, filler) : s.large(spec, filler);
  };
  using enum Sample::Kind;
  add(test, "T=75 Hq=4 Hkv=2 D=5 top_k=4", 4, {0, 0, 3, 30, 30, 31, 70});
  add(test, "T=170 Hq=3 Hkv=1 D=64 top_k=5", 4, {0, 41, 41, 44, 150});
  add(test, "T=20 Hq=1 Hkv=1 D=32", 4, {0});
  add(large, "T=3000 Hq=8 Hkv=2 D=128 top_k=8", 4, {0, 1, 700, 703, 1900, 1920, 2950});
  add(large, "T=2500 Hq=16 Hkv=1 D=32 top_k=3 init_blocks=0 local_blocks=0", 64, {0, 63, 128, 1089, 2500});
}

/// The work is one product of each query with the pooled keys that it sees.
void add_bench(Samples& s, std::string name, int heads, int kv_heads) {
  constexpr int tokens = 32768, channels = 128, mean_blocks = 256;
  s.bench(std::move(name), text("B=1 T=", tokens, " Hq=", heads, " Hkv=", kv_heads, " D=", channels))
      .work({.flop = 2.0 * tokens * heads * channels * mean_blocks}, {});
}

}  // namespace

void NsaSelect::samples(Samples& s) {
  s.compare_with(compare_choices);
  const auto test = [&](std::string_view spec, Index block_size, Keys keys = Keys::distinct) {
    s.test(text(spec, " block_size=", block_size), filler_of(keys, block_size));
  };
  const auto large = [&](std::string_view spec, Index block_size, Keys keys = Keys::distinct) {
    s.large(text(spec, " block_size=", block_size), filler_of(keys, block_size));
  };
  for (const Keys keys : {Keys::distinct, Keys::repeating, Keys::ignored}) {
    test("B=2 T=75 Hq=6 Hkv=2 D=5 top_k=5 scale=0.3", 7, keys);
    test("B=2 T=170 Hq=4 Hkv=2 D=64 top_k=6", 16, keys);
    large("B=2 T=2200 Hq=6 Hkv=2 D=32 top_k=32", 16, keys);
    large("B=1 T=8500 Hq=4 Hkv=1 D=128", 64, keys);
    large("B=1 T=700 Hq=16 Hkv=1 D=64 top_k=1 init_blocks=0 local_blocks=0", 4, keys);
  }
  test("B=1 T=140 Hq=2 Hkv=1 D=1 top_k=40", 1);
  test("B=1 T=450 Hq=1 Hkv=1 D=300 top_k=2 init_blocks=0 local_blocks=1", 100);
  test("B=1 T=100 Hq=3 Hkv=1 D=32 top_k=1 init_blocks=0 local_blocks=0", 16);
  test("B=1 T=140 Hq=1 Hkv=1 D=128 top_k=32 init_blocks=3 local_blocks=0", 1);
  test("B=1 T=60 Hq=2 Hkv=2 D=64 top_k=5 init_blocks=2 local_blocks=3", 8);
  test("B=2 T=1 Hq=2 Hkv=1 D=64", 16);
  test("B=1 T=15 Hq=2 Hkv=1 D=64 init_blocks=0 local_blocks=0", 16);
  s.test("B=1 T=40 Hq=2 Hkv=1 D=4 top_k=6 block_size=2 scale=300");  // importances underflow
  for (const int channels : {32, 64, 128}) {
    for (const int block_size : {16, 32, 64}) {
      for (const int group : {1, 3, 4, 16}) {
        large(text("B=2 T=", 12 * block_size + 61 + group, " Hq=", 2 * group, " Hkv=2 D=", channels, " top_k=6"),
              block_size);
      }
    }
  }
  for (const int channels : {8, 48, 96}) large(text("B=2 T=450 Hq=6 Hkv=2 top_k=6 D=", channels), 16);
  large("B=1 T=4200 Hq=16 Hkv=1 D=128", 16);
  large("B=2 T=1000 Hq=34 Hkv=2 D=300 top_k=40", 7);
  add_packed(s);
  add_refusals(s);
  add_bench(s, "nsa_select_g16", 64, 4);
  add_bench(s, "nsa_select_g4", 32, 8);
}

}  // namespace pb::ops
