// The program that `pullback_add_ops` builds. This header includes nothing, so that its `main` compiles at once.
#pragma once

namespace pb {

class Registry;

namespace cli {

/// Runs `ops`, `check`, `replay` or `bench` over the ops that `add_ops` registers. See program.h for more commands.
int run_ops_program(const char* name, void (*add_ops)(Registry&), int argc, const char* const* argv);

}  // namespace cli
}  // namespace pb
