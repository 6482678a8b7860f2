// The lines of a run's log.jsonl.
#pragma once

#include <pullback/lm/run/loss_curve.h>

namespace pb::lm {

/// A JSON object, in which a number that is not finite is null.
std::string to_json(const StepRecord& record);
std::string to_json(const Validation& validation);

/// The validations in a log, by step. A crash may have cut its last line short.
std::map<Index, Validation> read_validations(const std::filesystem::path& log);

}  // namespace pb::lm
