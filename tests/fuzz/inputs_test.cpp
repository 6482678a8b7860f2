// The fuzzer's seeds, and an input for each kind of fault that it has found.
#include <pullback/io/file.h>

#include "readers.h"
#include "testing.h"

using namespace pb;

namespace {

/// By its path under inputs/: a part of the result, or of "refused: " and the message.
const std::map<std::string, std::string> outcomes{
    {"case/add", "1 findings, none failed"},
};

std::string outcome_of(fuzz::Reader read, const std::string& input) {
  try {
    return read(input);
  } catch (const InputError& error) {
    return text("refused: ", error.what());
  }
}

}  // namespace

TEST_CASE("each of the fuzzer's inputs gives its result or its message") {
  std::size_t count = 0;
  for (const auto& [reader, read] : fuzz::readers()) {
    for (const std::filesystem::path& file : std::filesystem::directory_iterator("tests/fuzz/inputs/" + reader)) {
      const std::string name = text(reader, '/', file.filename().string()), got = outcome_of(read, read_file(file));
      INFO(name, " gives: ", got);
      CHECK((outcomes.contains(name) && got.find(outcomes.at(name)) != std::string::npos));
      ++count;
    }
  }
  CHECK(count == outcomes.size());
}
