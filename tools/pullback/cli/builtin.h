// The commands that every program has.
#pragma once

#include <pullback/check/report.h>
#include <pullback/cli/print.h>
#include <pullback/cli/program.h>

namespace pb::cli {

Command ops_command();
Command check_command();
Command replay_command();
Command bench_command();

/// The named ops, or all if there is no name.
std::vector<const OpDef*> chosen_ops(const Registry& registry, const std::vector<std::string>& names);

/// "cpu fp32", or "cuda bf16 sm80".
std::string target_of(const Finding& finding);
JsonObject json_of(const Finding& finding);
/// One line for each finding, under its sample.
void print_findings(const Report& report);

}  // namespace pb::cli
