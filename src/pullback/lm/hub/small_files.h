// The files that other programs look for beside the weights of a model or an adapter. Internal.
#pragma once

#include <pullback/lm/hub/model_folder.h>
#include <pullback/lm/text/folders.h>
#include <pullback/lm/tokenizer/tokenizer_config.h>

namespace pb::lm {

inline constexpr const char* template_name = "chat_template.jinja";

/// With the base's variants, such as that for tools, if it is the base's own template and has none.
StoredTemplate with_variants(StoredTemplate chat, const ModelFolder& base);

/// The tokenizer's, and the chat template's. `chat` takes the place of the base's template, and its end of turn joins
/// the EOS ids of generation_config.json.
SmallFiles tokenizer_files(const ModelFolder& base, const std::optional<StoredTemplate>& chat);
/// Those, and all else but the weights of a model in `dtype`.
SmallFiles whole_model_files(const ModelFolder& base, const std::optional<StoredTemplate>& chat, DType dtype);

/// An `InputError` if `folder` has a file that these would overwrite, or that would be taken for one of them.
void require_room(const std::filesystem::path& folder, const SmallFiles& files);

}  // namespace pb::lm
