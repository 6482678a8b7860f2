// Folders that bitsandbytes has quantised. Internal.
#pragma once

#include <pullback/lm/hub/shards.h>
#include <pullback/lm/text/json_fields.h>
#include <pullback/ops/nf4.h>

namespace pb::lm {

/// Whether a config.json says that its weights are NF4. Any other quantisation is an `InputError`.
bool declares_nf4(const JsonFields& config);

/// One matrix in NF4. Opening checks everything that `load` relies on.
class StoredNf4 {
 public:
  /// Such a folder may leave some matrices as they were.
  static bool is_in(const Shards& shards, const std::string& name);
  /// Without `shape`, it has that which the file says.
  StoredNf4(const Shards& shards, std::string name, const std::optional<Shape>& shape = {});

  const Shape& shape() const { return shape_; }
  /// The tensors that it is stored as.
  const std::vector<std::string>& parts() const { return parts_; }
  /// With double quantisation undone.
  Nf4Tensor load(const Shards& shards, Device device) const;

 private:
  std::string name_;
  Shape shape_;
  Index block_size_ = 0, nested_block_size_ = 0;  // the second is 0 without double quantisation
  double nested_offset_ = 0;
  std::vector<std::string> parts_;
};

}  // namespace pb::lm
