// The commands that every program has.
#pragma once

#include <pullback/cli/program.h>

namespace pb::cli {

std::vector<Command> builtin_commands();

}  // namespace pb::cli
