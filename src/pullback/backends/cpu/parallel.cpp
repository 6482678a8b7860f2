#include <pullback/backends/cpu/parallel.h>

#include <exception>

namespace pb::cpu {

void run_chunks(Index count, Index grain, const std::function<void(Index, Index)>& body) {
  grain = std::max<Index>(grain, 1);
  const Index chunks = ceil_div(count, grain);
  // An exception cannot leave a parallel region. Keeping the earliest chunk's gives the same error on every run.
  std::exception_ptr error;
  Index failed_chunk = chunks;
#pragma omp parallel for schedule(dynamic)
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
