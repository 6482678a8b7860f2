// Examples, and the batches made of them.
#pragma once

#include <pullback/lm/mixer.h>
#include <pullback/lm/tokenizer.h>

namespace pb::lm {

struct Example {
  std::vector<Token> ids;
  /// For each id, whether the model is scored on predicting it from those before. Never so for the first.
  std::vector<bool> trained;
};

class Dataset {
 public:
  virtual ~Dataset() = default;
  virtual Index size() const = 0;
  virtual Example at(Index index) const = 0;
  /// The number of ids in an example.
  virtual Index length(Index index) const { return std::ssize(at(index).ids); }

 protected:
  void check_index(Index index) const;
};

/// The documents in one stream, with an end-of-text token after each, and before the first unless it gets a BOS.
std::vector<Token> tokenize(std::span<const std::string> documents, const Tokenizer& tokenizer);

/// A hash that tells one stream from another.
std::uint64_t fingerprint(std::span<const Token> stream);

/// A stream cut into examples of `length` + 1 tokens that overlap by one, so that each token but the first is
/// predicted once. The last example may be shorter.
class TextDataset : public Dataset {
 public:
  TextDataset(std::vector<Token> stream, Index length);
  /// With no copy: `owner` keeps the tokens there.
  TextDataset(std::span<const Token> stream, std::shared_ptr<const void> owner, Index length);
  Index size() const override;
  Example at(Index index) const override;
  Index length(Index index) const override;

 private:
  std::span<const Token> stream_;
  std::shared_ptr<const void> owner_;
  Index length_;
};

struct Batch {
  Tensor ids, targets;  ///< int32 [examples, T]. Short rows are padded, with `no_target` as the target.
  Index trained = 0;    ///< The number of real targets.
  Packing packing{};
};

/// The least sizes of a batch. Padding up to them leaves the loss as it is.
struct Padding {
  Index length = 0;
  Index sequences = 0;  ///< Of a packed batch.
};

/// It does not wait for the device.
Batch make_batch(std::span<const Example> examples, Device device, Padding least = {});
/// The examples end to end in one row. The loss is that of `make_batch`.
Batch make_packed_batch(std::span<const Example> examples, Device device, Padding least = {});

/// Which examples each step takes. Every epoch has its own order, which depends only on the seed, and ends with a
/// short step if the examples do not divide evenly. So a step's number is all there is to a position in the data.
class Shuffler {
 public:
  Shuffler(Index examples, Index per_step, std::uint64_t seed);

  Index steps_per_epoch() const { return ceil_div(std::ssize(order_), per_step_); }
  /// For a step counted from 0. Valid until the next call.
  std::span<const Index> at(Index step);

 private:
  std::vector<Index> order_;
  Index per_step_, epoch_ = -1;
  std::uint64_t seed_;
};

}  // namespace pb::lm
