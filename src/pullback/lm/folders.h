// Finding and making the folders of models.
#pragma once

#include <filesystem>

namespace pb::lm {

/// A broken link counts, so that reading it fails instead of the file being taken as absent.
bool is_there(const std::filesystem::path& path);

/// Makes the parents too. False if the folder was there already.
bool make_folder(const std::filesystem::path& path);

/// `name` if it is a path that exists. Otherwise, for a hub name such as "Qwen/Qwen2.5-1.5B", its main revision in
/// the Hugging Face cache. Nothing is downloaded: the `InputError` for a name that is not there gives the command.
std::filesystem::path find_folder(const std::filesystem::path& name);

}  // namespace pb::lm
