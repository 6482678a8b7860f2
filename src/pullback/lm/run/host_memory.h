// How much of the host's memory is free for this process. Internal.
#pragma once

#include <pullback/core/dtype.h>

#include <filesystem>

namespace pb::lm::detail {

/// In bytes: the least that the machine, the process's control groups (a container's, or a Slurm job's) and `ulimit`
/// leave. `root` is the folder that holds proc/ and sys/.
Index free_host_memory(const std::filesystem::path& root = "/");

}  // namespace pb::lm::detail
