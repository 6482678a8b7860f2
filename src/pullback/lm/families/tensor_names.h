// How a family's files name the decoder's tensors. Loading, merging and saving all go through it.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace pb::lm {

struct TensorNames {
  /// What may stand in the files for the decoder's "model.". The first is in use.
  std::vector<std::string> prefixes{"model."};
  /// A stored tensor whose name holds one of these is no part of the decoder, and is neither read nor written.
  std::vector<std::string> skipped{};

  /// Puts in use the first prefix under which the files hold the embedding, if there is one.
  void choose_prefix(const std::function<bool(const std::string&)>& is_stored);

  std::string stored(std::string_view ours) const;
  /// The inverse. Empty for a name that `stored` never gives.
  std::string ours(std::string_view stored) const;
  bool skips(std::string_view stored) const;
};

}  // namespace pb::lm
