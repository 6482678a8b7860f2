#include <pullback/cli/program.h>

int main(int argc, char** argv) {
  const pb::cli::Program program{
      .summary = "A small tensor and autograd runtime with checked gradients",
      .registry = pb::builtin_ops(),
  };
  return pb::cli::run(program, argc, argv);
}
