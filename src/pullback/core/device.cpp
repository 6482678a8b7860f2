#include <pullback/core/device.h>

namespace pb {

Backend& backend(Device device) {
  if (device == Device::cpu) return detail::cpu_backend();
  return detail::cuda_backend();
}

StreamScope::StreamScope(Stream stream) : lane_(detail::current_lane, backend(Device::cuda).open_lane(stream)) {}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has shown that the backend exists
StreamScope::~StreamScope() { backend(Device::cuda).close_lane(detail::current_lane, lane_.previous()); }

}  // namespace pb
