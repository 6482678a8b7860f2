// Token mixers: the part of a decoder's layer through which positions see each other.
#pragma once

#include <pullback/lm/config.h>
#include <pullback/nn/layers.h>
#include <pullback/ops/rope.h>

#include <mutex>

namespace pb::lm {

/// Rotary tables that all layers share, grown on demand.
class RopeCache {
 public:
  RopeCache(double theta, Device device) : theta_(theta), device_(device) {}
  /// The rows of positions `start` to `start + count` - 1.
  RopeTables rows(Index start, Index count, Index rotary_size);

 private:
  double theta_;
  Device device_;
  std::mutex mutex_;
  std::map<Index, RopeTables> tables_;
};

/// Where a call's tokens stand in their sequences.
struct MixerContext {
  Index start = 0;  ///< The position of the first token.
  std::shared_ptr<RopeCache> rope;
  /// In generation, what this mixer kept of the `start` earlier tokens, to be brought up to date. Otherwise null.
  NamedTensors* state = nullptr;
};

/// Maps [B, T, width] to the same shape. Position t may depend only on positions up to t.
class Mixer : public Module {
 public:
  virtual ~Mixer() = default;
  virtual Tensor operator()(const Tensor& x, const MixerContext& context) const = 0;
};

std::vector<std::string> mixer_names();
/// An unknown name is an `InputError` that lists the known ones.
std::shared_ptr<Mixer> make_mixer(std::string_view name, const DecoderConfig& config, TensorOptions options);

/// The deviation of a decoder's initial weights.
inline constexpr double initial_deviation = 0.02;
/// A projection with no bias, from the residual stream or into it. Those into it start smaller, so that the
/// stream's variance does not grow with the depth.
Linear input_projection(const DecoderConfig& config, Index outputs, TensorOptions options);
Linear output_projection(const DecoderConfig& config, Index inputs, TensorOptions options);

}  // namespace pb::lm
