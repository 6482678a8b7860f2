#include <pullback/cli/builtin.h>

namespace pb::cli {

std::string target_of(const Finding& f) {
  const bool ran_on_gpu = f.options.device == Device::cuda && f.status != Status::skip;
  return text(f.options.device, ' ', f.options.dtype, ran_on_gpu ? text(' ', f.path) : "");
}

JsonObject json_of(const Finding& f) {
  JsonObject object{{"op", f.op},
                    {"sample", f.sample},
                    {"seed", static_cast<Index>(f.seed)},
                    {"check", text(f.check)},
                    {"device", text(f.options.device)},
                    {"dtype", text(f.options.dtype)},
                    {"status", text(f.status)}};
  if (!f.tensor.empty()) object.emplace_back("tensor", f.tensor);
  if (f.status != Status::skip) {
    if (f.options.device == Device::cuda) object.emplace_back("path", text(f.path));
    object.emplace_back("error", f.error);
    object.emplace_back("tolerance", f.tolerance);
  }
  if (f.by_terms) object.emplace_back("by_terms", true);
  if (!f.detail.empty()) object.emplace_back("detail", f.detail);
  if (!f.case_file.empty()) object.emplace_back("case_file", f.case_file.string());
  return object;
}

void print_findings(const Report& report) {
  const Table table{{"  check", 13}, {"target", 18}, {"tensor", 16}, {"error", 9}, {"tolerance", 10}, {"status", 0}};
  table.print_header();
  const Finding* previous = nullptr;
  for (const Finding& f : report.findings) {
    if (previous == nullptr || previous->sample != f.sample) print_line(printable(text(f.op, ' ', f.sample)));
    previous = &f;
    const bool measured = f.status != Status::skip && !f.tensor.empty() && f.check < Check::coverage;
    const bool remark = f.status != Status::fail && !f.detail.empty();
    table.print({text("  ", f.check), target_of(f), f.tensor.empty() ? "-" : f.tensor,
                 measured ? scientific(f.error) : "-", measured ? scientific(f.tolerance) : "-",
                 text(verdict(f), remark ? ": " + f.detail.substr(0, f.detail.find('\n')) : "")});
  }
}

}  // namespace pb::cli
