#include <pullback/check/replay.h>
#include <pullback/cli/builtin.h>

namespace pb::cli {
namespace {

struct ReplayCase {
  std::filesystem::path file;
  std::optional<std::filesystem::path> out;
  Shared shared;

  std::vector<Option> options() {
    return shared.after({option("CASE", file, "A case file, such as one that `check` saved").required(),
                         option("--out", out, "Write every out.* and grad.* computed to this safetensors file")});
  }

  int run(const Program& program) const {
    shared.apply();
    std::error_code absent;
    require<InputError>(!out || !std::filesystem::equivalent(file, *out, absent), "--out would overwrite the case ",
                        file.string());
    const Case subject = load_case(file, program.registry);
    Replay replayed;
    try {
      replayed = replay(subject, {shared.device, shared.dtype, shared.deterministic});
    } catch (Error& error) {
      error.wrap(file.string() + ": ");
      throw;
    }
    const Report& report = replayed.report;
    if (shared.json) {
      for (const Finding& finding : report.findings) print_json(json_of(finding));
    } else {
      print_findings(report);
      for (const Finding& finding : report.findings) {
        if (finding.status == Status::fail) print_line(printable(text(finding)));
      }
    }
    if (out) {
      require(!replayed.results.empty(), out->string(), " was not written, since the op gave no results");
      save_case(*out, {.op = subject.op, .attrs = subject.attrs, .expected = replayed.results});
    }
    return report.count(Status::fail) > 0 ? 1 : 0;
  }
};

}  // namespace

Command replay_command() { return command<ReplayCase>("replay", "Run a case file forward and backward, and judge it"); }

}  // namespace pb::cli
