#include <pullback/io/file.h>
#include <pullback/lm/record_dataset.h>
#include <pullback/lm/text/json.h>

#include "testing.h"

using namespace pb;
using namespace pb::lm;

namespace {

using Texts = std::vector<std::string>;

RecordDataset load(std::string_view lines, std::optional<Index> max_tokens = {},
                   const std::optional<ChatTemplate>& chat_template = ChatTemplate::for_bytes()) {
  return {parse_records(lines, "data.jsonl"), ByteTokenizer(), chat_template, max_tokens};
}

Texts masks(const Dataset& dataset) {
  Texts shown;
  for (Index i = 0; i < dataset.size(); ++i) shown.push_back(show_mask(dataset.at(i), ByteTokenizer()));
  return shown;
}

constexpr std::string_view exchange =
    R"({"messages": [{"role": "user", "content": "é?"}, {"role": "assistant", "content": "Yes."}]})";
constexpr std::string_view exchange_mask =
    "<|im_start|>user\né?<|im_end|>\n<|im_start|>assistant\n[[Yes.<|im_end|>]]\n";
constexpr std::string_view two_turns = R"({"messages": [{"role": "user", "content": "a"}, )"
                                       R"({"role": "assistant", "content": "b", "thought": "1"}, )"
                                       R"({"role": "user", "content": "c"}, )"
                                       R"({"role": "assistant", "content": "d", "thought": "2"}, )"
                                       R"({"role": "user", "content": "unanswered"}]})";

}  // namespace

TEST_CASE("chat examples equal those of transformers") {
  const std::filesystem::path folder = "tests/cases/tiny-qwen2";
  const jinja::Value chats = parse_json(read_file(folder / "expected.json"))["chats"];
  const auto tokenizer = load_tokenizer(folder);
  REQUIRE_EQ(chats.as_list().size(), 2);
  for (const jinja::Value& chat : chats.as_list()) {
    const RecordDataset dataset(parse_records(dump_json(chat), "chat"), *tokenizer, ChatTemplate::from_folder(folder));
    REQUIRE_EQ(dataset.size(), std::ssize(chat["examples"].as_list()));
    for (Index i = 0; i < dataset.size(); ++i) {
      const Example example = dataset.at(i);
      const jinja::Value expected = chat["examples"].as_list()[i];
      CHECK_EQ(tokenizer->decode(example.ids), expected["text"].as_string());
      CHECK_EQ(text('[', comma_separated(example.ids), ']'), expected["ids"].str());
      CHECK_EQ(text('[', comma_separated(example.trained), ']'), expected["trained"].str());
    }
  }
}

TEST_CASE("a mask holds the stop token, and ends before the next user turn") {
  CHECK(masks(load(two_turns)) == Texts{"<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n[[b<|im_end|>]]\n"
                                        "<|im_start|>user\nc<|im_end|>\n<|im_start|>assistant\n[[d<|im_end|>]]\n"});
}

TEST_CASE("every form of a record gives the same exchange") {
  for (
      const char* line : {
          R"({"conversations": [{"from": "human", "value": "é?"}, {"from": "GPT", "value": "Yes.", "n": 1}]})",
          R"({"instruction": "é?", "input": "", "output": "Yes.", "text": "unused"})",
          R"({"Instruction": "\u00e9?", "input": null, "Output": "Yes.", "messages": null})",
          R"({"prompt": [{"role": "user", "content": "é?"}], "completion": [{"role": "assistant", "content": "Yes."}]})",
          // NOLINTNEXTLINE(bugprone-suspicious-missing-comma): one line, in two parts
          R"({"prompt": "unused", "tools": null, "messages": [{"role": "User", "content": [{"type": "text", "text": "é"},)"
          R"( {"type": "text", "text": "?"}]}, {"role": "assistant", "content": "Yes.", "tool_calls": null}]})",
      }) {
    CHECK_EQ(masks(load(line)).at(0), exchange_mask);
  }
  CHECK_EQ(
      masks(load(R"({"system": "s", "instruction": "a", "input": "b", "output": "c"})")).at(0),
      "<|im_start|>system\ns<|im_end|>\n<|im_start|>user\na\n\nb<|im_end|>\n<|im_start|>assistant\n[[c<|im_end|>]]\n");
  CHECK(masks(load("{\"prompt\": \"2+2=\", \"completion\": \"4\"}\n{\"text\": \"ab\\u001b\"}", {}, std::nullopt)) ==
        Texts{"2+2=[[4<|endoftext|>]]", "a[[b\\x1b<|endoftext|>]]"});
}

TEST_CASE("records are read as people save them") {
  const testing::TempDir dir;
  const std::filesystem::path file = dir.path / "mes données.JSONL";
  const std::string indented = text("{\n  ", exchange.substr(1, exchange.size() - 2), ",\n  \"note\": \"}\\\"]\"\n}");
  for (const std::string& saved :
       {text("\xEF\xBB\xBF", exchange, "\r\n \r\n\r\n\xEF\xBB\xBF", exchange), text('[', exchange, ',', exchange, ']'),
        text("[\n", indented, ",\n", indented, "\n]\n"), text(indented, '\n', indented),
        text(exchange.substr(0, 14), '\n', exchange.substr(14), '\n', exchange)}) {
    write_file(file, saved);
    CHECK(masks(RecordDataset(read_records(file), ByteTokenizer(), ChatTemplate::for_bytes())) ==
          Texts(2, std::string(exchange_mask)));
  }
  std::string utf16 = "\xFF\xFE";
  for (const char c : std::string_view(R"({"text": "a"})")) utf16 += {c, '\0'};
  write_file(file, utf16);
  CHECK_EQ(read_records(file).items.at(0).completion, "a");
  write_file(file, "prompt,completion\na,b\n");
  CHECK_ERROR(read_records(file), "données", "not JSON", ".csv");
  CHECK_ERROR(load(" \n"), "no examples");
}

TEST_CASE("a message's keys and parts may be in any case, and further keys never replace them") {
  for (const char* answer : {R"({"Role": "assistant", "Content": "Yes.", "from": "user", "value": "5 stars"})",
                             R"({"From": "gpt", "Value": [{"Type": "TEXT", "Text": "Ye"}, {"text": "s."}]})"}) {
    CHECK(masks(load(text(R"({"messages": [{"role": "user", "content": "é?"}, )", answer, "]}"))) ==
          Texts{std::string(exchange_mask)});
  }
  const Chat calling(R"([{"role": "assistant", "Tool_Calls": ["f"]}])");
  CHECK(ChatTemplate("{{ messages[0].tool_calls[0] }}", "").render(calling, false) == "f");
}

TEST_CASE("bad records are reported by line") {
  for (const auto& [line, cause] : std::initializer_list<std::pair<const char*, const char*>>{
           {R"({"text": "cut)", "not valid JSON at column"},
           {R"({"text": "a"} {"text": "b"})", "not valid JSON"},
           {R"({"text": 1e999})", "not valid JSON"},
           {"3", "expected an object"},
           {R"({"question": "a", "text": null})", "'question', 'text' (null)"},
           {R"({"instruction": "a"})", "\"output\" is missing"},
           {R"({"prompt": "a", "completion": 4})", "\"completion\" must be a string"},
           {R"({"messages": "hello"})", "must be a list"},
           {R"({"messages": []})", "empty"},
           {R"({"messages": [{"role": "assistent", "content": "a"}]})", "message 1: the role 'assistent'"},
           {R"({"messages": [{"role": "user"}]})", "\"content\""},
           {R"({"messages": [{"role": "user", "content": [{"type": "image"}]}]})", "'image'"},
           {R"({"messages": [{"role": "user", "content": [{"type": "text"}]}]})", "\"text\" must be a string"},
       }) {
    CHECK_ERROR(parse_records(text(exchange, "\n\n", line, '\n', exchange), "a.jsonl"), "a.jsonl: line 3: ", cause);
  }
  CHECK_ERROR(load(text(exchange, ",\n", exchange, ',')), "line 1: ", "line 2: ");
  CHECK_ERROR(load(text("{}\n", exchange, "\n{}")), "line 1: ", "line 3: ");
  CHECK_ERROR(load(text("[\n", exchange, ",\n{}]")), "line 3, item 2: ");
  CHECK_ERROR(load(text('[', exchange, ",\n")), "ends inside");
  CHECK_ERROR(load(text('[', exchange, "]\n", exchange)), "line 2: ", "more after");
}
