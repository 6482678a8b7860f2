// A model's tensors, in one safetensors file or several. Internal.
#pragma once

#include <pullback/io/safetensors.h>

namespace pb::lm {

/// Opening reads headers only. Whatever is wrong is an `InputError` that names the file.
class Shards {
 public:
  /// A folder's model.safetensors, or else the files that its model.safetensors.index.json lists.
  explicit Shards(const std::filesystem::path& folder);
  explicit Shards(Safetensors file);

  /// The one file, or the index.
  const std::filesystem::path& path() const { return path_; }
  /// In alphabetical order.
  std::vector<std::string> names() const;
  bool contains(std::string_view name) const { return homes_.contains(name); }
  const Safetensors& file_of(std::string_view name) const;
  Tensor load(std::string_view name, Device device = Device::cpu) const { return file_of(name).load(name, device); }

 private:
  void add(Safetensors file);

  std::filesystem::path path_;
  std::vector<Safetensors> files_;
  std::map<std::string, std::size_t, std::less<>> homes_;
};

}  // namespace pb::lm
