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
  /// A stored tensor whose name starts with one of these belongs to another part of the model, such as a vision tower.
  /// It is not loaded, and a saved folder carries it along unchanged.
  std::vector<std::string> foreign{};
  /// The starts of our names for modules of the text model that never run. Their tensors may be stored or not, and
  /// count as foreign there. An adapter's tensors for them are ignored.
  std::vector<std::string> unused{};
  /// What may stand for "model." in an adapter, after PEFT's "base_model.model.". PEFT follows transformers' modules,
  /// not the files. The first is written.
  std::vector<std::string> adapter_prefixes{"model."};

  /// Puts in use the first prefix under which the files hold the embedding, if there is one.
  void choose_prefix(const std::function<bool(const std::string&)>& is_stored);

  std::string stored(std::string_view ours) const;
  /// The inverse. Empty for a name that `stored` never gives.
  std::string ours(std::string_view stored) const;
  bool skips(std::string_view stored) const;
  bool is_foreign(std::string_view stored) const;
};

}  // namespace pb::lm
