#include <pullback/check/judge.h>
#include <pullback/core/generator.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/random.h>

#include <cmath>

#include "testing.h"

using namespace pb;

namespace {

const Criteria in_bf16{.tolerance = default_tolerance(DType::bf16)};

/// "PASS", or what is wrong.
std::string verdict(const Tensor& got, const Tensor& expected, const Criteria& criteria = in_bf16) {
  const Finding found = judge(got, expected, criteria);
  return found.status == Status::pass ? "PASS" : found.detail;
}

Tensor random_rows(Index rows, Index cols) {
  seed(1);
  return normal({rows, cols}, {DType::fp64});
}

}  // namespace

#define CHECK_VERDICT(words, ...) \
  CHECK_MESSAGE(verdict(__VA_ARGS__).find(words) != std::string::npos, verdict(__VA_ARGS__))

TEST_CASE("judge: the error is relative L2") {
  const Finding found = judge(tensor({3.0, 4.5}), tensor({3.0, 4.0}), in_bf16);
  CHECK(found.error == doctest::Approx(0.1));
  CHECK(found.detail == "relative error 0.1 exceeds 0.02; worst element [1] is 4.5, expected 4");
  CHECK_VERDICT("expected shape [2]", ones({2, 1}), ones({2}));
  CHECK_VERDICT("PASS", ones({0, 3}), ones({0, 3}));
}

TEST_CASE("judge: NaN never passes, and an infinity only against itself") {
  const double nan = NAN, inf = HUGE_VAL;
  for (const Criteria& criteria : {in_bf16, Criteria{.elementwise = Sample::Elementwise{1, 1}}}) {
    CHECK_VERDICT("[1] is nan", tensor({1.0, nan}), tensor({1.0, 2.0}), criteria);
    CHECK_VERDICT("[1] is nan", tensor({1.0, nan}), tensor({1.0, nan}), criteria);
    CHECK_VERDICT("[1] is inf", tensor({1.0, inf}), tensor({1.0, -inf}), criteria);
    CHECK_VERDICT("[1] is 2", tensor({1.0, 2.0}), tensor({1.0, inf}), criteria);
    CHECK_VERDICT("[0] is 9", tensor({9.0, -inf}), tensor({1.0, -inf}), criteria);
    CHECK_VERDICT("PASS", tensor({1.0, -inf}), tensor({1.0, -inf}), criteria);
  }
}

TEST_CASE("judge: one wrong row in 4,096 fails, though the L2 error is within bounds") {
  for (const Index cols : {1, 8, 128}) {
    const Tensor expected = random_rows(4096, cols), got = expected.copy({DType::bf16});
    fill(expected.narrowed(0, 4000, 1), 1);
    fill(got.narrowed(0, 4000, 1), 1);
    CHECK_VERDICT("PASS", got, expected);
    fill(got.narrowed(0, 4000, 1), 0);
    CHECK(judge(got, expected, in_bf16).error < in_bf16.tolerance);
    CHECK_VERDICT("row [4000]", got, expected);
  }
}

TEST_CASE("judge: a small row may carry its neighbours' rounding, but may not be lost") {
  const Tensor expected = random_rows(64, 32), row = expected.narrowed(0, 9, 1);
  assign(row, row * 0.003);
  const Tensor got = expected + normal(expected.shape(), {DType::fp64}, 0, 0.004);
  CHECK_VERDICT("PASS", got, expected);
  fill(got.narrowed(0, 9, 1), 0);
  CHECK_VERDICT("row [9] is all zeros", got, expected);
}

TEST_CASE("judge: integers and structural zeros are exact") {
  const Index large = Index{1} << 60;
  CHECK_VERDICT(text("[1] is ", large + 1), tensor<Index>({5, large + 1}), tensor<Index>({5, large}));
  CHECK_VERDICT("PASS", tensor<std::int32_t>({5, 6}), tensor<Index>({5, 6}));

  const Tensor got = tensor({1.0, 1e-8}), expected = tensor({1.0, 0.0});
  Criteria criteria = in_bf16;
  criteria.tainted = [] { return tensor<double>({NAN, 0}); };
  CHECK_VERDICT("structural zero", got, expected, criteria);
  criteria.tainted = [] { return full({2}, NAN); };
  CHECK_VERDICT("PASS", got, expected, criteria);
}

TEST_CASE("judge: what vanishes is judged against its terms") {
  const Tensor noise = tensor({1e-3, -1e-3});
  const Criteria declared{.tolerance = 2e-2, .term_size = 1},
      probed{.tolerance = 2e-2, .terms = [] { return ones({2}); }};
  CHECK_VERDICT("exceeds", noise, zeros({2}));
  CHECK_VERDICT("PASS", noise, zeros({2}), declared);
  CHECK_VERDICT("PASS", noise, zeros({2}), probed);
  CHECK_VERDICT("PASS", zeros({2}), tensor({1e-40, 1e-31}));
}

TEST_CASE("judge: elementwise bounds are against the reference as the dtype rounds it") {
  const Tensor expected = tensor({1.001, 100.0});
  const Criteria exact{.elementwise = Sample::Elementwise{}}, loose{.elementwise = Sample::Elementwise{0.01, 0.01}};
  CHECK_VERDICT("PASS", expected.copy({DType::bf16}), expected, exact);
  CHECK_VERDICT("must be exact", tensor({1.0F, 100.0F}), expected, exact);
  CHECK_VERDICT("PASS", tensor({1.02, 101.0}), expected, loose);
  CHECK_VERDICT("[0] is 1.03", tensor({1.03, 101.0}), expected, loose);
}
