// doctest's options, and two more: --large adds the large suite, and --require-gpu fails where GPU tests would be
// skipped.
#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>
#include <pullback/core/device.h>
#include <pullback/core/settings.h>

#include <algorithm>
#include <iostream>

int main(int argc, char** argv) {
  const auto given = [&](std::string_view flag) { return std::find(argv, argv + argc, flag) != argv + argc; };
  if (!pb::has_cuda()) {
    std::cout << "GPU tests are skipped: " << pb::why_no_cuda() << '\n';
    if (given("--require-gpu")) return 1;
  }
  pb::set_deterministic(true);
  doctest::Context context(argc, argv);
  if (!given("--large")) context.addFilter("test-suite-exclude", "large");
  return context.run();
}
