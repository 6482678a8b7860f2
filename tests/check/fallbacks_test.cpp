#include <pullback/check/fallbacks.h>
#include <pullback/pullback.h>

#include "testing.h"

using namespace pb;

namespace {

struct Outcome {
  std::vector<std::string> warnings;
  int runs = 0;
};

Outcome watched(const std::function<void()>& work, Device device) {
  Outcome outcome;
  Fallbacks fallbacks;
  {
    const ObserverScope observing(fallbacks);
    work();
  }
  outcome.warnings = fallbacks.warnings({.run = [&] { ++outcome.runs, work(); }}, device);
  return outcome;
}

void attend(const Tensor& x) {
  Tape tape;
  tape.backward({{attention(x, x, x), x.detached()}});
}

}  // namespace

DEVICE_TEST_CASE("a general kernel that takes most of the time is named, with its sizes") {
  const Tensor x = normal({1, 128, 2, 12}, {.device = device}).set_wants_grad();
  const Outcome outcome = watched([&] { attend(x); }, device);
  REQUIRE(outcome.warnings.size() == 1);
  CHECK(outcome.warnings[0].starts_with("attention (fp32, B=1 Tq=128 Hq=2 Dqk=12 Tk=128 Hkv=2 Dv=12) takes "));
}

DEVICE_TEST_CASE("an op that has no tuned kernels is not even timed") {
  const Tensor x = normal({8, 8}, {.device = device});
  const Outcome outcome = watched([&] { tanh(x); }, device);
  CHECK(outcome.warnings.empty());
  CHECK(outcome.runs == 0);
}

GPU_TEST_CASE("a tuned kernel is not timed, and its path stays noted") {
  const Tensor x = normal({1, 128, 2, 64}, {DType::bf16, Device::cuda}).set_wants_grad();
  const bool is_tuned = kernel_limit() > KernelPath::general;
  take_path_used();
  CHECK((watched([&] { attention(x, x, x); }, Device::cuda).runs == 0) == is_tuned);
  CHECK((take_path_used() > KernelPath::general) == is_tuned);
}

GPU_TEST_CASE("a general kernel with a small share goes unmentioned") {
  const Tensor x = normal({1, 4, 1, 4}, {.device = Device::cuda}), large = normal({4096, 4096}, x.options());
  const Outcome outcome = watched([&] { attention(x, x, x), matmul(large, large); }, Device::cuda);
  CHECK(outcome.runs > 0);
  CHECK(outcome.warnings.empty());
}
