#include <pullback/check/check.h>
#include <pullback/cli/builtin.h>

#include <set>

namespace pb::cli {
namespace {

/// The findings that `belongs` picks, as one cell: FAIL if any failed, else the largest error of those that ran.
template <class Belongs>
std::string summary(const Report& report, const Belongs& belongs) {
  Report picked;
  std::ranges::copy_if(report.findings, std::back_inserter(picked.findings), belongs);
  if (picked.findings.empty()) return "-";
  if (!picked.passed()) return text(picked.count(Status::fail) > 0 ? Status::fail : Status::skip);
  double error = 0;
  for (const Finding& f : picked.findings) error = std::max(error, f.error);
  return text(verdict({.by_terms = std::ranges::any_of(picked.findings, &Finding::by_terms)}), ' ', scientific(error));
}

const Table& overview() {
  static const Table table{{"op", 22},        {"gradcheck", 14},  {"2nd order", 14}, {"coverage", 9},
                           {"cpu fp64", 14},  {"cpu fp32", 14},   {"cpu bf16", 14},  {"cuda fp32", 14},
                           {"cuda bf16", 14}, {"kernel paths", 0}};
  return table;
}

void print_overview(const OpDef& op, const Report& report) {
  const auto on = [&](Device device, DType dtype) {
    return summary(report, [&](const Finding& f) {
      return f.check != Check::gradcheck && f.check != Check::second_order && f.check != Check::coverage &&
             f.options.device == device && f.options.dtype == dtype;
    });
  };
  std::set<KernelPath> paths;
  for (const Finding& f : report.findings) {
    if (f.options.device == Device::cuda && f.status != Status::skip) paths.insert(f.path);
  }
  overview().print({op.name, summary(report, [](const Finding& f) { return f.check == Check::gradcheck; }),
                    summary(report, [](const Finding& f) { return f.check == Check::second_order; }),
                    summary(report, [](const Finding& f) { return f.check == Check::coverage; }).substr(0, 4),
                    on(Device::cpu, DType::fp64), on(Device::cpu, DType::fp32), on(Device::cpu, DType::bf16),
                    on(Device::cuda, DType::fp32), on(Device::cuda, DType::bf16),
                    paths.empty() ? "-" : comma_separated(paths)});
}

void print_skips(const Report& report) {
  std::map<std::string, std::set<std::string>> reasons;
  for (const Finding& f : report.findings) {
    if (f.status != Status::skip) continue;
    const bool of_sample = f.check == Check::gradcheck;
    auto& ops = reasons[text(of_sample ? text(f.check) : text(f.options.device), ": ", f.detail)];
    if (of_sample) ops.insert(f.op);
  }
  for (const auto& [reason, ops] : reasons) {
    print_line(text(Status::skip, ' ', reason, ops.empty() ? "" : text(" (in samples of ", comma_separated(ops), ')')));
  }
}

void print_failures(const Report& report) {
  constexpr int most_for_an_op = 5;
  std::map<std::string, int> counts;
  for (const Finding& f : report.findings) {
    if (f.status == Status::fail && counts[f.op]++ < most_for_an_op) print_line(printable(text(f)));
  }
  for (const auto& [op, count] : counts) {
    if (count > most_for_an_op) print_line(text(op, " has ", count - most_for_an_op, " more; --json gives them all"));
  }
}

struct CheckOps {
  std::vector<std::string> names;
  std::optional<std::string> spec;
  bool large = false, bench = false, require_gpu = false, verbose = false;
  std::filesystem::path failures = "runs/failures";
  Shared shared;

  std::vector<Option> options() {
    return shared.after({
        option("OP", names, "Ops to check (default: all)"),
        option("--sample", spec, "Check this call, such as \"N=5 D=130\", in place of the op's own samples"),
        option("--large", large, "Check the large samples, on the GPU"),
        option("--bench", bench, "Check the benchmarks' shapes, on the GPU"),
        option("--require-gpu", require_gpu, "Fail if the GPU's checks would be skipped"),
        option("--verbose", verbose, "Show every tensor, as for named ops"),
        option("--failures", failures, "The folder in which failures are saved as cases"),
    });
  }

  CheckOptions settings() const {
    require<InputError>(!spec || !names.empty(), "--sample needs the name of an op");
    require<InputError>(!large || !bench, "choose one of --large and --bench");
    require<InputError>(!require_gpu || (shared.device != Device::cpu && shared.dtype != DType::fp64),
                        "--require-gpu cannot go with --device cpu or --dtype fp64");
    shared.apply();
    require(!require_gpu || has_cuda(), "--require-gpu: ", why_no_cuda());
    const auto kind = large ? Sample::Kind::large : bench ? Sample::Kind::bench : Sample::Kind::test;
    return {shared.device, shared.dtype, shared.seed, shared.deterministic, kind, failures};
  }

  int run(const Program& program) const {
    const std::vector<const OpDef*> ops = chosen_ops(program.registry, names);
    const CheckOptions chosen = settings();
    const bool detailed = verbose || !names.empty();
    if (!shared.json && !detailed) overview().print_header();
    Report all;
    for (const OpDef* op : ops) {
      const Report report =
          spec ? check_sample(*op, {.kind = chosen.kind, .spec = *spec}, chosen) : check_op(*op, chosen);
      all.add(report);
      if (report.findings.empty()) continue;
      if (shared.json) {
        for (const Finding& finding : report.findings) print_json(json_of(finding));
      } else if (detailed) {
        print_findings(report);
      } else {
        print_overview(*op, report);
      }
    }
    require<InputError>(!all.findings.empty(), "there is nothing to check: no sample of that kind is declared");
    if (!shared.json) {
      print_line("");
      if (const auto count = std::ranges::count_if(all.findings, &Finding::by_terms); count > 0) {
        print_line(
            text("PASS* ", count, " results pass only against terms that cancel in them; `check OP` shows which"));
      }
      print_skips(all);
      print_failures(all);
      print_line(text(all.count(Status::pass), " passed, ", all.count(Status::fail), " failed, ",
                      all.count(Status::skip), " skipped"));
    }
    for (const Finding& f : all.findings) {
      const bool missed = f.status == Status::skip && f.options.device == Device::cuda && f.check == Check::parity;
      require(!require_gpu || !missed, "--require-gpu: ", f.detail);
    }
    return all.count(Status::fail) > 0 ? 1 : 0;
  }
};

}  // namespace

Command check_command() {
  return command<CheckOps>("check", "Check ops: gradients against finite differences, kernels against fp64");
}

}  // namespace pb::cli
