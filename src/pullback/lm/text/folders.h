// Finding and making the folders of models. Internal.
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

/// `name` if it is a path that exists. Otherwise, for a hub name such as "Qwen/Qwen2.5-1.5B", its main revision in
/// the Hugging Face cache. Nothing is downloaded: the `InputError` for a name that is not there gives the command.
/// The cache must hold weights or, for a caller that reads none, the file `needed`.
std::filesystem::path find_folder(const std::filesystem::path& name, const char* needed = nullptr);

/// The hub name of a folder in a Hugging Face cache, and any other `name` as it is.
std::string hub_name_or_path(const std::filesystem::path& name);

}  // namespace pb::lm
