#include "testing.h"

#include <cmath>
#include <limits>

namespace pb::testing {

std::string missing_from_error(const std::function<void()>& f, const std::vector<std::string>& words) {
  try {
    f();
  } catch (const Error& error) {
    const std::string message = error.what();
    for (const std::string& word : words) {
      if (message.find(word) == std::string::npos) return text("no \"", word, "\" in: ", message);
    }
    return {};
  }
  return "nothing was thrown";
}

double relative_error(const Tensor& got, const Tensor& expected) {
  constexpr double wrong = std::numeric_limits<double>::infinity();
  if (got.shape() != expected.shape()) return wrong;
  const std::vector<double> a = got.to_vector(), b = expected.to_vector();
  double error = 0, size = 0;
  for (std::size_t i = 0; i < a.size(); ++i) {
    error += (a[i] - b[i]) * (a[i] - b[i]);
    size += b[i] * b[i];
  }
  return std::isnan(error) ? wrong : std::sqrt(size > 0 ? error / size : error);
}

bool identical(const Tensor& a, const Tensor& b) {
  if (a.shape() != b.shape() || a.dtype() != b.dtype()) return false;
  const Tensor x = a.detached().copy({a.dtype(), Device::cpu}), y = b.detached().copy({b.dtype(), Device::cpu});
  return x.bytes() == 0 || std::memcmp(x.address(), y.address(), static_cast<std::size_t>(x.bytes())) == 0;
}

}  // namespace pb::testing
