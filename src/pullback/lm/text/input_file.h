// The bytes of a file that may be compressed, a pipe, or larger than memory.
#pragma once

#include <pullback/core/scoped.h>

#include <cstdio>
#include <filesystem>
#include <memory>
#include <string>

namespace pb::lm {

/// gzip and zstd are unpacked, whatever the file's name. Its errors are `InputError`s that do not name the file.
class InputFile : Pinned {
 public:
  struct Close {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  /// "-" is standard input.
  explicit InputFile(const std::filesystem::path& path);
  ~InputFile();

  /// What `read` gives next.
  std::string_view peek() const { return next_; }
  /// 64 KiB, or all that is left.
  std::string read();
  bool is_compressed() const;
  /// In place of reading: all the bytes, in a file that can seek. A pipe or a compressed file is copied for that.
  std::unique_ptr<std::FILE, Close> seekable();

 private:
  struct Streams;

  std::filesystem::path path_;
  std::unique_ptr<Streams> streams_;
  std::string next_;
};

}  // namespace pb::lm
