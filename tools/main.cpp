#include <pullback/check/bench.h>
#include <pullback/lm/benchmarks.h>

#include "lm_commands.h"

int main(int argc, char** argv) {
  using namespace pb::cli;
  std::vector<pb::Benchmark> benchmarks = pb::runtime_benchmarks();
  for (const pb::Benchmark& benchmark : pb::lm::step_benchmarks()) benchmarks.push_back(benchmark);
  const Program program{
      .summary = "A small tensor and autograd runtime with checked gradients",
      .registry = pb::builtin_ops(),
      .commands = {train_command(), finetune_command(), eval_command(), generate_command(), merge_command(),
                   probe_command()},
      .benchmarks = benchmarks,
  };
  return run(program, argc, argv);
}
