// Rotary tables that all layers of a decoder share, grown on demand.
#pragma once

#include <pullback/lm/model/config.h>
#include <pullback/ops/rope.h>

#include <map>
#include <mutex>

namespace pb::lm {

class RopeCache {
 public:
  RopeCache(const DecoderConfig& config, Device device)
      : theta_(config.rope_theta), scaling_(config.rope_scaling), device_(device) {}
  /// The rows of positions `start` to `start + count` - 1.
  RopeTables rows(Index start, Index count, Index rotary_size, const std::optional<Yarn>& yarn = {});

 private:
  std::vector<double> frequencies(Index rotary_size, const std::optional<Yarn>& yarn) const;

  double theta_;
  std::optional<RopeScaling> scaling_;
  Device device_;
  std::mutex mutex_;
  std::map<std::pair<Index, std::optional<Yarn>>, RopeTables> tables_;
};

}  // namespace pb::lm
