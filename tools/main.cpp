#include <fcntl.h>
#include <pullback/check/bench.h>
#include <pullback/lm/run/benchmarks.h>
#include <unistd.h>

#include <csignal>

#include "job.h"
#include "lm_commands.h"
#include "resnet_benchmark.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace {

/// A step on the CPU frees what the next one allocates. Left alone, glibc hands that memory back to the system, and
/// each of its pages faults again.
void keep_freed_memory() {
#ifdef __GLIBC__
  mallopt(M_MMAP_THRESHOLD, 32 << 20);  // the most that it accepts
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
#endif
}

/// A file that took the number of a closed standard stream would receive all that the program prints.
void fill_closed_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
}

}  // namespace

int main(int argc, char** argv) {
  using namespace pb::cli;
  std::signal(SIGXFSZ, SIG_IGN);  // a write past `ulimit -f` then fails with a message, as on a full disk
  fill_closed_streams();
  keep_freed_memory();
  std::vector<pb::Benchmark> benchmarks = pb::runtime_benchmarks();
  for (const pb::Benchmark& benchmark : pb::lm::step_benchmarks()) benchmarks.push_back(benchmark);
  benchmarks.push_back(resnet_benchmark());
  const Program program{
      .summary = "A small tensor and autograd runtime with checked gradients",
      .registry = pb::builtin_ops(),
      .commands = {train_command(), finetune_command(), eval_command(), generate_command(), merge_command(),
                   probe_command()},
      .benchmarks = benchmarks,
  };
  const int status = run(program, argc, argv);
  if (status != 0) job().abort(status);
  return status;
}
