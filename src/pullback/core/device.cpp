#include <pullback/core/device.h>

namespace pb {

Backend& backend(Device device) {
  if (device == Device::cpu) return detail::cpu_backend();
  return detail::cuda_backend();
}

}  // namespace pb
