// The checker against samples that leave something out.
#include <pullback/check/check.h>
#include <pullback/check/judge.h>
#include <pullback/check/replay.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/view.h>

#include "testing.h"

using namespace pb;

namespace {

using Declare = std::function<void(Samples&)>;

/// y = x^2 + gain shift, in the rows that are not skipped.
struct Affine {
  In<"N D", saved> x;
  In<"D", optional> shift;
  In<"N", optional, saved, DType::boolean> skipped;
  double gain = 1;
  Index tile = 4;
  Out<"N D"> y{};
  PB_OP("affine", x, shift, skipped, gain, tile, y);

  static inline Declare declare;
  static inline bool forgets_gain = false, multiplies_by_zero = false;

  Tensor masked(const Tensor& rows) const {
    if (!skipped.defined()) return rows;
    return multiplies_by_zero ? rows * (unsqueeze(skipped, 1) == 0) : where(unsqueeze(skipped, 1), 0, rows);
  }
  void forward() { assign(y, masked(shift.defined() ? x * x + gain * shift : x * x)); }
  void vjp() {
    if (x.wants_grad()) x.grad = masked(2 * x * y.grad);
    if (shift.wants_grad()) shift.grad = sum(masked(y.grad), 0) * (forgets_gain ? 1 : gain);
  }
  static void samples(Samples& s) { declare(s); }
};

Report check_with(const Declare& declare, Device device = Device::cpu) {
  const Scoped samples(Affine::declare, declare);
  return check_op(op_def<Affine>(), {.device = device});
}

std::string failed(const Report& report) {
  std::vector<std::string> all;
  for (const Finding& found : report.findings) {
    if (found.status == Status::fail) all.push_back(text(found.check, ' ', found.options.dtype, ' ', found.tensor));
  }
  return comma_separated(all);
}

constexpr const char* whole = "N=9 D=5 +shift +skipped gain=3 tile=8";

}  // namespace

TEST_CASE("an input or an attribute that no sample exercises fails by name") {
  CHECK(check_with([](Samples& s) { s.test(whole); }).passed());
  const Scoped wrong(Affine::forgets_gain, true);
  CHECK(failed(check_with([](Samples& s) { s.test(whole); })) == "gradcheck fp64 grad.shift");

  const auto without = [](const std::vector<std::string>& specs) {
    return check_with([&](Samples& s) {
      for (const std::string& spec : specs) s.test(spec);
    });
  };
  const Report bare = without({"N=9 D=5 +skipped tile=8 gain=1"});
  CHECK(failed(bare) == "coverage fp64 in.shift, coverage fp64 gain");
  CHECK(bare.failures().find("no sample exercises the input shift") != std::string::npos);
  CHECK(failed(without({"N=9 D=5 +skipped gain=3 tile=8", "N=9 D=0 +shift"})) == "coverage fp64 in.shift");
  const Report apart = without({"N=9 D=5 +skipped gain=3 tile=8", "N=9 D=5 +shift"});
  CHECK(failed(apart) == "coverage fp64 gain");
  CHECK(apart.failures().find("gain has no effect in the samples that set it") != std::string::npos);
  CHECK(failed(check_with([](Samples& s) {
          s.test("N=9 D=5 +skipped +shift tile=8");
          s.test(whole).no_gradcheck("too coarse");
        })) == "coverage fp64 gain");
  CHECK(check_with([](Samples& s) {
          s.test("N=9 D=5 +skipped +shift tile=8");
          s.test(whole).no_gradcheck("gain rules it out");
        }).passed());
}

DEVICE_TEST_CASE("a bound so wide that zeros pass every sample fails") {
  const auto loose = [](Samples& s) { s.test(whole).cancels("grad.shift", 1000); };
  CHECK(failed(check_with(loose, device)) == "zeros bf16 grad.shift");
  const auto mended = [&](Samples& s) {
    loose(s);
    s.test(whole);
  };
  CHECK(check_with(mended, device).passed());
  const auto idle = [](Samples& s) { s.test(whole, [](Draw& d) { d.integers("x", 0, 1); }); };
  CHECK(failed(check_with(idle, device)).ends_with("zeros fp32 grad.x, zeros bf16 grad.x"));
}

TEST_CASE("a pass that only cancelling terms allow is shown as one") {
  const Scoped wrong(Affine::forgets_gain, true);
  const Report report = check_with([](Samples& s) { s.test(whole).cancels("grad.shift", 1e9); });
  for (const Finding& found : report.findings) {
    if (found.check == Check::gradcheck) CHECK(verdict(found) == (found.tensor == "grad.shift" ? "PASS*" : "PASS"));
  }
  CHECK(failed(report).starts_with("zeros fp64 grad.shift"));

  const Tensor exact = tensor({1e-3, -1e-3}), none = zeros({2}, {DType::fp64});
  const Criteria declared{.tolerance = 2e-2, .term_size = 1};
  const Criteria measured{.tolerance = 2e-2, .terms = [] { return ones({2}); }};
  for (const Criteria& criteria : {declared, measured}) {
    CHECK(verdict(judge(exact, exact, criteria)) == "PASS");
    CHECK(verdict(judge(none, exact, criteria)) == "PASS*");
    CHECK(judge(none, exact, criteria).detail.ends_with("without them, relative error 1 exceeds 0.02"));
  }
}

DEVICE_TEST_CASE("the checker fills padding with NaN") {
  const auto padded = [](const char* spec) -> Declare {
    return [spec](Samples& s) {
      s.padding({"x", "y"},
                [](const NamedTensors& in) { return in.contains("skipped") ? in.at("skipped") : Tensor(); });
      s.test(whole, [](Draw& d) { d.integers("skipped", 0, 1); });
      s.test(spec);
    };
  };
  CHECK(check_with(padded(whole), device).passed());
  CHECK(failed(check_with(padded("N=2 D=2"), device)).ends_with(" padding"));
  const Scoped wrong(Affine::multiplies_by_zero, true);
  CHECK(failed(check_with(padded(whole), device)).starts_with("padding"));
}

TEST_CASE("a case file of format 1 may state a number of 0 beside two operands, or leave it out beside one") {
  const testing::TempDir folder;
  const auto passes = [&](const char* attrs, const NamedTensors& inputs, double sum) {
    save_case(folder.path / "case", {&op_def<ops::Add>(), attrs, inputs, {}, {{"out.y", tensor({sum})}}});
    return replay(load_case(folder.path / "case", builtin_ops()), {.device = Device::cpu}).report.passed();
  };
  CHECK(passes(R"({"number":0.0})", {{"a", tensor({1.0})}, {"b", tensor({2.0})}}, 3));
  CHECK(passes("{}", {{"a", tensor({1.0})}}, 1));
  CHECK_ERROR(passes(R"({"number":5})", {{"a", tensor({1.0})}, {"b", tensor({2.0})}}, 3), "both are given");
}
