#include <pullback/core/generator.h>
#include <pullback/lm/dataset.h>
#include <pullback/lm/decoder.h>

#include <numeric>

namespace pb::lm {
namespace {

void check(const Example& example) {
  require(!example.ids.empty() && example.ids.size() == example.trained.size(), "batch: an example has ",
          example.ids.size(), " ids and ", example.trained.size(), " marks; it needs as many of each, and at least 1");
}

}  // namespace

std::vector<Token> tokenize(std::span<const std::string> documents, const Tokenizer& tokenizer) {
  const std::vector<Token> frame = tokenizer.encode("");
  std::vector<Token> stream;
  if (frame.empty() || frame.front() != tokenizer.start_of_text()) stream.push_back(tokenizer.end_of_text());
  for (const std::string& document : documents) {
    std::vector<Token> tokens = tokenizer.encode(document);
    tokens.push_back(tokenizer.end_of_text());
    stream.insert(stream.end(), tokens.begin(), tokens.end());
  }
  return stream;
}

std::uint64_t fingerprint(std::span<const Token> stream) {
  std::uint64_t hash = 0xCBF29CE484222325;  // FNV-1a, a token at a time
  for (const Token token : stream) hash = (hash ^ static_cast<std::uint32_t>(token)) * 0x100000001B3;
  return hash;
}

void Dataset::check_index(Index index) const {
  require(index >= 0 && index < size(), "dataset: there is no example ", index, " among ", size());
}

TextDataset::TextDataset(std::vector<Token> stream, Index length) : TextDataset(stream, nullptr, length) {
  owner_ = std::make_shared<std::vector<Token>>(std::move(stream));  // moving leaves the tokens where they are
}

TextDataset::TextDataset(std::span<const Token> stream, std::shared_ptr<const void> owner, Index length)
    : stream_(stream), owner_(std::move(owner)), length_(std::min(length, std::ssize(stream))) {
  require<InputError>(length > 0, "the length of an example must be positive, got ", length);
}

Index TextDataset::size() const { return stream_.empty() ? 0 : ceil_div(std::ssize(stream_) - 1, length_); }

Index TextDataset::length(Index index) const {
  check_index(index);
  return std::min(length_ + 1, std::ssize(stream_) - index * length_);
}

Example TextDataset::at(Index index) const {
  const Index count = length(index), start = index * length_;
  Example example{{stream_.begin() + start, stream_.begin() + start + count}, std::vector<bool>(count, true)};
  example.trained[0] = false;
  return example;
}

Batch make_batch(std::span<const Example> examples, Device device, Padding least) {
  std::size_t length = std::max<Index>(least.length, 1);
  for (const Example& example : examples) {
    check(example);
    length = std::max(length, example.ids.size() - 1);
  }
  std::vector<Token> ids(examples.size() * length, 0), targets(ids.size(), no_target);
  Index trained = 0;
  for (std::size_t row = 0; row < examples.size(); ++row) {
    const Example& example = examples[row];
    for (std::size_t t = 0; t + 1 < example.ids.size(); ++t) {
      ids[row * length + t] = example.ids[t];
      if (!example.trained[t + 1]) continue;
      targets[row * length + t] = example.ids[t + 1];
      ++trained;
    }
  }
  const Shape shape{std::ssize(examples), static_cast<Index>(length)};
  return {tensor(ids, shape, device), tensor(targets, shape, device), trained};
}

Batch make_packed_batch(std::span<const Example> examples, Device device, Padding least) {
  std::vector<Token> ids, targets, positions, offsets{0};
  Index trained = 0;
  for (const Example& example : examples) {
    check(example);
    for (std::size_t t = 0; t + 1 < example.ids.size(); ++t) {
      ids.push_back(example.ids[t]);
      targets.push_back(example.trained[t + 1] ? example.ids[t + 1] : no_target);
      positions.push_back(static_cast<Token>(t));
      trained += example.trained[t + 1] ? 1 : 0;
    }
    offsets.push_back(static_cast<Token>(ids.size()));
  }
  if (examples.size() == 1 || ids.empty()) return make_batch(examples, device, least);
  const Shape shape{1, std::max(std::ssize(ids), least.length)};
  offsets.resize(std::max(std::ssize(offsets), least.sequences + 1), static_cast<Token>(ids.size()));
  ids.resize(shape[1], 0);
  targets.resize(shape[1], no_target);
  positions.resize(shape[1], 0);
  return {tensor(ids, shape, device),
          tensor(targets, shape, device),
          trained,
          {tensor(offsets, {std::ssize(offsets)}, device), tensor(positions, shape, device)}};
}

Shuffler::Shuffler(Index examples, Index per_step, std::uint64_t seed) : per_step_(per_step), seed_(seed) {
  require<InputError>(examples > 0, "there are no examples to train on");
  require<InputError>(per_step > 0, "a step must take at least one example, got ", per_step);
  order_.resize(examples);
}

std::span<const Index> Shuffler::at(Index step) {
  if (const Index epoch = step / steps_per_epoch(); epoch != epoch_) {
    // std::shuffle differs between standard libraries. Draws count down from the top, away from the generator's.
    std::iota(order_.begin(), order_.end(), 0);
    for (std::size_t i = order_.size() - 1; i > 0; --i) {
      const RandomBits bits = philox(seed_, ~static_cast<std::uint64_t>(epoch), i);
      std::swap(order_[i], order_[(std::uint64_t{bits.word[0]} << 32 | bits.word[1]) % (i + 1)]);
    }
    epoch_ = epoch;
  }
  const Index first = step % steps_per_epoch() * per_step_;
  return std::span(order_).subspan(first, std::min(per_step_, std::ssize(order_) - first));
}

}  // namespace pb::lm
