// What the program tells the user beside its results.
#pragma once

#include <string>
#include <vector>

namespace pb::cli {

/// A line for the user, on standard error. In a job, only rank 0 prints it.
void note(const std::string& line);

/// Tells the user, on standard error, of the files that a corpus left out.
void report_skipped(const std::vector<std::string>& skipped);

}  // namespace pb::cli
