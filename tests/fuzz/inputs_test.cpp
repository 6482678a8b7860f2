// The fuzzer's seeds, and an input for each kind of fault that it has found.
#include <pullback/io/file.h>
#include <pullback/lm/text/tables.h>

#include "readers.h"
#include "testing.h"

using namespace pb;

namespace {

/// By its path under inputs/: a part of the result, or of "refused: " and the message.
const std::map<std::string, std::string> outcomes{
    {"case/add", "1 findings, none failed"},
    {"case/empty_but_vast", "tensor \"in.kv_latent\": an empty tensor's other sizes may multiply to at most 1048576"},
    {"case/gradcheck_of_stated_results", "2 findings, none failed"},
    {"data/array", "a[[]<|endoftext|>]]<|im_start|>user\nb<|im_end|>\n<|im_start|>assistant\n[[c<|im_end|>]]"},
    {"data/columns", "user\na\n\nc<|im_end|>\n<|im_start|>assistant\n[[b<|im_end|>]]"},
    {"data/flags_and_calls",
     "\nb<|im_end|>\n<|im_start|>user\nc<|im_end|>\n<|im_start|>assistant\n[[[{\"type\": \"function\""},
    {"data/gzip", "o[[ne<|endoftext|>]]t[[wo\nlines<|endoftext|>]]"},
    {"data/zstd", "o[[ne<|endoftext|>]]t[[wo\nlines<|endoftext|>]]"},
    {"data/each_form", "e\n\nf<|im_end|>\n<|im_start|>assistant\n[[g<|im_end|>]]\nh[[\U0001F600<|endoftext|>]]i[["},
    {"data/utf16", "[[\u00e9\U0001F600<|endoftext|>]]b[[<|endoftext|>]]"},
    {"safetensors/each_kind", "a fp32[2], b bool[1, 3], c fp64[], d int32[0, 2], e bf16[1]"},
    {"safetensors/too_many_elements", "tensor \"a\": the shape [32, 36028797018963967] has too many elements"},
    {"table/parquet", "\"arguments\": {\"b\": \"x\"}"},
    {"table/semicolons", "user\na;\n\"b\"<|im_end|>\n<|im_start|>assistant\n[[c<|im_end|>]]"},
    {"template/generation", "USER: a\nASSISTANT: [[b.]]"},
    {"template/own_chat", "{\n \"role\": \"tool\",\n \"content\": [\n  1e-07\n ]\n}99999999999999999999"},
    {"template/tools", "{\"x\": [1.5, null]}}}]\u00e9\u00e9\n[{'name': 'f'}] 1 1000.0"},
    {"tokenizer/each_stage", "6, 4, 5, 3, 3, 2, 7, 8: <s>ab ab11 \u00e9</s>"},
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
      const bool needs_module = reader == "table" && !lm::can_read_tables();
      CHECK((outcomes.contains(name) && got.find(needs_module ? "cannot be loaded" : outcomes.at(name)) != got.npos));
      ++count;
    }
  }
  CHECK(count == outcomes.size());
}
