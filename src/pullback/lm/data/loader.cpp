#include <pullback/lm/data/loader.h>

#include <bit>
#include <numeric>

namespace pb::lm::detail {
namespace {

Index rows_per_step(const Loader::Options& o) {
  require<InputError>(o.batch > 0 && o.accumulate > 0 && o.batch <= INT32_MAX / o.accumulate / o.ranks,
                      "batch and accumulate must be positive, with a product below 2^31; got ", o.batch, " and ",
                      o.accumulate);
  return o.batch * o.accumulate * o.ranks;
}

/// The length of the examples' inputs, end to end or in rows.
Index length_of(const Dataset& data, std::span<const Index> examples, bool packed) {
  Index total = 0;
  for (const Index example : examples) {
    const Index inputs = data.length(example) - 1;
    total = packed ? total + inputs : std::max(total, inputs);
  }
  return std::max<Index>(total, 1);
}

Index power_of_two_within(Index n) { return static_cast<Index>(std::bit_floor(static_cast<std::uint64_t>(n))); }

}  // namespace

Loader::Loader(std::shared_ptr<const Dataset> data, const Options& options)
    : data_(std::move(data)), options_(options), shuffler_(data_->size(), rows_per_step(options), options.seed) {
  std::vector<Index> all(data_->size());
  std::iota(all.begin(), all.end(), 0);
  longest_.resize(std::min(options.batch, data_->size()));
  const auto length = [&](Index example) { return data_->length(example); };
  std::ranges::partial_sort_copy(all, longest_, std::greater(), length, length);
}

std::vector<Loader::Indices> Loader::parts(Index step) {
  const Indices chosen = shuffler_.at(step);
  std::vector<Indices> all;
  const Index stride = options_.batch * options_.ranks;
  for (Index first = options_.batch * options_.rank; first < std::ssize(chosen); first += stride) {
    all.push_back(chosen.subspan(first, std::min(options_.batch, std::ssize(chosen) - first)));
  }
  return all;
}

Index Loader::padded_length(Indices part) const {
  const bool packed = packs(part);
  const Index length = length_of(*data_, part, packed), rows = packed ? 1 : std::ssize(part);
  if (!options_.pad) return length;
  const Index spacing = std::max(power_of_two_within(length) / 8, ceil_div(64, power_of_two_within(rows)));
  return std::min(round_up(length, spacing), length_of(*data_, longest_, packed));
}

Batch Loader::make(Indices part) const {
  std::vector<Example> examples;
  for (const Index example : part) examples.push_back(data_->at(example));
  if (!packs(part)) return make_batch(examples, Device::cpu, {padded_length(part)});
  return make_packed_batch(examples, Device::cpu, {padded_length(part), options_.pad ? std::ssize(longest_) : 0});
}

std::vector<Batch> Loader::at(Index step) {
  std::vector<Batch> made;
  for (const Indices part : parts(step)) made.push_back(make(part));
  return made;
}

Index Loader::tokens_at(Index step) { return length_of(*data_, shuffler_.at(step), true); }

std::optional<Batch> Loader::largest_after(Index first, Index end) {
  constexpr Index most_examples = Index{1} << 20;
  const std::vector<Indices> next = parts(first);
  const Index opening = next.empty() ? 0 : tokens(next[0]), bound = tokens(longest_);
  if (opening >= bound) return std::nullopt;
  if (end - first > most_examples / rows_per_step(options_)) return make(longest_);

  std::vector<Index> largest;
  Index most = opening;
  for (Index step = first; step < end && most < bound; ++step) {
    for (const Indices part : parts(step)) {
      if (tokens(part) <= most) continue;
      most = tokens(part);
      largest.assign(part.begin(), part.end());
    }
  }
  return largest.empty() ? std::nullopt : std::optional(make(largest));
}

}  // namespace pb::lm::detail
