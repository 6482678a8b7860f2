// The folder of a training run. Internal.
#pragma once

#include <pullback/lm/text/folders.h>
#include <pullback/nn/communicator.h>

#include <filesystem>

namespace pb::lm {

enum class RunKind : unsigned char { pretraining, finetuning };

/// A file that shows the folder to hold a model or an adapter; empty if there is none.
std::filesystem::path find_model(const std::filesystem::path& folder);

/// Holds the folder locked against other runs. The lock ends with the object or the process, however that ends.
class RunFolder : Pinned {
 public:
  /// A new run refuses a folder that holds results, a model or an adapter; with an empty `path` it takes the next free
  /// name under runs/. A resumed one needs a folder that holds a run. In a job, rank 0 does all this, and the others
  /// learn its path.
  RunFolder(std::filesystem::path path, bool resume, RunKind kind = RunKind::pretraining,
            const Communicator& world = {});
  /// A folder that this object made is removed if it never got a result.
  ~RunFolder();

  /// Where the folder is now: it may be moved, and another run may take its name. If it was deleted, this throws.
  std::filesystem::path path() const;
  bool is_deleted() const { return locate().empty(); }
  std::filesystem::path settings() const;
  /// What the run resumes from. In pretraining, it is the model as well.
  std::filesystem::path checkpoint() const;
  bool has_checkpoint() const;
  std::filesystem::path log() const { return path() / "log.jsonl"; }
  std::filesystem::path curve() const { return path() / "loss.svg"; }
  /// A copy of the default text, if the run trains on that.
  std::filesystem::path default_text() const { return path() / "pullback-text.txt"; }

  /// Calls `write`, and again if it failed because the folder was moved meanwhile. Once a run is under way, a file that
  /// it cannot make is no longer the fault of its input, so no `InputError` leaves this.
  void update(const std::function<void()>& write) const;
  /// Says that this run is about to end, so that the next one waits for the folder and is not refused. A signal handler
  /// may call it.
  void announce_end() const noexcept;

 private:
  /// `path`, or empty.
  std::filesystem::path locate() const;
  /// The first result that the folder holds; empty if there is none.
  std::filesystem::path find_result() const;
  void claim(bool resume);
  void lock();

  std::filesystem::path path_;
  RunKind kind_;
  bool made_ = false;
  int descriptor_ = -1;
};

}  // namespace pb::lm
