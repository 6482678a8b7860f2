// What the tests of all token mixers share.
#pragma once

#include <pullback/autograd/tape.h>
#include <pullback/check/gradcheck.h>

#include "lm/small_model.h"

namespace pb::testing {

/// The settings that `config` gives a mixer of this kind.
template <class Kind>
Kind settings_of(lm::DecoderConfig config) {
  config.layers = {Kind::kind};
  return std::get<Kind>(describe(config).layers[0].mixer);
}

/// A mixer on its own, with its initial weights.
std::shared_ptr<lm::Mixer> new_mixer(std::string_view name, const lm::DecoderConfig& config, TensorOptions options);

/// [1, count] tokens of `small_config`, at most 19.
Tensor some_ids(Index count, Device device = Device::cpu);

/// The report has no failure, and at least `least` passes.
void check_passed(const Report& report, Index least);

/// With large random weights in fp32, the mixer has the output and the gradients of `plain(weights, x)`.
void check_against_plain_ops(std::string_view name, const lm::DecoderConfig& config, Device device,
                             const std::function<Tensor(const NamedTensors&, const Tensor&)>& plain);

/// Each decoder passes gradcheck on `length` tokens.
void check_decoder_gradients(const std::vector<lm::DecoderConfig>& configs, Index length);

/// Fed through a cache, `counts` tokens at a time, the ids give the states of one whole forward. Returns the bytes that
/// the first layer kept after each call.
std::vector<Index> check_decoder_cache(const lm::Decoder& model, const Tensor& ids, const std::vector<Index>& counts,
                                       double tolerance);

/// As `check_decoder_cache` for a mixer: first `prompt` tokens, and then 1 to `most` at a time. `after` sees the state,
/// and the tokens so far.
void check_mixer_cache(const lm::Mixer& mixer, const Tensor& x, Index prompt, Index most, double tolerance,
                       const std::function<void(const NamedTensors&, Index)>& after = {});

/// A row of `length` tokens, whose sequences start at `offsets`; those after the last offset are padding.
lm::Packing packing_of(const std::vector<int>& offsets, Index length, Device device);

/// Packed in one row, the sequences have the states that they have alone.
void check_packing(const lm::Decoder& model, const Tensor& ids, const std::vector<int>& offsets, double tolerance);

/// Neither form of recomputation changes a bit of any gradient. Returns the gradients.
Gradients check_recomputation(const lm::Decoder& model, const Tensor& ids, const lm::Packing& packing = {});

/// A model that is saved and loaded computes the same bits. Returns the first mixer that was loaded.
lm::MixerConfig check_checkpoint(lm::DecoderConfig config);

}  // namespace pb::testing
