#include <pullback/lm/data/overlap.h>

#include <unordered_map>

namespace pb::lm::detail {
namespace {

/// Counts how many of the hashes that were added have been seen since.
class HashCounter {
 public:
  void add(std::uint64_t hash) {
    ++unseen_[hash];
    ++added_;
    might_be_[hash >> shift] = true;
  }
  void see(std::uint64_t hash) {
    if (!might_be_[hash >> shift]) return;
    if (const auto found = unseen_.extract(hash)) seen_ += found.mapped();
  }
  double share() const { return static_cast<double>(seen_) / static_cast<double>(std::max<Index>(added_, 1)); }

 private:
  static constexpr int shift = 46;
  std::vector<bool> might_be_ = std::vector<bool>(std::size_t{1} << (64 - shift));  // spares most tokens the table
  std::unordered_map<std::uint64_t, Index> unseen_;
  Index added_ = 0, seen_ = 0;
};

/// Calls `visit` with a rolling hash (Rabin and Karp's) of each passage of `length` tokens. It leaves out the first
/// token and the last, which only mark the ends of the text.
template <class Visit>
void for_each_passage(const Dataset& rows, Index length, const Visit& visit) {
  constexpr std::uint64_t base = 0x9E3779B97F4A7C15;
  std::uint64_t hash = 0, oldest_weight = 1;
  for (Index i = 0; i < length; ++i) oldest_weight *= base;
  std::vector<std::uint64_t> window(length);
  for (Index row = 0, seen = 0, oldest = 0; row < rows.size(); ++row) {
    const std::vector<Token> ids = rows.at(row).ids;  // the first is the last of the row before
    for (std::size_t t = 1; t + (row + 1 == rows.size() ? 1 : 0) < ids.size(); ++t) {
      const auto token = static_cast<std::uint64_t>(ids[t]);
      hash = (hash + token - std::exchange(window[oldest], token) * oldest_weight) * base;
      if (++oldest == length) oldest = 0;
      if (++seen >= length) visit(hash);
    }
  }
}

}  // namespace

double shared_examples(const Dataset& part, const Dataset& all) {
  HashCounter counter;
  for (Index i = 0; i < part.size(); ++i) counter.add(fingerprint(part.at(i).ids));
  for (Index i = 0; i < all.size(); ++i) counter.see(fingerprint(all.at(i).ids));
  return counter.share();
}

double shared_text(const Dataset& part, const Dataset& all) {
  constexpr Index longest = 256, most_passages = 1024;  // long enough not to recur by chance
  Index tokens = -1;
  for (Index row = 0; row < part.size(); ++row) tokens += part.length(row) - 1;
  if (tokens < 1) return 0;
  const Index length = std::min(longest, tokens), stride = ceil_div(tokens, most_passages);
  HashCounter counter;
  Index start = 0;
  for_each_passage(part, length, [&](std::uint64_t hash) {
    if (start++ % stride == 0) counter.add(hash);
  });
  for_each_passage(all, length, [&](std::uint64_t hash) { counter.see(hash); });
  return counter.share();
}

}  // namespace pb::lm::detail
