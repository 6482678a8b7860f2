#include "readers.h"

#include <pullback/check/replay.h>
#include <pullback/io/printable.h>
#include <pullback/lm/prompt.h>
#include <pullback/lm/record_dataset.h>
#include <pullback/lm/text/unicode.h>
#include <pullback/lm/text_files.h>
#include <pullback/lm/text_pieces.h>

#include <algorithm>
#include <fstream>
#include <stdexcept>

#include "temp_dir.h"

namespace pb::fuzz {
namespace {

/// Not `write_file`, which waits for the disk.
std::filesystem::path as_file(const char* name, std::string_view bytes) {
  static const testing::TempDir folder;
  std::filesystem::remove(folder.path / name);
  std::ofstream(folder.path / name, std::ios::binary) << bytes;
  return folder.path / name;
}

void promised(bool holds, const char* what) { require<std::logic_error>(holds, "a broken promise: ", what); }

std::string read_safetensors(std::string_view input) {
  const Safetensors file(as_file("input.safetensors", input));
  std::vector<std::string> tensors;
  for (const std::string& name : file.names()) {
    const Tensor tensor = file.load(name);
    promised(tensor.shape() == file.shape(name) && tensor.dtype() == file.dtype(name), "a tensor is as listed");
    promised(std::ssize(tensor.to_vector()) == tensor.numel(), "a tensor can be read");
    tensors.push_back(text(name, ' ', tensor));
  }
  return comma_separated(tensors);
}

std::string read_tokenizer(std::string_view input) {
  const std::vector<std::string_view> parts = split(input, divider);
  as_file("config.json", R"({"eos_token_id": [0]})");
  as_file("tokenizer_config.json", parts.size() > 1 ? parts[1] : "{}");
  const auto tokenizer = lm::load_tokenizer(as_file("tokenizer.json", parts[0]).parent_path());

  const std::string_view sample = parts.size() > 2 ? parts[2] : "ab it's 12 e\u0301\u4e16\r\n  <|im_end|>";
  const std::vector<lm::Token> tokens = tokenizer->encode(sample);
  promised(std::ranges::all_of(tokens, [&](lm::Token t) { return t >= 0 && t < tokenizer->size(); }), "ids in range");
  try {
    promised(lm::parse_tokenizer(tokenizer->definition())->encode(sample) == tokens, "a definition gives the same ids");
  } catch (const InputError& error) {
    throw std::logic_error(text("a tokenizer's own definition is refused: ", error.what()));
  }
  return text(comma_separated(tokens), ": ", tokenizer->decode(tokens));
}

std::string read_template(std::string_view input) {
  static const lm::Chat usual(R"([{"role": "user", "content": " Hi, \u00e9 "}, {"role": "assistant", "content": "a\nb",
                                  "tool_calls": [{"function": {"name": "f", "arguments": {"x": [1.5, null]}}}]}])",
                              R"([{"name": "f"}])");
  const std::vector<std::string_view> parts = split(input, divider);
  const lm::ChatTemplate parsed = lm::ChatTemplate::from_file(as_file("input.jinja", parts[0]));
  const lm::Chat chat =
      parts.size() == 1 ? usual : lm::parse_records(lm::decode_text(parts[1]), "chat").items[0].chat.value_or(usual);
  std::string shown = parsed.render(chat, true);
  const lm::ByteTokenizer tokenizer;
  try {
    lm::check_markers(parsed, tokenizer, false);
    for (const lm::Example& example : chat_examples(chat, parsed, tokenizer, 256))
      shown += show_mask(example, tokenizer);
  } catch (const InputError& error) {
    shown += error.what();
  }
  return shown;
}

/// Nothing if the bytes are refused.
std::optional<std::string> decode_in_pieces(std::string_view bytes, std::size_t first, std::size_t others) {
  lm::TextDecoder decoder;
  try {
    std::string all = decoder.push(bytes.substr(0, first));
    for (std::size_t at = first; at < bytes.size(); at += others) all += decoder.push(bytes.substr(at, others));
    decoder.finish();
    return all;
  } catch (const InputError&) {
    return {};
  }
}

struct Documents final : lm::DocumentSink {
  void add(std::string_view text) override { promised(lm::valid_utf8(text) == text, "a document is UTF-8"); }
  void end_document() override {}
};

/// As `train` reads it, which takes no chats, and then as `finetune` does.
std::string read_as_data(const lm::DataSource& source) {
  try {
    Documents documents;
    lm::read_documents(source, documents);
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): the second reading gives the outcome
  }
  static const lm::ChatTemplate chat_template(
      "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}{{ m.tool_calls|tojson if m.tool_calls }}"
      "<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}");
  const lm::ByteTokenizer tokenizer;
  const lm::Records records = lm::read_records(source);
  const lm::RecordDataset data(records, tokenizer, chat_template, 256);
  std::string shown;
  for (Index i = 0; i < data.size(); ++i) shown += show_mask(data.at(i), tokenizer);
  return shown + comma_separated(records.notes.forms);
}

/// JSON, which may be compressed; after a divider, the columns.
std::string read_data(std::string_view input) {
  const std::optional<std::string> whole = decode_in_pieces(input, input.size(), 1);
  promised(whole == decode_in_pieces(input, 32, 1 + input.size() % 7), "pieces decode as the whole does");
  promised(!whole || lm::valid_utf8(*whole) == *whole, "decoded text is UTF-8");
  promised(!whole || lm::read_text(as_file("input.txt", input)) == whole, "a file gives its text");
  promised(printable(printable(input)) == printable(input), "printable text stays as it is");

  const std::vector<std::string_view> parts = split(input, divider);
  return read_as_data({{as_file("input.jsonl", parts[0])}, std::string(parts.size() > 1 ? parts[1] : "")});
}

/// CSV, or Parquet and Arrow, which their first bytes tell.
std::string read_table(std::string_view input) { return read_as_data({{as_file("input.csv", input)}}); }

/// A case may ask for results of any size, as `zeros` does, so they are held to what is quick to compute.
struct SmallMemory : Pinned {
  SmallMemory() { set_memory_limit(Device::cpu, memory_stats(Device::cpu).live + (Index{4} << 20)); }
  ~SmallMemory() { set_memory_limit(Device::cpu, 0); }  // NOLINT(bugprone-exception-escape): 0 is never refused
};

std::string read_case(std::string_view input) {
  static const Registry registry = builtin_ops();
  const SmallMemory limit;
  const Case loaded = load_case(as_file("case.safetensors", input), registry);
  for (const auto& [name, tensor] : loaded.inputs) {
    const bool is_long = std::ranges::any_of(tensor.shape(), [](Index size) { return size > 4096; });
    if (is_long && tensor.numel() == 0) return "not run: the memory limit would not bound its time";
  }
  const Report report = replay(loaded, {.device = Device::cpu}).report;
  return report.count(Status::fail) > 0 ? report.failures() : text(report.findings.size(), " findings, none failed");
}

}  // namespace

const std::map<std::string, Reader, std::less<>>& readers() {
  static const std::map<std::string, Reader, std::less<>> all{{"safetensors", read_safetensors},
                                                              {"tokenizer", read_tokenizer},
                                                              {"template", read_template},
                                                              {"data", read_data},
                                                              {"table", read_table},
                                                              {"case", read_case}};
  return all;
}

std::vector<std::string_view> split(std::string_view input, std::string_view separator) {
  std::vector<std::string_view> parts;
  for (std::size_t end = 0; (end = input.find(separator)) != input.npos; input.remove_prefix(end + separator.size())) {
    parts.push_back(input.substr(0, end));
  }
  parts.push_back(input);
  return parts;
}

}  // namespace pb::fuzz
