// What a launcher tells a process through its environment. Internal.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace pb::detail {

struct Launch {
  std::string_view mpi;  ///< Whose launcher it is, if that binds the job to one MPI.
  int ranks = 0;         ///< 0 if it does not say.
  int local_rank = 0;    ///< Among the ranks on this machine.
};

/// Looks a variable up, as `getenv` does.
using Environment = char* (*)(const char*);

std::optional<Launch> find_launch(Environment variable);

/// The entry of `CUDA_VISIBLE_DEVICES` that a rank takes. `visible` is null if that is not set.
std::string choose_gpu(const char* visible, int local_rank);

/// What shows that a GPU is present or allocated, such as "/dev/nvidia0 exists". It is empty if nothing does, and if
/// `CUDA_VISIBLE_DEVICES` hides them all.
std::string find_sign_of_gpu(Environment variable, const std::filesystem::path& devices);
/// The same for this process, as of the first call.
const std::string& expected_gpu();
/// Before the CPU is taken for want of a GPU: an `InputError` with the reason, if one is expected.
void refuse_unusable_gpu();

}  // namespace pb::detail
