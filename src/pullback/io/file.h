// Reading files, and writing them so that a failure loses nothing.
#pragma once

#include <pullback/core/error.h>
#include <pullback/core/scoped.h>

#include <filesystem>

namespace pb {

/// All the bytes of a file or a pipe. One that cannot be read is an `InputError`.
std::string read_file(const std::filesystem::path& path);

/// A regular file, mapped read-only. One that cannot be read is an `InputError`.
class MappedFile : Pinned {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  ~MappedFile();

  std::string_view bytes() const { return bytes_; }

 private:
  std::string_view bytes_;
};

/// Writes under a temporary name beside `path`. Until `commit` succeeds, whatever is at `path` stays as it was.
class FileWriter : Pinned {
 public:
  explicit FileWriter(std::filesystem::path path);
  ~FileWriter();

  void write(std::string_view bytes);
  /// Flushes the file to the disk and gives it its name.
  void commit();

 private:
  std::filesystem::path path_, temporary_;
  int descriptor_ = -1;
};

/// Replaces the file whole, or not at all.
void write_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace pb
