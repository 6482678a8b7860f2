// doctest's options, and two more: --large adds the large suite and what is slow under the sanitizers, and
// --require-gpu fails where GPU tests would be skipped.
#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>
#include <pullback/core/device.h>
#include <pullback/core/settings.h>

#include <algorithm>
#include <iostream>

#include "testing.h"

namespace {

/// These repeat, at a great size or length, what other tests do. Under the sanitizers they would take most of the time.
constexpr std::array slow_when_sanitized{
    "a chain of a million ops *",
    "a corpus has the same tokens in pieces as it has whole",
    "a megabyte in one piece meets no limit",
    "a model's files are refused beyond their limits*",
    "a run that is stopped or killed *",
    "a run's memory is flat over 10*",
    "a signal to the launcher stops all ranks *",
    "a template's depth* steps and output are bounded",
    "bench prints a row for each phase *",
    "check gives each op one line*",
    "memory stays flat over steps of varying length*",
    "merges go by rank* in linear work",
    "nsa: the benchmarks' blocks *",
    "ranks draw their own dropout*",
    "the probe shows 13 points of a Qwen2-1.5B layer *",
    "the work of tokenising is linear *",
    "thousands of steps of varying length *",
    "tiny learns 200 kB of English *",
    "ttt: past 16k tokens*",
    "* resumes bit for bit after * kills*",
};

}  // namespace

int main(int argc, char** argv) {
  const auto given = [&](std::string_view flag) { return std::find(argv, argv + argc, flag) != argv + argc; };
  if (!pb::has_cuda()) {
    std::cout << "GPU tests are skipped: " << pb::why_no_cuda() << '\n';
    if (given("--require-gpu")) return 1;
    setenv("CUDA_VISIBLE_DEVICES", "", 1);  // or the program would refuse a GPU that is there and unusable
  }
  pb::set_deterministic(true);
  doctest::Context context(argc, argv);
  if (!given("--large")) {
    context.addFilter("test-suite-exclude", "large");
    if (pb::testing::sanitized) {
      for (const char* name : slow_when_sanitized) context.addFilter("test-case-exclude", name);
    }
  }
  return context.run();
}
