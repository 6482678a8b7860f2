// A model before its weights are loaded.
#pragma once

#include <pullback/lm/adapter.h>

namespace pb::lm {

/// The files of a `ModelSource`, checked against each other. Opening them takes little time, so a program can read its
/// data with the tokenizer, and refuse it, before it waits for the weights.
struct ModelFiles {
  explicit ModelFiles(const ModelSource& source);

  Model load(TensorOptions options) const;

  ModelFolder base;
  std::optional<Adapter> adapter;
  Quant quant = Quant::none;
};

}  // namespace pb::lm
