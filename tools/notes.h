// What the program tells the user beside its results.
#pragma once

#include <pullback/lm/chat/data_source.h>

namespace pb::cli {

/// A line for the user, on standard error. In a job, only rank 0 prints it.
void note(const std::string& line);

/// Tells the user, on standard error, how data was read and what was left out.
void report(const lm::DataNotes& notes);

}  // namespace pb::cli
