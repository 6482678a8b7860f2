// Looking for folders, and making them. Internal.
#pragma once

#include <filesystem>
#include <map>
#include <string>

namespace pb::lm {

/// A broken link counts, so that reading it fails instead of the file being taken as absent.
bool is_there(const std::filesystem::path& path);

/// Makes the parents too. False if the folder was there already.
bool make_folder(const std::filesystem::path& path);

/// Contents by paths within a folder.
using SmallFiles = std::map<std::string, std::string>;
/// Makes the folders that they need.
void write_files(const std::filesystem::path& folder, const SmallFiles& files);

/// This file marks the folder of a training run, which is never read as data.
inline std::filesystem::path run_settings_file(const std::filesystem::path& folder) {
  return folder / "pullback-run.json";
}
inline bool is_run_folder(const std::filesystem::path& path) { return is_there(run_settings_file(path)); }

}  // namespace pb::lm
