#include "job.h"

#include <pullback/lm/trainer.h>

#include "stand_in.h"

namespace pb::cli {
namespace {

Communicator world;

}  // namespace

const Communicator& job() { return world; }

int as_rank(const std::function<int()>& work) {
  leave_stand_in();
  world = Communicator::join(job_has_ended);
  if (!world) return work();
  outlive_launcher();
  const std::string name = text("rank ", world.rank(), " of ", world.size(), ": ");
  try {
    const int status = work();
    if (job_has_ended()) return status;
    world.leave();
    return world.rank() == 0 ? status : 0;
  } catch (const lm::Diverged&) {  // on all ranks at once, so they can leave in order
    world.leave();
    if (world.rank() == 0) throw;
    return 0;
  } catch (Error& error) {
    error.wrap(name);
    throw;
  } catch (const std::bad_alloc&) {
    fail(name, "out of memory on the host");
  } catch (const std::exception& error) {
    fail(name, error.what());
  }
}

}  // namespace pb::cli
