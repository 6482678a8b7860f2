// What every test file shares. Tests run from the root of the repository, in deterministic mode.
#pragma once

#include <doctest/doctest.h>
#include <pullback/core/tensor.h>

#include "temp_dir.h"

/// A test that needs a GPU, and is reported as skipped without one.
#define GPU_TEST_CASE(name) TEST_CASE((name) * doctest::test_suite("gpu") * doctest::skip(!pb::has_cuda()))

/// A GPU test too big for a sanitizer or a small card. It runs only with `--large`.
#define LARGE_TEST_CASE(name) TEST_CASE((name) * doctest::test_suite("large") * doctest::skip(!pb::has_cuda()))

/// Two tests with one body, which sees `device`: one on the CPU and one on the GPU.
#define DEVICE_TEST_CASE(name) PB_DEVICE_TEST_CASE(name, DOCTEST_ANONYMOUS(device_test))
#define PB_DEVICE_TEST_CASE(name, body)                     \
  static void body(pb::Device device);                      \
  TEST_CASE(name " [cpu]") { body(pb::Device::cpu); }       \
  GPU_TEST_CASE(name " [cuda]") { body(pb::Device::cuda); } \
  static void body(pb::Device device)

/// The expression throws a `pb::Error` whose message contains each of the strings.
#define CHECK_ERROR(expression, ...) \
  CHECK_EQ(pb::testing::missing_from_error([&] { static_cast<void>(expression); }, {__VA_ARGS__}), std::string())

namespace pb::testing {

/// Empty if `f` throws as described; else what happened.
std::string missing_from_error(const std::function<void()>& f, const std::vector<std::string>& words);

/// |got - expected| / |expected| in L2, or the absolute error if `expected` is zero. Infinite for NaN or other shapes.
double relative_error(const Tensor& got, const Tensor& expected);

/// The same shape, dtype and bits, on any devices.
bool identical(const Tensor& a, const Tensor& b);

/// AddressSanitizer has a heap of its own and reserves terabytes, so tests that measure or cap memory skip themselves.
#ifdef PB_SANITIZE
inline constexpr bool sanitized = true;
#else
inline constexpr bool sanitized = false;
#endif

}  // namespace pb::testing
