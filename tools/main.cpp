#include "lm_commands.h"

int main(int argc, char** argv) {
  using namespace pb::cli;
  const Program program{
      .summary = "A small tensor and autograd runtime with checked gradients",
      .registry = pb::builtin_ops(),
      .commands = {train_command(), eval_command(), generate_command()},
      .benchmarks = model_benchmarks(),
  };
  return run(program, argc, argv);
}
