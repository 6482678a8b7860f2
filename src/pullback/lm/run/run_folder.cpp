#include <fcntl.h>
#include <pullback/lm/checkpoint.h>
#include <pullback/lm/run/run_folder.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <thread>

namespace pb::lm {
namespace {

namespace fs = std::filesystem;

/// A process that is killed while it saves leaves its `FileWriter`'s file, which is as large as a checkpoint.
void remove_temporaries(const fs::path& folder) {
  std::error_code error, ignored;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename().string();
    if (name.starts_with(".pullback-") && name.ends_with(".tmp")) fs::remove(entry->path(), ignored);
  }
}

}  // namespace

fs::path find_model(const fs::path& folder) {
  for (const char* name : {"adapter_config.json", "adapter_model.safetensors", "config.json", checkpoint_name}) {
    if (is_there(folder / name)) return folder / name;
  }
  return {};
}

RunFolder::RunFolder(fs::path path, bool resume, RunKind kind, const Communicator& world)
    : path_(std::move(path)), kind_(kind) {
  const std::string first = world.broadcast(path_.string());
  require<InputError>(path_ == first, "--out is ", path_.string(), ", but on rank 0 it is ", first,
                      "\n  the ranks of a job train one model; start separate runs without a launcher");
  if (world.rank() == 0) claim(resume);
  path_ = world.broadcast(path_.string());
}

void RunFolder::claim(bool resume) {
  if (resume) {
    require<InputError>(!path_.empty(), "--resume needs --out, the folder of the run");
    require<InputError>(is_run_folder(path_), path_.string(),
                        ": there is no run to resume: ", run_settings_file({}).string(),
                        " is missing\n  if the run was stopped before its first step, start it again without --resume");
  } else if (!path_.empty()) {
    made_ = make_folder(path_);
  } else {
    for (int number = 1; !made_; ++number) {
      path_ = fs::path("runs") / text(number < 10 ? "00" : number < 100 ? "0" : "", number);
      made_ = !is_there(path_) && make_folder(path_);
    }
  }
  lock();
  const fs::path result = find_result(), model = find_model(path_);
  if (!resume && !(result.empty() && model.empty())) {
    close(descriptor_);
    require<InputError>(result.empty(), path_.string(), ": the folder already holds a run's ",
                        result.filename().string(), "\n  add --resume to continue that run, or choose another --out");
    fail<InputError>(path_.string(), ": the folder already holds a model's or an adapter's ", model.filename().string(),
                     "; choose another --out");
  }
  remove_temporaries(path_);
}

RunFolder::~RunFolder() {
  try {
    if (made_ && find_result().empty()) {
      for (const fs::path& entry : {settings(), default_text(), path()}) fs::remove(entry);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it is gone, or holds something of the user's
  }
  if (descriptor_ >= 0) close(descriptor_);
}

fs::path RunFolder::locate() const {
  if (descriptor_ < 0) return path_;
  struct stat held{}, named{};
  if (fstat(descriptor_, &held) != 0) return {};
  std::error_code ignored;
  for (const fs::path& name : {path_, fs::read_symlink(text("/proc/self/fd/", descriptor_), ignored)}) {
    if (stat(name.c_str(), &named) == 0 && named.st_dev == held.st_dev && named.st_ino == held.st_ino) return name;
  }
  return held.st_nlink == 0 ? fs::path() : path_;  // some network file systems renumber a folder that has not moved
}

fs::path RunFolder::path() const {
  fs::path now = locate();
  require(!now.empty(), path_.string(), ": the run's folder was deleted while it ran");
  return now;
}

fs::path RunFolder::settings() const { return run_settings_file(path()); }
fs::path RunFolder::checkpoint() const {
  // Some readers of a model's folder take every .safetensors file in it for weights.
  return path() / (kind_ == RunKind::pretraining ? checkpoint_name : "pullback-run.checkpoint");
}

bool RunFolder::has_checkpoint() const { return is_there(checkpoint()); }

void RunFolder::update(const std::function<void()>& write) const {
  for (fs::path before = path();; before = path()) {
    try {
      return write();
    } catch (const InputError& error) {
      if (path() == before) fail(error.what());
    } catch (const Error&) {
      if (path() == before) throw;
    }
    remove_temporaries(path());
  }
}

fs::path RunFolder::find_result() const {
  for (const fs::path& file : {checkpoint(), log(), curve()}) {
    if (is_there(file)) return file;
  }
  return {};
}

void RunFolder::lock() {
  descriptor_ = open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor_ < 0) fail<InputError>(path_.string(), ": cannot open it: ", std::generic_category().message(errno));
  // Any other failure means a file system without locks, which is no reason not to train.
  while (flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    if (flock(descriptor_, LOCK_SH | LOCK_NB) != 0) {  // a run that is ending holds only a shared lock
      close(descriptor_);
      fail<InputError>(path_.string(), ": another run is using the folder");
    }
    flock(descriptor_, LOCK_UN);
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
}

void RunFolder::announce_end() const noexcept {
  if (descriptor_ >= 0) flock(descriptor_, LOCK_SH | LOCK_NB);
}

}  // namespace pb::lm
