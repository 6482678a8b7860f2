// Every built-in op, through its samples and the reference cases. `-sc=NAME` picks one op.
#include <pullback/check/check.h>
#include <pullback/check/replay.h>

#include "testing.h"

using namespace pb;

namespace {

void check_all_ops(Device device, Sample::Kind kind) {
  for (const OpDef* op : builtin_ops().ops()) {
    SUBCASE(op->name) {
      const Report report = check_op(*op, {.device = device, .kind = kind, .failures = "runs/failures"});
      CHECK_EQ(report.failures(), std::string());
      if (kind == Sample::Kind::test) CHECK(report.count(Status::pass) > 0);
    }
  }
}

}  // namespace

DEVICE_TEST_CASE("every op passes its samples") { check_all_ops(device, Sample::Kind::test); }

LARGE_TEST_CASE("every op passes its large samples") { check_all_ops(Device::cuda, Sample::Kind::large); }

DEVICE_TEST_CASE("every reference case passes in each dtype") {
  const Registry registry = builtin_ops();
  const KernelPath highest = kernel_limit();
  int cases = 0;
  for (const auto& entry : std::filesystem::directory_iterator("tests/cases")) {
    if (entry.is_directory()) continue;
    const Case subject = load_case(entry.path(), registry);
    const bool tight = entry.path().filename().string().starts_with("qlora_");
    ++cases;
    for (const DType dtype : {DType::fp64, DType::fp32, DType::bf16}) {
      for (const KernelPath limit : {KernelPath::general, KernelPath::sm80, KernelPath::sm90}) {
        if (limit > highest || (device == Device::cpu ? limit != highest : dtype == DType::fp64)) continue;
        INFO(text(entry.path().string(), " in ", dtype, " up to ", limit));
        set_kernel_limit(limit);
        const Report report = replay(subject, {device, dtype}).report;
        set_kernel_limit(highest);
        CHECK_EQ(report.failures(), std::string());
        CHECK(report.count(Status::pass) == std::ssize(subject.expected));
        if (!tight || dtype == DType::bf16) continue;
        for (const Finding& finding : report.findings) CHECK(finding.error <= (dtype == DType::fp64 ? 1e-10 : 1e-5));
      }
    }
  }
  CHECK(cases > 0);
}
