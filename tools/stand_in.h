// Outliving Open MPI's launcher for long enough to save.
#pragma once

namespace pb::cli {

/// On Ctrl-C, or when a rank fails, Open MPI's `mpirun` sends each rank's process group SIGTERM, and SIGKILL a second
/// later. No setting of a rank's can lengthen that. So rank 0 forks: the process that `mpirun` knows stays behind as a
/// stand-in, which passes on signals and the exit status and takes the SIGKILL, and only the child returns. Its
/// parent's end reaches the child as SIGUSR1. Elsewhere this does nothing. Call it before any thread starts.
void leave_stand_in();

/// Once MPI has started, keeps it from aborting that child when `mpirun` has gone. That too becomes SIGUSR1.
void outlive_launcher();

/// Whether that child should stop waiting for the other ranks: they have gone, or their last second is running out.
bool job_has_ended();

}  // namespace pb::cli
