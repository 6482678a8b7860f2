// The checker against kernels that are wrong on purpose.
#include <pullback/autograd/dispatch.h>
#include <pullback/check/check.h>
#include <pullback/check/guard.h>
#include <pullback/check/replay.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/attention.h>
#include <pullback/ops/norm.h>
#include <pullback/ops/reduce.h>

#include <cmath>

#include "testing.h"

using namespace pb;

namespace {

/// y = x * gain, and z = the positive part of x.
struct Toy {
  In<"N D", saved, strided> x;
  In<"D", saved, own_grad> gain;
  Out<"N D", strided> y{};
  Out<"N D", optional_grad> z{};
  PB_OP("toy", x, gain, y, z);
  static constexpr bool native_fp32 = true;

  void shapes(Dims& d) const { require(d["D"] != 13, "D is unlucky"); }
  void forward() {
    assign(y, x * gain);
    assign(z, where(x > 0, x, zeros({}, x.options())));
  }
  void vjp() {
    const Tensor through_y = y.grad * gain;
    if (x.wants_grad()) x.grad = z.grad.defined() ? where(x > 0, through_y + z.grad, through_y) : through_y;
    if (gain.wants_grad()) gain.grad = sum(y.grad * x, 0);
  }
  static void samples(Samples& s) {
    s.test("N=5 D=8");
    s.refuses("N=1 D=13", "unlucky");
  }
};

/// A tape inlines a plain composition without marking its inputs, so there this one cuts the gradient.
struct Hasty {
  In<"N"> x;
  Out<"N"> y{};
  PB_OP("hasty", x, y);

  void compose() { y = x.wants_grad() ? x * x : x.detached() * x.detached(); }
  static void samples(Samples& s) { s.test("N=5"); }
};

Finding first_failure(const Report& report) {
  const auto found = std::ranges::find(report.findings, Status::fail, &Finding::status);
  REQUIRE((found != report.findings.end()));
  return *found;
}

/// The first failure must be as described. Its saved case must fail in the same way, and pass once the kernel is sound.
template <class Op, class Kernel>
void expect_caught(TensorOptions target, const std::string& spec, Pass pass, const Kernel& kernel, Check check,
                   const std::string& words) {
  INFO("expecting: " << words);
  const testing::TempDir dir;
  Case failing;
  {
    const auto wrong = replace_kernel<Op>(target.device, pass, kernel);
    const CheckOptions options{.device = target.device, .dtype = target.dtype, .seed = 7, .failures = dir.path};
    const Finding found = first_failure(check_sample(op_def<Op>(), {.spec = spec}, options));
    const std::string message = to_string(found);
    INFO(message);
    CHECK(found.check == check);
    for (const std::string& part : {words, text(Op::op_name, ':'), text('"', found.sample, "\", seed 7")}) {
      CHECK(message.find(part) != std::string::npos);
    }
    CHECK(message.find("checker") == std::string::npos);
    CHECK(message.find(".cpp") == std::string::npos);
    Registry registry;
    registry.add<Op>();
    failing = load_case(found.case_file, registry);
    const Finding again = first_failure(replay(failing).report);
    CHECK(again.check == check);
    CHECK(again.tensor == found.tensor);
  }
  CHECK_EQ(replay(failing).report.failures(), std::string());
}

/// On the CPU a fault is in the reference itself, so the first checks meet it. On the GPU, parity does.
struct Spoiler {
  Device device;
  Check of_gradients = device == Device::cpu ? Check::gradcheck : Check::parity;
  Check of_running = device == Device::cpu ? Check::reference : Check::parity;

  /// `spoil` runs after the sound pass.
  void caught(Pass pass, Check check, const std::string& words, const std::function<void(Toy&)>& spoil) const {
    const auto kernel = [&](Toy& op) {
      pass == Pass::forward ? op.forward() : op.vjp();
      spoil(op);
    };
    const TensorOptions target{device == Device::cpu ? DType::fp64 : DType::fp32, device};
    expect_caught<Toy>(target, "N=5 D=8", pass, kernel, check, words);
  }
};

Tensor last_element(const Tensor& matrix) { return matrix.narrowed(0, 4, 1).narrowed(1, 7, 1); }

template <class Op>
void run_own_vjp(Op& op, Device device) {
  const OpDef::Kernels& own = op_def<Op>().vjp;
  (device == Device::cpu ? own.cpu : own.cuda)(&op);
}

void catches_stray_accesses(Device device) {
  const Spoiler s{device};
  const auto poke = [device](const Tensor& tensor, Index offset) {
    const char zero = 0;
    if (tensor.numel() > 0) backend(device).upload(static_cast<char*>(tensor.address()) + offset, &zero, 1);
  };
  s.caught(Pass::forward, s.of_running, "past the end of out.y", [&](Toy& op) { poke(op.y, op.y.bytes()); });
  s.caught(Pass::forward, s.of_running, "before the start of in.x", [&](Toy& op) { poke(op.x, -1); });
  s.caught(Pass::vjp, s.of_running, "at byte 3 of a buffer of 3",
           [&](Toy& /*op*/) { poke(empty({3}, {DType::uint8, device}), 3); });

  const auto leaves_a_row = [](Toy& op) {
    assign(op.y.narrowed(0, 0, 4), (op.x * op.gain).narrowed(0, 0, 4));
    assign(op.z, where(op.x > 0, op.x, zeros({}, op.x.options())));
  };
  expect_caught<Toy>({device == Device::cpu ? DType::fp64 : DType::fp32, device}, "N=5 D=8", Pass::forward,
                     leaves_a_row, s.of_running, "out.y: worst element [4, 0] is nan");
}

}  // namespace

DEVICE_TEST_CASE("the checker passes a sound op, with every check") {
  const Report report = check_op(op_def<Toy>(), {.device = device});
  CHECK_EQ(report.failures(), std::string());
  CHECK(report.count(Status::skip) == 0);
  for (const char* name : names_of(Check{})) {
    const auto check = parse_enum<Check>(name, "check");
    const bool cpu_only = check == Check::reference || check == Check::gradcheck || check == Check::second_order ||
                          check == Check::shapes;
    if (check == Check::padding) continue;  // it has none
    INFO(std::string(name));
    CHECK((std::ranges::count(report.findings, check, &Finding::check) > 0) == (device == Device::cpu || !cpu_only));
  }
}

TEST_CASE("without a GPU, its checks are skipped and never passed" * doctest::skip(has_cuda())) {
  const Report report = check_op(op_def<Toy>(), {.device = Device::cuda});
  CHECK(report.count(Status::skip) == std::ssize(report.findings));
  CHECK(report.findings.at(0).detail == why_no_cuda());
  CHECK(!report.passed());
}

DEVICE_TEST_CASE("the checker catches wrong gradients") {
  const Spoiler s{device};
  s.caught(Pass::vjp, s.of_gradients, "grad.x: relative error", [](Toy& op) { op.x.grad = -op.x.grad; });
  s.caught(Pass::vjp, s.of_gradients, "grad.gain: relative error", [](Toy& op) { op.gain.grad = op.gain.grad * 1.01; });
  const auto set_last = [](double value) {
    return [value](Toy& op) {
      if (op.x.wants_grad() && op.x.shape() == Shape{5, 8}) fill(last_element(op.x.grad), value);
    };
  };
  s.caught(Pass::vjp, s.of_gradients, "worst element [4, 7] is 9,", set_last(9));
  s.caught(Pass::vjp, s.of_running, "grad.x: worst element [4, 7] is nan", set_last(NAN));
  s.caught(Pass::vjp, s.of_running, "gain must have shape [8]", [](Toy& op) { op.gain.grad = op.x.grad; });
  s.caught(Pass::vjp, s.of_running, "no gradient for gain", [](Toy& op) { op.gain.grad = {}; });
}

DEVICE_TEST_CASE("the checker catches a kernel that changes what is not its own") {
  const Spoiler s{device};
  s.caught(Pass::forward, s.of_running, "the op changed in.gain", [&](Toy& op) {
    if (op.gain.numel() > 0) backend(device).fill(op.gain, 1);
  });
  s.caught(Pass::vjp, s.of_running, "the op changed cot.y", [](Toy& op) { fill(op.y.grad, 0); });
}

TEST_CASE("the checker catches stray accesses [cpu]" * doctest::skip(!MemoryGuard::enabled())) {
  catches_stray_accesses(Device::cpu);
}
TEST_CASE("the checker catches stray accesses [cuda]" * doctest::test_suite("gpu") *
          doctest::skip(!has_cuda() || !MemoryGuard::enabled())) {
  catches_stray_accesses(Device::cuda);
}

DEVICE_TEST_CASE("the checker catches faults that only some calls show") {
  const Spoiler s{device};
  const auto wrong_if = [&](Check check, const std::string& words, const std::function<bool(Toy&)>& applies) {
    s.caught(Pass::vjp, check, words, [&](Toy& op) {
      if (op.x.wants_grad() && applies(op)) op.x.grad = op.x.grad + 1;
    });
  };
  wrong_if(Check::transposed, "grad.x", [](Toy& op) { return op.x.stride(1) != 1; });
  wrong_if(Check::transposed, "only in.x", [](Toy& op) { return op.y.grad.is_dense() && op.x.stride(1) != 1; });
  wrong_if(Check::sliced, "grad.x", [](Toy& op) { return op.x.stride(0) > op.x.cols(); });
  wrong_if(Check::misaligned, "grad.x", [](Toy& op) { return !op.x.is_aligned(); });
  wrong_if(Check::broadcast, "grad.x", [](Toy& op) { return op.y.grad.overlaps_itself(); });
  wrong_if(Check::frozen, "every input but x frozen", [](Toy& op) { return !op.gain.wants_grad(); });
  wrong_if(Check::unused, "with z unused", [](Toy& op) { return !op.z.grad.defined(); });
  wrong_if(Check::repeat, "a second run differs",
           [](Toy& op) { return op.y.grad.is_sole_owner() && op.z.grad.defined() && op.z.grad.is_sole_owner(); });
  wrong_if(Check::taped, "grad.x", [](Toy& op) { return op.x.state.value != 0; });
  s.caught(Pass::vjp, Check::empty, "grad.gain", [](Toy& op) {
    if (op.x.size(0) == 0) fill(op.gain.grad, NAN);
  });
}

DEVICE_TEST_CASE("the checker catches a composition that is wrong only on a tape") {
  const Finding found = first_failure(check_op(op_def<Hasty>(), {.device = device}));
  CHECK(found.check == Check::taped);
  CHECK(found.tensor == "grad.x");
}

DEVICE_TEST_CASE("a refused call fails the op only if the op declared it") {
  CHECK_THROWS_WITH_AS(check_sample(op_def<Toy>(), {.spec = "N=1 D=13"}, {.device = device}), "toy: D is unlucky",
                       InputError);
  const auto refusing = replace_kernel<Toy>(Device::cpu, Pass::forward, [](Toy& /*op*/) { fail("not today"); });
  CHECK(first_failure(check_op(op_def<Toy>(), {.device = device})).detail == "toy: not today");
}

DEVICE_TEST_CASE("the checker catches a leak into a structural zero, and fp32 inputs rounded to bf16") {
  const auto leak = [](Toy& op) {
    op.forward();
    if (op.z.dtype() != DType::fp64) assign(op.z, op.z + 1e-12);
  };
  const auto round = [](Toy& op) {
    op.forward();
    if (op.z.dtype() != DType::fp64) assign(op.y, op.x.copy(op.x.options(DType::bf16)).copy(op.x.options()) * op.gain);
  };
  expect_caught<Toy>({DType::fp32, device}, "N=5 D=8", Pass::forward, leak, Check::parity, "structural zero");
  expect_caught<Toy>({DType::fp32, device}, "N=5 D=8", Pass::forward, round, Check::parity, "out.y: relative error");
}

DEVICE_TEST_CASE("the checker catches a bf16 kernel that drops only the last token's gradient") {
  // A CPU kernel sees bf16 as fp32; the fp64 reference stays sound.
  const auto drop_last = [](const Tensor& gradient, int axis) {
    if (gradient.dtype() == DType::fp64 || gradient.numel() == 0) return;
    fill(gradient.narrowed(axis, gradient.size(axis) - 1, 1), 0);
  };
  const auto norm = [&](ops::RmsNorm& op) {
    run_own_vjp(op, device);
    drop_last(op.x.grad, 0);
  };
  expect_caught<ops::RmsNorm>({DType::bf16, device}, "N=8192 D=16", Pass::vjp, norm, Check::parity,
                              "grad.x: row [8191]");

  // The last key of a causal sequence has one query, so its gradient is a hundredth of the others'.
  const auto attention = [&](ops::Attention& op) {
    run_own_vjp(op, device);
    drop_last(op.k.grad, 1);
  };
  expect_caught<ops::Attention>({DType::bf16, device}, "B=1 Tq=512 Tk=512 Hq=1 Hkv=1 Dqk=64 Dv=64 causal=true",
                                Pass::vjp, attention, Check::parity, "grad.k: row [0, 511, 0]");
}

DEVICE_TEST_CASE("the checker catches a refusal that is missing or says something else") {
  const auto problem = [&](const std::string& spec) {
    const Sample sample{.kind = Sample::Kind::refused, .spec = spec, .label = "too wide"};
    return first_failure(check_sample(op_def<Toy>(), sample, {.device = device})).detail;
  };
  CHECK(problem("N=1 D=12") == "the call must be refused with \"too wide\", but it ran");
  CHECK(problem("N=1 D=13").starts_with("no \"too wide\" in the error: toy: D is unlucky"));
}

TEST_CASE("the checker runs the general kernel behind a tuned one" * doctest::test_suite("gpu") *
          doctest::skip(!has_cuda() || kernel_limit() == KernelPath::general)) {
  const auto wrong = replace_kernel<Toy>(Device::cuda, Pass::forward, [](Toy& op) {
    op.forward();
    if (!use_path(KernelPath::sm80)) fill(op.y, 0);
  });
  const Report report = check_sample(op_def<Toy>(), {.spec = "N=5 D=8"}, {Device::cuda, DType::fp32});
  CHECK(report.findings.front().path == KernelPath::sm80);
  CHECK(first_failure(report).path == KernelPath::general);
}
