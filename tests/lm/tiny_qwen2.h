// A small model, its adapter and their losses, made by transformers, bitsandbytes and PEFT.
#pragma once

#include <pullback/io/safetensors.h>

#include <nlohmann/json.hpp>

#include "testing.h"

namespace pb::testing {

inline std::filesystem::path tiny_qwen2() { return std::filesystem::absolute("tests/cases/tiny-qwen2"); }

inline nlohmann::json read_json(const std::filesystem::path& file) { return nlohmann::json::parse(read_file(file)); }

inline NamedTensors read_tensors(const std::filesystem::path& path) {
  const Safetensors file(path);
  NamedTensors all;
  for (const std::string& name : file.names()) all[name] = file.load(name);
  return all;
}

/// The files of a folder, to be changed.
struct FolderCopy : TempDir {
  explicit FolderCopy(const std::filesystem::path& folder = tiny_qwen2()) {
    for (const auto& entry : std::filesystem::directory_iterator(folder)) {
      if (entry.is_regular_file()) write_file(path / entry.path().filename(), read_file(entry.path()));
    }
  }

  /// `changes` is a JSON merge patch.
  void patch(const char* file, const char* changes) const {
    nlohmann::json fields = read_json(path / file);
    fields.merge_patch(nlohmann::json::parse(changes));
    write_file(path / file, fields.dump());
  }
  void edit(const char* file, const std::function<void(NamedTensors&)>& change) const {
    NamedTensors tensors = read_tensors(path / file);
    change(tensors);
    save_safetensors(path / file, tensors);
  }
};

}  // namespace pb::testing
