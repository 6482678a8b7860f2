#include <pullback/lm/data/untrained_rows.h>

#include <algorithm>
#include <cmath>
#include <set>

namespace pb::lm {
namespace {

/// The distance at which rows count as equal, over a row's length. That from <|im_end|> to its nearest row is 0.014 in
/// SmolLM2-135M, which cannot learn to write it, and 0.14 in the Instruct model. Ordinary tokens lie 0.3 to 0.9 apart.
constexpr double nearness = 0.08;
/// Of the locality-sensitive hash. Rows at that distance agree in a band about half the time, and so miss each other in
/// all bands once in 50,000 times. Unrelated rows agree in a band once in 17,000 times.
constexpr int bands = 16, bits_in_band = 24;

template <class A, class B>
bool is_within(std::span<const A> a, std::span<const B> b, double distance) {
  double left = distance * distance;
  for (std::size_t i = 0; i < a.size() && left >= 0; ++i) {
    const double gap = static_cast<double>(a[i]) - static_cast<double>(b[i]);
    left -= gap * gap;
  }
  return left >= 0;
}

template <class T>
class Search {
 public:
  explicit Search(const Tensor& table)
      : values_(table.data<T>()), rows_(table.rows()), width_(table.cols()), mean_(width_), origin_(width_) {
    std::vector<float> squares(width_);
    for (Index r = 0; r < rows_; ++r) {
      const T* values = row(r).data();
      for (Index c = 0; c < width_; ++c) {
        const float value = values[c];
        mean_[c] += value;
        squares[c] += value * value;
      }
    }
    for (float& sum : mean_) sum /= static_cast<float>(rows_);
    for (const float sum : squares) usual_length_ += sum / static_cast<double>(rows_);
    usual_length_ = std::sqrt(usual_length_);
    for (int band = 0; band < bands; ++band) hash_rows(band);
  }

  bool is_untrained(Index token) const {
    const auto is_near = [&](const std::vector<float>& point) {
      return is_within(row(token), std::span(point), nearness * usual_length_);
    };
    return is_near(origin_) || is_near(mean_) || has_twin(token);
  }

 private:
  struct Band {
    std::vector<std::uint32_t> hashes;
    std::vector<std::uint32_t> order;  ///< The rows, sorted by their hashes.
  };

  std::span<const T> row(Index index) const { return {values_ + index * width_, static_cast<std::size_t>(width_)}; }

  /// Each bit compares one column with that of an arbitrary row, so it splits the rows whatever their mean and scale.
  void hash_rows(int index) {
    std::array<Index, bits_in_band> columns{};
    std::array<float, bits_in_band> pivots{};
    for (int bit = 0; bit < bits_in_band; ++bit) {
      const Index serial = Index{index} * bits_in_band + bit;
      columns[bit] = serial % width_;
      pivots[bit] = row(serial * 2654435761 % rows_)[columns[bit]];
    }
    Band& band = bands_.emplace_back();
    for (Index r = 0; r < rows_; ++r) {
      const T* values = row(r).data();
      std::uint32_t hash = 0;
      for (int bit = 0; bit < bits_in_band; ++bit) hash = hash << 1 | (values[columns[bit]] > pivots[bit] ? 1 : 0);
      band.hashes.push_back(hash);
      band.order.push_back(static_cast<std::uint32_t>(r));
    }
    std::ranges::sort(band.order, {}, [&](std::uint32_t r) { return band.hashes[r]; });
  }

  bool has_twin(Index token) const {
    double square = 0;
    for (const float value : row(token)) square += value * value;
    const double reach = nearness * std::sqrt(square);
    return std::ranges::any_of(bands_, [&](const Band& band) {
      const auto hash_of = [&](std::uint32_t r) { return band.hashes[r]; };
      return std::ranges::any_of(
          std::ranges::equal_range(band.order, band.hashes[token], {}, hash_of),
          [&](Index other) { return other != token && is_within(row(token), row(other), reach); });
    });
  }

  const T* values_;
  Index rows_, width_;
  std::vector<float> mean_, origin_;
  double usual_length_ = 0;
  std::vector<Band> bands_;
};

template <class T>
std::vector<Index> search(const Tensor& table, std::vector<Index> tokens) {
  const Search<T> rows(table);
  std::erase_if(tokens, [&](Index token) { return !rows.is_untrained(token); });
  return tokens;
}

}  // namespace

std::vector<Index> untrained_rows(const Tensor& table, const std::vector<Index>& tokens) {
  return table.dtype() == DType::bf16 ? search<BFloat16>(table, tokens) : search<float>(table, tokens);
}

std::vector<Index> untrained_tokens(const ModelFolder& model, const Dataset& data) {
  std::vector<bool> is_read(model.config().vocabulary), is_written = is_read;
  for (Index i = 0; i < data.size(); ++i) {
    const Example example = data.at(i);
    for (std::size_t t = 0; t < example.ids.size(); ++t) {
      is_read.at(example.ids[t]) = true;
      if (example.trained[t]) is_written[example.ids[t]] = true;
    }
  }
  std::set<Index> found;
  const auto look_in = [&](const char* table, const std::vector<bool>& is_used) {
    std::vector<Index> used;
    for (Index token = 0; token < std::ssize(is_used); ++token) {
      if (is_used[token]) used.push_back(token);
    }
    for (const Index token : untrained_rows(model.load(table, {model.dtype()}), used)) found.insert(token);
  };
  look_in(embedding_weight, is_read);
  if (!model.config().tied) look_in(head_weight, is_written);
  return {found.begin(), found.end()};
}

}  // namespace pb::lm
