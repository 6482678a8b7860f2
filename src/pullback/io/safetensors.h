// The safetensors format: the size of a JSON header, the header, then the tensors' bytes.
#pragma once

#include <pullback/core/tensor.h>
#include <pullback/io/file.h>

namespace pb {

using Metadata = std::map<std::string, std::string, std::less<>>;

/// An open file. Opening checks the whole header, and reads no tensor. Whatever is wrong with a file, or missing from
/// it, is an `InputError` that names the file, the place and the cause.
class Safetensors {
 public:
  static constexpr Index max_header_bytes = 100'000'000;

  explicit Safetensors(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  const Metadata& metadata() const { return metadata_; }
  /// In alphabetical order.
  std::vector<std::string> names() const;
  bool contains(std::string_view name) const { return entries_.contains(name); }

  const Shape& shape(std::string_view name) const { return entry(name).shape; }
  /// The dtype that `load` gives: the stored one, but fp32 for F16.
  DType dtype(std::string_view name) const { return entry(name).dtype; }
  /// A copy, which outlives the file.
  Tensor load(std::string_view name, Device device = Device::cpu) const;

 private:
  struct Entry {
    Shape shape;
    DType dtype = DType::fp32;
    bool is_half = false;
    Index begin = 0, end = 0;
  };
  const Entry& entry(std::string_view name) const;
  void read_header();
  void check_layout() const;

  std::filesystem::path path_;
  std::shared_ptr<const MappedFile> file_;
  std::string_view data_;
  std::map<std::string, Entry, std::less<>> entries_;
  Metadata metadata_;
};

/// Replaces the file whole, or not at all. The tensors may have any device and strides, and pass through the host one
/// at a time.
void save_safetensors(const std::filesystem::path& path, const NamedTensors& tensors, const Metadata& metadata = {});

}  // namespace pb
