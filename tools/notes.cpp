#include "notes.h"

#include <pullback/io/printable.h>

#include <iostream>

#include "job.h"

namespace pb::cli {

void note(const std::string& line) {
  if (job().rank() == 0) std::cerr << printable(line) + '\n';
}

void report(const lm::DataNotes& notes) {
  constexpr std::size_t most = 5;
  const auto& [skipped, forms] = notes;
  for (std::size_t i = 0; i < std::min(most, skipped.size()); ++i) note("skipping " + skipped[i]);
  if (skipped.size() > most) note(text("skipping ", skipped.size() - most, " more files"));
  for (const std::string& line : forms) note(line);
}

}  // namespace pb::cli
