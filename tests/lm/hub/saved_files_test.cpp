#include <pullback/lm/model_files.h>
#include <pullback/lm/records.h>
#include <pullback/lm/text/json.h>
#include <pullback/lm/text_files.h>
#include <sys/stat.h>

#include "lm/tiny_qwen2.h"

using namespace pb;
using namespace pb::lm;
using namespace pb::testing;
using namespace std::string_view_literals;
namespace fs = std::filesystem;

namespace {

constexpr std::array descriptions{"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"};

std::string rendered(const ModelFiles& files) {
  const std::optional<ChatTemplate> found = files.chat_template({});
  return found ? found->render(Chat(R"([{"role": "user", "content": "é"}])"), true) : "";
}

}  // namespace

TEST_CASE("a model's files may have a byte-order mark and CRLF, or be UTF-16") {
  const ModelFiles clean({tiny_qwen2()});
  REQUIRE(rendered(clean).ends_with("é<|im_end|>\n<|im_start|>assistant\n"));
  for (const bool wide : {false, true}) {
    const FolderCopy folder;
    for (const char* name : descriptions) {
      std::string saved = wide ? "\xFF\xFE" : "\xEF\xBB\xBF";
      for (const char c : read_json(folder.path / name).dump(1, '\t', true)) {
        for (const char unit : c == '\n' ? "\r\n"sv : std::string_view(&c, 1)) {
          saved.append(1, unit).append(wide ? 1 : 0, '\0');
        }
      }
      write_file(folder.path / name, saved);
    }
    const ModelFiles files({folder.path});
    CHECK(files.base.projections() == clean.base.projections());
    CHECK(files.base.stop_tokens() == clean.base.stop_tokens());
    CHECK(files.base.tokenizer()->definition() == clean.base.tokenizer()->definition());
    CHECK(rendered(files) == rendered(clean));
  }
}

TEST_CASE("every reader of JSON names the common slips") {
  for (const auto& [saved, cause] :
       std::initializer_list<std::pair<const char*, const char*>>{{R"({"a": 1, })", "column 10: remove the comma"},
                                                                  {R"({"a": NaN})", "column 7: JSON has no NaN"},
                                                                  {R"({"a": -Infinity})", "JSON has no NaN"},
                                                                  {"{'a': 1}", "column 2: this is Python's notation"},
                                                                  {R"({"a": False})", "Python's notation"},
                                                                  {"// a note\n{}", "column 1: JSON has no comments"},
                                                                  {"```json\n{}\n```", "Markdown fence"},
                                                                  {"<!DOCTYPE html>\n{}", "a web page"},
                                                                  {R"({"a": "\#"})", "invalid string"}}) {
    CHECK_ERROR(parse_records(saved, "data.jsonl"), "data.jsonl: line 1", cause);
    for (const char* name : descriptions) {
      const FolderCopy folder;
      write_file(folder.path / name, saved);
      CHECK_ERROR(ModelFolder(folder.path), name, cause);
    }
  }
  CHECK_ERROR(parse_records("// a, note\n[\n  {\"text\": \"a\"}\n]", "data.json"), "line 1", "JSON has no comments");
  CHECK_ERROR(check_json_object("{\n\"a\": 1\n  ]"), "line 3, column 3: unexpected ']'");
  CHECK_ERROR(check_json_object(" \n"), "it is empty");
  CHECK_ERROR(check_json_object("[]"), "expected a JSON object, got a list");
}

TEST_CASE("a model's files are refused beyond their limits, and before a pipe is waited on") {
  for (const char* name :
       {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}) {
    const FolderCopy folder;
    const fs::path file = folder.path / name;
    write_file(file, "");
    CHECK_ERROR(ModelFiles({folder.path}).chat_template({}), name, "empty");
    fs::resize_file(file, (128 << 20) + 1);
    CHECK_ERROR(ModelFiles({folder.path}).chat_template({}), name, "larger than 128 MiB");
    fs::remove(file);
    REQUIRE(mkfifo(file.c_str(), 0600) == 0);
    CHECK_ERROR(ModelFiles({folder.path}).chat_template({}), name, "a pipe");
  }
  const auto nested = [](std::size_t levels) {
    return text("{\"a\":", std::string(levels - 1, '['), std::string(levels - 1, ']'), '}');
  };
  CHECK_NOTHROW(check_json_object(nested(128)));
  CHECK_ERROR(check_json_object(nested(129)), "nested more than 128");
  std::string many = "{\"a\":[";
  for (int i = 0; i < 1 << 23; ++i) many += "0,";
  CHECK_ERROR(check_json_object(many + "0]}"), "more than 8388608 values");
}

TEST_CASE("weights and tokenizers in other formats are named") {
  for (const auto& [name, what] :
       std::initializer_list<std::pair<const char*, const char*>>{{"Model-Q4_K_M.GGUF", "a GGUF file"},
                                                                  {"pytorch_model-00001-of-00002.bin", "a pickle"},
                                                                  {"consolidated.00.pth", "a pickle"},
                                                                  {"model-00001-of-00002.safetensors", "the index"},
                                                                  {"model.SAFETENSORS", "rename it"}}) {
    const FolderCopy folder;
    fs::rename(folder.path / "model.safetensors", folder.path / name);
    write_file(folder.path / "training_args.bin", "");
    CHECK_ERROR(ModelFolder(folder.path), name, what);
    fs::remove(folder.path / "config.json");
    CHECK_ERROR(ModelFolder(folder.path), "no config.json", name, what);
  }
  const FolderCopy adapter(tiny_qwen2() / "adapter");
  fs::rename(adapter.path / "adapter_model.safetensors", adapter.path / "adapter_model.bin");
  CHECK_ERROR(Adapter(adapter.path), "adapter_model.bin is a pickle");
  CHECK_ERROR(Adapter(adapter.path / "adapter_model.bin"), "expected the folder");
  CHECK_ERROR(ModelFolder(tiny_qwen2() / "model.safetensors"), "give the folder");

  const FolderCopy folder;
  fs::rename(folder.path / "tokenizer.json", folder.path / "tokenizer.model");
  CHECK_ERROR(ModelFolder(folder.path), "tokenizer.model but no tokenizer.json", "save_pretrained");
}

TEST_CASE("a null key does not hide its other spelling, and a system prompt may be text parts") {
  CHECK(parse_records(R"({"text": null, "Text": "a"})", "").items.at(0).completion == "a");
  const auto with_system = [](const char* system) {
    const Records records = parse_records(text(R"({"instruction": "q", "output": "r", "system": )", system, '}'), "");
    return ChatTemplate::for_bytes().render(records.items.at(0).chat.value(), false);
  };
  CHECK(with_system(R"([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}])") == with_system(R"("ab")"));
  CHECK_ERROR(with_system("5"), "\"system\" must be a string");
}

TEST_CASE("archives and pickles are not taken for text") {
  const TempDir dir;
  for (const auto& [name, bytes, what] : {std::tuple{"rows.xlsx", "PK\x03\x04"sv, "save it as CSV"},
                                          {"rows.xz", "\xFD\x37zXZ"sv, "compressed with xz"},
                                          {"rows.pkl", "\x80\x04\x95"sv, "a pickle"}}) {
    write_file(dir.path / name, bytes);
    CHECK_ERROR(read_corpus(dir.path / name), name, what);
  }
  write_file(dir.path / "rows.txt", "text,b\n1,2\n");
  const Corpus corpus = read_corpus(dir.path);
  CHECK(corpus.documents == std::vector<std::string>{"text,b\n1,2\n"});
  CHECK(corpus.skipped.size() == 3);
}

TEST_CASE("a bad file is refused at its fault, and the rest is not read") {
  const TempDir dir;
  const fs::path file = dir.path / "data.jsonl";
  // A reader that went on would meet this zero, and call the file binary.
  const auto start_with = [&](const std::string& bytes) { write_file(file, bytes + '\0'); };
  start_with("a,b\n" + std::string(1 << 17, 'x'));
  CHECK_ERROR(read_records(file), "CSV");
  CHECK_ERROR(read_text(file, 1000), "data.jsonl: it is longer than 1000 bytes");
  if (sanitized) return;
  start_with("{}\n{\"text\": \"" + std::string(33 << 20, 'x'));
  CHECK_ERROR(read_records(file), "data.jsonl: line 2: it is longer than 32 MiB");
}
