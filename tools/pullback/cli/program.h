// A program with `ops`, `check`, `replay` and `bench` for any registry of ops.
#pragma once

#include <pullback/check/timing.h>
#include <pullback/cli/command.h>
#include <pullback/core/registry.h>

namespace pb::cli {

struct Program {
  std::string name = "pullback";
  std::string summary;
  Registry registry;
  std::vector<Command> commands;      ///< Listed before the four that every program has.
  std::vector<Benchmark> benchmarks;  ///< Besides those of the ops' samples.
};

/// Runs the command that the arguments name. Returns the exit status: 0; 1 for a failed check or run; 2 for bad usage
/// or input.
int run(const Program& program, int argc, const char* const* argv);

}  // namespace pb::cli
