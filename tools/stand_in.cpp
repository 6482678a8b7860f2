#include "stand_in.h"

#include <dlfcn.h>
#include <pullback/core/error.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <system_error>

#include "stop_signals.h"

namespace pb::cli {
namespace {

pid_t stand_in = 0;
std::atomic<bool> lost_connection;

[[noreturn]] void stand_in_for(pid_t child, const sigset_t& signals) {
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    const int number = sigwaitinfo(&signals, nullptr);
    // Until now the child has shared this group, so that Ctrl-Z suspends it too.
    if (number == SIGTERM) setpgid(child, child);
    if (number > 0 && number != SIGCHLD) kill(child, number);
  }
  if (WIFSIGNALED(status)) {
    std::signal(WTERMSIG(status), SIG_DFL);
    sigprocmask(SIG_UNBLOCK, &signals, nullptr);
    std::raise(WTERMSIG(status));
  }
  std::_Exit(WEXITSTATUS(status));
}

// The little of the PMIx standard's binary interface that is used, so that a build needs no header.
using Done = void (*)(int status, void* results, std::size_t count, void* callback, void* its_data, void* data);
using Handler = void (*)(std::size_t id, int event, const void* source, void* info, std::size_t infos, void* results,
                         std::size_t count, Done done, void* data);
using Register = int (*)(int* events, std::size_t count, void* info, std::size_t infos, Handler handler, void* callback,
                         void* data);
constexpr int pmix_unreachable = -25, pmix_lost_connection = -61, pmix_lost_server = -101, pmix_handled = -334;

}  // namespace

void leave_stand_in() {
  const char* rank = std::getenv("OMPI_COMM_WORLD_RANK");
  if (rank == nullptr || std::string_view(rank) != "0") return;
  sigset_t signals, usual;
  sigemptyset(&signals);
  sigaddset(&signals, SIGCHLD);
  for (const int number : StopSignals::numbers) sigaddset(&signals, number);
  std::signal(SIGCHLD, SIG_DFL);  // if it were ignored, the child's status would be lost
  sigprocmask(SIG_BLOCK, &signals, &usual);
  stand_in = getpid();
  const pid_t child = fork();
  if (child < 0) fail("cannot start rank 0: ", std::generic_category().message(errno));
  if (child > 0) stand_in_for(child, signals);
  sigprocmask(SIG_SETMASK, &usual, nullptr);
  prctl(PR_SET_PDEATHSIG, SIGUSR1);
  if (getppid() != stand_in) std::raise(SIGUSR1);
}

void outlive_launcher() {
  void* pmix = stand_in != 0 ? dlopen("libpmix.so.2", RTLD_NOW | RTLD_NOLOAD) : nullptr;
  void* add_handler = pmix != nullptr ? dlsym(pmix, "PMIx_Register_event_handler") : nullptr;
  if (add_handler == nullptr) return;
  const Handler handler = [](std::size_t, int, const void*, void*, std::size_t, void*, std::size_t, Done done,
                             void* data) {
    lost_connection = true;
    kill(getpid(), SIGUSR1);
    if (done != nullptr) done(pmix_handled, nullptr, 0, nullptr, nullptr, data);  // so Open MPI's handler never runs
  };
  static std::array events{pmix_unreachable, pmix_lost_connection, pmix_lost_server};
  reinterpret_cast<Register>(add_handler)(events.data(), events.size(), nullptr, 0, handler, nullptr, nullptr);
}

bool job_has_ended() {
  if (stand_in == 0) return false;
  if (lost_connection || getppid() != stand_in) return true;
  if (getpgrp() != getpid()) return false;  // no SIGTERM yet
  // Time for the ranks to finish a short step and stop in order, which leaves most of the second for the save.
  static const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(250);
  return std::chrono::steady_clock::now() > deadline;
}

}  // namespace pb::cli
