// Models to train from scratch, each with settings that suit it.
#pragma once

#include <pullback/lm/model/config.h>

namespace pb::lm {

struct Preset {
  std::string name;
  DecoderConfig model;  ///< Its vocabulary is a minimum, which a tokenizer can raise.
  Index batch = 0, steps = 0, warmup = 0;
  double lr = 0;
};

const std::vector<Preset>& presets();
/// An unknown name is an `InputError` that lists the known ones.
const Preset& preset(std::string_view name);

}  // namespace pb::lm
