// How PEFT names the parts of a multimodal model. It follows transformers' modules, whose nesting differs between
// versions and classes, and from that of the files. Internal.
#pragma once

#include <pullback/lm/families/tensor_names.h>

namespace pb::lm {

/// The decoder's name for a module or a tensor, or for the end of such a name: it has no "language_model".
std::string as_text_model(std::string_view name);
/// The inverse, for a text model that lies under `prefix`.
std::string under_prefix(std::string_view ours, std::string_view prefix);

/// What every nesting of a name has in common.
std::string without_wrappers(std::string_view name);
/// Whether a name in any nesting is that of another part than the text model.
bool names_foreign(std::string_view name, const TensorNames& names);
/// Whether it is that of a module of the text model that never runs.
bool names_unused(std::string_view name, const TensorNames& names);

}  // namespace pb::lm
