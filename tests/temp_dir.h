#pragma once

#include <pullback/core/error.h>
#include <pullback/core/scoped.h>

#include <cstdlib>
#include <filesystem>

namespace pb::testing {

/// A new folder, removed with its contents when the scope ends.
struct TempDir : Pinned {
  TempDir() {
    std::string name = (std::filesystem::temp_directory_path() / "pullback-test-XXXXXX").string();
    require(mkdtemp(name.data()) != nullptr, "cannot create ", name);
    path = name;
  }
  ~TempDir() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }

  std::filesystem::path path;
};

}  // namespace pb::testing
