// libFuzzer's entry points. Its own options have one dash, and it leaves ours alone:
//   --reader=NAME   the reader to fuzz
//   --samples=DIR   only write the small samples of every op there, as case files
#include <pullback/check/draw.h>
#include <pullback/check/execute.h>

#include <iostream>

#include "mutate.h"
#include "readers.h"

namespace {

using namespace pb;

std::string reader;

void write_samples(const std::filesystem::path& folder) {
  constexpr Index most_bytes = 8192;
  const Registry registry = builtin_ops();
  for (const OpDef* op : registry.ops()) {
    int count = 0;
    for (const Sample& sample : samples_of(*op).all) {
      if (sample.kind != Sample::Kind::test) continue;
      Case drawn = draw_case(*op, sample, {DType::bf16}, 0);
      Index bytes = 0;
      for (const auto& [name, input] : drawn.inputs) bytes += input.bytes();
      if (bytes > most_bytes) continue;
      drawn.attrs = drawn.make_op(DType::fp64).attrs();  // all of them, so that each can be changed
      const auto draw = [&](const NamedTensors& outputs) {
        return drawn.cotangents = draw_cotangents(outputs, DType::bf16, 0);
      };
      const NamedTensors results = detail::execute(drawn, {.options = {DType::fp64}, .make_cotangents = draw});
      if (count % 3 == 1) drawn.expected = results;
      if (count % 3 == 2) drawn.cotangents.clear();
      save_case(folder / text(op->name, '-', count++), drawn);
    }
  }
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  for (const std::string_view word : std::span(*argv, *argc)) {
    if (word.starts_with("--reader=")) reader = word.substr(word.find('=') + 1);
    if (word.starts_with("--samples=")) {
      write_samples(word.substr(word.find('=') + 1));
      std::exit(0);
    }
  }
  if (fuzz::readers().contains(reader)) return 0;
  std::cerr << "--reader must be one of:";
  for (const auto& [name, read] : fuzz::readers()) std::cerr << ' ' << name;
  std::cerr << '\n';
  std::exit(2);
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  try {
    fuzz::readers().at(reader)({data, size});
  } catch (const InputError&) {
    return 0;
  } catch (const OutOfMemory&) {
    return 0;
  }
  return 0;
}

extern "C" std::size_t LLVMFuzzerCustomMutator(char* data, std::size_t size, std::size_t most, unsigned seed) {
  return fuzz::mutate(reader, {data, size}, seed).copy(data, most);
}
