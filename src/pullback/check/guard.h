// Catching kernels that stray outside their tensors, or leave them unwritten. Internal.
#pragma once

#include <pullback/core/tensor.h>

#include <optional>

namespace pb {

/// While it lasts, this thread's new tensors on `device` are filled with NaN and lie between bands of NaN. So a stray
/// read or an unwritten element shows in the results, and a stray write shows in a band.
class MemoryGuard {
 public:
  explicit MemoryGuard(Device device);

  /// False under `PULLBACK_NO_CACHE=1`, which leaves allocations exact for a sanitizer to watch.
  static bool enabled();

  /// Ends the guard, and says which band was written to, if any. A tensor among `known` is called by its name.
  std::optional<std::string> finish(const NamedTensors& known = {});

 private:
  class Banded;
  std::shared_ptr<Banded> allocator_;
  std::optional<AllocatorScope> scope_;
};

}  // namespace pb
