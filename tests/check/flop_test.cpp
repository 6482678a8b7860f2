#include <pullback/check/bench.h>
#include <pullback/pullback.h>

#include "testing.h"

using namespace pb;

namespace {

/// Of the forward and the backward.
double flop(const char* op, std::string spec) {
  const Sample sample{.kind = Sample::Kind::bench, .spec = std::move(spec)};
  return benchmarks_of(builtin_ops().at(op), sample).at(0).make({DType::fp32, Device::cpu}).work.flop;
}

}  // namespace

TEST_CASE("a call at any size knows its arithmetic") {
  CHECK(flop("matmul", "A=5 B= M=2 K=3 N=7") == 3 * 2 * 5 * 2 * 3 * 7);
  CHECK(flop("ttt", "B=2 L=5 d=3 dh=4") == 3 * 9 * 2 * 2 * 5 * 3 * 4);
  CHECK(flop("rms_norm", "N=2 D=8") == 0);

  constexpr double per_pair = 2 * (4 * 8 + 3 * 16);
  const std::string heads = "B=1 Hq=1 Hkv=1 Dqk=8 Dv=16 ";
  CHECK(flop("attention", heads + "Tq=10 Tk=10") == 100 * per_pair);
  CHECK(flop("attention", heads + "Tq=10 Tk=10 causal=true") == 50 * per_pair);
  CHECK(flop("attention", heads + "Tq=2 Tk=10 causal=true window=4") == 8 * per_pair);
}
