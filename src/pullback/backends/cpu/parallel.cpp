#include <omp.h>
#include <pullback/backends/cpu/parallel.h>
#include <pullback/core/settings.h>

#include <atomic>
#include <exception>

namespace pb {
namespace {

constinit std::atomic<int> thread_count = 0;

}  // namespace

int cpu_threads() { return thread_count > 0 ? thread_count.load() : omp_get_max_threads(); }

void set_cpu_threads(int count) {
  constexpr int most = 4096;  // OpenMP ends the process if it cannot start a thread
  require(count >= 0 && count <= most, "set_cpu_threads: count must be from 0 to ", most, ", got ", count);
  thread_count = count;
}

}  // namespace pb

namespace pb::cpu {

void run_chunks(Index count, Index grain, const std::function<void(Index, Index)>& body) {
  grain = std::max<Index>(grain, 1);
  const Index chunks = ceil_div(count, grain);
  // An exception cannot leave a parallel region. Keeping the earliest chunk's gives the same error on every run.
  std::exception_ptr error;
  Index failed_chunk = chunks;
#pragma omp parallel for schedule(dynamic) num_threads(cpu_threads())
  for (Index chunk = 0; chunk < chunks; ++chunk) {
    try {
      body(chunk * grain, std::min(count, (chunk + 1) * grain));
    } catch (...) {
#pragma omp critical(pullback_chunk_error)
      if (chunk < failed_chunk) {
        failed_chunk = chunk;
        error = std::current_exception();
      }
    }
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace pb::cpu
