#include <pullback/cli/ops_program.h>
#include <pullback/cli/program.h>
#include <pullback/io/printable.h>

#include <iostream>

namespace pb::cli {

int run_ops_program(const char* name, void (*add_ops)(Registry&), int argc, const char* const* argv) {
  Program program{.name = name, .summary = text("Checks and times the ops of ", name)};
  try {
    add_ops(program.registry);
  } catch (const Error& error) {  // a malformed op, or two with one name
    std::cerr << name << ": " << printable(error.what()) << '\n';
    return 1;
  }
  return run(program, argc, argv);
}

}  // namespace pb::cli
