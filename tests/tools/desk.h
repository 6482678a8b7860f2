// A folder in which to run the program, and checks of what it said.
#pragma once

#include "tools/process.h"

namespace pb::testing {

inline void check_says(const Result& result, const std::string& words) {
  CHECK_MESSAGE(result.errors.find(words) != std::string::npos, words, " is not in: ", result.errors);
}

template <class... Texts>
void check_fails(const Result& result, int status, const Texts&... words) {
  CHECK_MESSAGE(result.status == status, result.errors);
  (check_says(result, words), ...);
}

/// It starts with 1,000 bytes of English in text.txt.
struct Desk : TempDir {
  Desk() { write_file(path / "text.txt", read_file("LICENSE").substr(500, 1000)); }

  /// The words are a whole command, which need not be the program.
  Result attempt(const Words& words) const { return Process(path, Process::Command{words}).finish(); }
  /// The same, which must succeed.
  Result succeed(const Words& words) const {
    Result result = attempt(words);
    REQUIRE_MESSAGE(result.status == 0, comma_separated(words), ": ", result.errors, result.out);
    return result;
  }

  Result run(const Words& arguments) const { return succeed(Words{program()} + arguments); }
  void fails(const Words& arguments, const std::string& words, int status = 2) const {
    INFO(comma_separated(arguments));
    check_fails(attempt(Words{program()} + arguments), status, words);
  }
};

/// The losses among lines of JSON, whose steps must count on from `first`.
inline std::vector<double> losses_in(const std::string& lines, std::size_t first = 1) {
  std::vector<double> losses;
  for (const nlohmann::json& line : json_lines(lines)) {
    if (!line.contains("grad_norm")) continue;
    CHECK(line.at("step") == first + losses.size());
    losses.push_back(line.at("loss"));
  }
  return losses;
}

}  // namespace pb::testing
