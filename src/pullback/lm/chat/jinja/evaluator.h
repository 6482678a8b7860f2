// Running a template.
#pragma once

#include <pullback/lm/chat/jinja/output.h>

namespace pb::lm::jinja {

/// Of two variables with one name, the later counts. `strftime_now` formats `date`, and is undefined if that is empty.
/// Errors start with the line.
Rendering render(const Node& root, const Members& variables, std::string_view date);

}  // namespace pb::lm::jinja
