// Running a template.
#pragma once

#include <pullback/lm/jinja/parser.h>

namespace pb::lm::jinja {

/// Of two variables with one name, the later counts. Errors start with the line.
std::string render(const Node& root, const Members& variables);

}  // namespace pb::lm::jinja
