// Stands in for backends/cuda/ in a build without it.
#include <pullback/backends/external_stream.h>
#include <pullback/core/capture.h>

namespace pb {

const std::string& why_no_cuda() {
  static const auto* const reason = new std::string("this build has no CUDA backend; rebuild with PULLBACK_CUDA=ON");
  return *reason;
}

Backend& detail::cuda_backend() { fail<InputError>("cuda is not available: ", why_no_cuda()); }

std::shared_ptr<CachingAllocator> detail::new_cuda_cache() {
  fail<InputError>("cuda is not available: ", why_no_cuda());
}

std::function<void(Stream)> detail::record_cuda_graph(const std::function<void(Stream)>& /*work*/) {
  fail<InputError>("cuda is not available: ", why_no_cuda());
}

detail::ExternalStream::ExternalStream(int gpu, Stream stream) : stream_(stream), gpu_(gpu) { cuda_backend(); }
detail::ExternalStream::~ExternalStream() = default;
const detail::ExternalStream* detail::ExternalStream::current() { return nullptr; }
bool detail::ExternalStream::is_captured() const { return false; }
std::shared_ptr<Allocator> detail::ExternalStream::cache() const { return cuda_backend().allocator(); }

}  // namespace pb
