// Finding what a user names, on the disk or in the Hugging Face cache.
#pragma once

#include <pullback/lm/chat/chat_template.h>

namespace pb::lm {

/// `name` if it is a path that exists. Otherwise, for a hub name such as "Qwen/Qwen2.5-1.5B", its main revision in
/// the Hugging Face cache. Nothing is downloaded: the `InputError` for a name that is not there gives the command.
/// The cache must hold weights or, for a caller that reads none, the file `needed`. If it has only the
/// config.json of a model that is not supported, the error says that instead.
std::filesystem::path find_folder(const std::filesystem::path& name, const char* needed = nullptr);

/// The hub name of a folder in a Hugging Face cache, and any other `name` as it is.
std::string hub_name_or_path(const std::filesystem::path& name);

/// What --chat-template names: a template's file, a tokenizer_config.json, a model's folder or hub name, or "chatml".
/// It sees the special tokens of the model in `folder`, if one is given.
ChatTemplate find_chat_template(const std::filesystem::path& name, const std::filesystem::path& folder = {});

}  // namespace pb::lm
