// Jobs of local processes, which talk through shared memory.
#pragma once

#include "tools/process.h"

/// A test that starts a job, and is reported as skipped where it cannot.
#define MPI_TEST_CASE(name) TEST_CASE((name) * doctest::test_suite("mpi") * doctest::skip(!pb::testing::has_mpirun()))

namespace pb::testing {

/// Whether the build has Open MPI, and its launcher is on the path.
inline bool has_mpirun() {
  static const bool found = PB_TESTS_WITH_MPI && std::system("mpirun --version 2>&1 | grep -q 'Open MPI'") == 0;
  return found;
}

/// A launcher that needs no network. A job that hangs is killed, and so has no exit status.
inline Words mpirun() {
  Words words{"timeout", "--foreground", "-s", "KILL", "120", "mpirun", "--allow-run-as-root", "--oversubscribe"};
  words = words + Words{"--host", "localhost", "--bind-to", "none", "--stdin", "none"};
  words = words + Words{"--timeout", "150"};  // for a job that a failed test leaves behind
  for (const auto& [name, value] : {std::pair{"plm", "^slurm"},
                                    {"plm_rsh_agent", "false"},  // never run, but it must exist, and ssh may not
                                    {"pml", "ob1"},
                                    {"btl", "self,vader"},
                                    {"btl_vader_single_copy_mechanism", "none"},
                                    {"oob_tcp_if_include", "lo"}}) {
    words = words + Words{"--mca", name, value};
  }
  if (sanitized) words = words + Words{"-x", "LSAN_OPTIONS=detect_leaks=0"};  // Open MPI leaks
  return Words{"env", "NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1"} + words;
}

inline Words ranks(int count, const Words& command) { return Words{"-n", text(count)} + command; }

}  // namespace pb::testing
