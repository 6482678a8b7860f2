// A model before its weights are loaded.
#pragma once

#include <pullback/lm/adapter.h>
#include <pullback/lm/chat/chat_template.h>
#include <pullback/lm/tokenizer/tokenizer_config.h>

namespace pb::lm {

/// The files of a `ModelSource`, checked against each other. Opening them takes little time, so a program can read its
/// data with the tokenizer, and refuse it, before it waits for the weights.
struct ModelFiles {
  /// Without `adapter_tokenizer`, the tokenizer is the base's even if the adapter has one.
  explicit ModelFiles(const ModelSource& source, bool adapter_tokenizer = true);

  Model load(TensorOptions options) const;

  /// The weights that the adapter was trained on, if there is one and it tells.
  std::optional<Quant> trained_on() const;

  /// The one that pullback or another trainer saved with the adapter. It is read now, but not parsed.
  std::optional<StoredTemplate> adapter_template() const;
  /// The template that `file` names (see `find_chat_template`), else the adapter's, else the base's.
  std::optional<ChatTemplate> own_chat_template(const std::optional<std::filesystem::path>& file = {}) const;
  /// The same, but a model of bytes that has none gets the built-in one.
  std::optional<ChatTemplate> chat_template(const std::optional<std::filesystem::path>& file = {}) const;

  std::optional<Adapter> adapter;
  ModelFolder base;  ///< With the adapter's overlay.
  Quant quant = Quant::none;
};

}  // namespace pb::lm
