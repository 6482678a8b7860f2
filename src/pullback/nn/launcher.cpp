#include <pullback/core/device.h>
#include <pullback/core/error.h>
#include <pullback/nn/launcher.h>

#include <charconv>
#include <cstdlib>
#include <sstream>
#include <vector>

namespace pb::detail {

std::optional<Launch> find_launch(Environment variable) {
  const auto number = [&](const char* name) {
    const std::string_view word = variable(name) != nullptr ? variable(name) : "0";
    int value = -1;
    const char* end = std::from_chars(word.data(), word.data() + word.size(), value).ptr;
    require<InputError>(value >= 0 && end == word.data() + word.size(), name, " must be a whole number, got \"", word,
                        '"');
    return value;
  };
  // An mpirun inside a Slurm job leaves Slurm's variables set too, so it comes first.
  if (variable("OMPI_COMM_WORLD_SIZE")) {
    return Launch{"Open MPI", number("OMPI_COMM_WORLD_SIZE"), number("OMPI_COMM_WORLD_LOCAL_RANK")};
  }
  if (variable("MPI_LOCALRANKID")) return Launch{"MPICH", number("PMI_SIZE"), number("MPI_LOCALRANKID")};
  // A single task, such as an interactive shell, needs no MPI.
  if (const int tasks = number("SLURM_STEP_NUM_TASKS"); tasks > 0) {
    return tasks == 1 ? std::nullopt : std::optional(Launch{{}, tasks, number("SLURM_LOCALID")});
  }
  if (variable("PMI_SIZE") || variable("PMIX_RANK")) return Launch{{}, number("PMI_SIZE")};
  return std::nullopt;
}

// A launcher that binds GPUs gives each rank a list of its own, which the remainder stays within.
std::string choose_gpu(const char* visible, int local_rank) {
  if (visible == nullptr) return text(local_rank);
  std::vector<std::string> gpus;
  std::istringstream list(visible);
  for (std::string gpu; std::getline(list, gpu, ',') && !gpu.starts_with('-');) gpus.push_back(gpu);  // -1 ends it
  return gpus.empty() ? visible : gpus[local_rank % gpus.size()];
}

std::string find_sign_of_gpu(Environment variable, const std::filesystem::path& devices) {
  if (const char* set = variable("CUDA_VISIBLE_DEVICES")) {
    const std::string_view list = set;  // older Slurms say NoDevFiles to a job that has none
    return list.empty() || list.starts_with('-') || list == "NoDevFiles" ? "" : text("CUDA_VISIBLE_DEVICES is ", list);
  }
  // The first two list the GPUs' numbers, and the last counts them.
  for (const auto& [name, none] :
       {std::pair{"SLURM_STEP_GPUS", ""}, {"SLURM_JOB_GPUS", ""}, {"SLURM_GPUS_ON_NODE", "0"}}) {
    const std::string_view value = variable(name) != nullptr ? variable(name) : "";
    if (!value.empty() && value != none) return text(name, " is ", value);
  }
  std::error_code error;
  for (std::filesystem::directory_iterator entry(devices, error), end; !error && entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename();  // nvidiactl and the like are there without a GPU
    if (name.starts_with("nvidia") && name.find_first_of("0123456789") == 6) return entry->path().string() + " exists";
  }
  return "";
}

const std::string& expected_gpu() {
  static const std::string sign = find_sign_of_gpu([](const char* name) { return std::getenv(name); }, "/dev");
  return sign;
}

void refuse_unusable_gpu() {
  require<InputError>(has_cuda() || expected_gpu().empty(), expected_gpu(),
                      ", but there is no usable GPU: ", why_no_cuda(), "\n  to run on the CPU, give --device cpu");
}

}  // namespace pb::detail
