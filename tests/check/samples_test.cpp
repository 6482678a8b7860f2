// Every built-in op, through its samples and the reference cases. `-sc=NAME` picks one op.
#include <pullback/check/check.h>
#include <pullback/check/draw.h>
#include <pullback/check/replay.h>

#include <set>

#include "testing.h"

using namespace pb;

namespace {

/// Stricter than the checker, which asks only about the results that it has seen on a kernel path.
void check_proofs(const OpDef& op, const Report& report) {
  std::set<std::string> routes, proven;
  for (const Finding& found : report.findings) {
    if (found.check != Check::zeros) continue;
    const std::string route = text(found.options.dtype, ' ', found.path, ' ');
    routes.insert(route);
    proven.insert(route + found.tensor);
  }
  CHECK(routes.size() >= 2);
  for (const FieldDef& field : op.fields) {
    if (!op.differentiable() || field.role != Role::input || !field.differentiable()) continue;
    for (const std::string& route : routes) {
      CHECK_MESSAGE(proven.contains(route + "grad." + field.name), "no sample has ", route, "grad.", field.name);
    }
  }
  if (std::ranges::count(report.findings, Check::gradcheck, &Finding::check) > 0 &&
      samples_of(op).no_gradcheck_reason.empty()) {
    const bool first_only = std::set<std::string>{"gated_kda", "kda", "nsa", "ttt"}.contains(op.name);
    CHECK((std::ranges::count(report.findings, Check::second_order, &Finding::check) == 0) == first_only);
  }
  const bool has_padding = std::ranges::count(op.fields, "cu_seqlens", &FieldDef::name) > 0 ||
                           std::ranges::count(op.attrs, "ignore_index", &AttrDef::name) > 0;
  CHECK((std::ranges::count(report.findings, Check::padding, &Finding::check) > 0) == has_padding);
}

void check_all_ops(Device device, Sample::Kind kind) {
  for (const OpDef* op : builtin_ops().ops()) {
    SUBCASE(op->name) {
      const Report report = check_op(*op, {.device = device, .kind = kind, .failures = "runs/failures"});
      CHECK_EQ(report.failures(), std::string());
      if (kind == Sample::Kind::test) check_proofs(*op, report);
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
