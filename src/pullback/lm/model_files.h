// A model before its weights are loaded.
#pragma once

#include <pullback/lm/adapter.h>
#include <pullback/lm/chat_template.h>

namespace pb::lm {

/// The files of a `ModelSource`, checked against each other. Opening them takes little time, so a program can read its
/// data with the tokenizer, and refuse it, before it waits for the weights.
struct ModelFiles {
  explicit ModelFiles(const ModelSource& source);

  Model load(TensorOptions options) const;

  /// The template in `file`, else the adapter's, else the base's.
  std::optional<ChatTemplate> own_chat_template(const std::optional<std::filesystem::path>& file = {}) const;
  /// The same, but a model of bytes that has none gets the built-in one.
  std::optional<ChatTemplate> chat_template(const std::optional<std::filesystem::path>& file = {}) const;

  ModelFolder base;
  std::optional<Adapter> adapter;
  Quant quant = Quant::none;
};

}  // namespace pb::lm
