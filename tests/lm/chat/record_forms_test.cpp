#include <pullback/lm/chat/chat_template.h>
#include <pullback/lm/records.h>

#include "testing.h"

using namespace pb;
using namespace pb::lm;

namespace {

/// "user:a|assistant*:b", with a star on the messages that are trained; or "prompt[completion]".
std::string shown(const Record& record) {
  if (!record.chat) return text(record.prompt, '[', record.completion, ']');
  const ChatTemplate last(
      "{{ messages[-1].content or '' }}{{ messages[-1].tool_calls|tojson if messages[-1].tool_calls }}");
  std::string all;
  for (std::size_t i = 0; i < record.chat->size(); ++i) {
    all += text(i > 0 ? "|" : "", record.chat->role(i), record.chat->is_trained(i) ? "*:" : ":",
                last.render(record.chat->first(i + 1), false));
  }
  return all;
}

std::string read(std::string_view line, const std::string& columns = {}) {
  std::vector<std::string> all;
  for (const Record& record : parse_records(line, "a.jsonl", columns).items) all.push_back(shown(record));
  return comma_separated(all);
}

std::string rendered(std::string_view line, const char* source) {
  return ChatTemplate(source).render(parse_records(line, "a.jsonl").items.at(0).chat.value_or(Chat()), false);
}

std::string with_flag(std::string_view flag, std::string_view on_user = "") {
  return text(R"({"messages": [{"role": "user", "content": "a")", on_user,
              R"(}, {"role": "assistant", "content": "b", )", flag,
              R"(}, {"role": "user", "content": "c"}, {"role": "assistant", "content": "d"}]})");
}

}  // namespace

TEST_CASE("a flag on a turn makes it context") {
  for (const char* off :
       {R"("weight": 0)", R"("Weight": 0.0)", R"("loss": false)", R"("train": false)", R"("training": "False")",
        R"("masked": true)", R"("loss_scale": 0, "loss": true)", R"("loss_mask": 0)", R"("label": false)"}) {
    CHECK(read(with_flag(off)) == "user:a|assistant:b|user:c|assistant*:d");
  }
  for (const char* on :
       {R"("weight": 1)", R"("weight": null)", R"("loss": true)", R"("masked": false)", R"("label": 0)"}) {
    CHECK(read(with_flag(on, R"(, "weight": 1)")) == "user:a|assistant*:b|user:c|assistant*:d");
  }
  CHECK_ERROR(read(with_flag(R"("weight": 0.5)")), "line 1: message 2: \"weight\" is '0.5'");
  CHECK_ERROR(read(with_flag(R"("train_detail": [{}])")), "message 2", "part of a message");
  CHECK_ERROR(read(with_flag(R"("train": true)", R"(, "train": true)")), "message 1", "only the assistant's");
}

TEST_CASE("a part that is flagged, or is a thought, is never joined into an answer") {
  const auto with_part = [](const char* role, const char* flag) {
    return read(text(R"({"contents": [{"role": ")", role, R"(", "parts": [{"text": "a", )", flag, R"(}, "b"]}]})"));
  };
  CHECK(with_part("model", R"("train": true)") == "assistant*:ab");
  CHECK(with_part("user", R"("train": false)") == "user:ab");
  CHECK_ERROR(with_part("model", R"("train": false)"), "message 1", "whole or not at all");
  CHECK_ERROR(with_part("model", R"("weight": 0)"), "message 1", "whole or not at all");
  CHECK_ERROR(with_part("model", R"("thought": true)"), "message 1", "reasoning_content");
}

TEST_CASE("an answer is never trained on part of its question") {
  const char* plain = R"({"context": "a", "prompt": "b", "completion": "c"})";
  CHECK_ERROR(read(plain), "\"context\" may be part of the question", "--columns context=");
  CHECK(read(plain, "context=context") == "user:b\n\na|assistant*:c");
  CHECK(read(plain, "context=") == "b[c]");
  CHECK(read(R"({"input": "a", "context": "", "prompt": "Q: a", "completion": "c"})") == "Q: a[c]");

  const char* quiz = R"({"question": "a", "choices": ["b", "c"], "answer": "c"})";
  CHECK_ERROR(read(quiz), "\"choices\" may be part of the question");
  CHECK(read(quiz, "context=choices") == "user:a\n\nb\nc|assistant*:c");
  CHECK(read(R"({"question": "b or c?", "options": ["b", "c"], "answer": "c"})") == "user:b or c?|assistant*:c");
}

TEST_CASE("a whole number is an answer, unless it may count among choices") {
  CHECK(read(R"({"problem": "a", "answer": 204})") == "user:a|assistant*:204");
  CHECK_ERROR(read(R"({"question": "b or c?", "choices": ["b", "c"], "answer": 1})"), "must be a string");
}

TEST_CASE("an answer that is labelled false is never trained") {
  const auto labelled = [](const char* label) {
    return text(R"({"prompt": "a", "completion": "b", "label": true})", '\n',
                R"({"prompt": "c", "completion": "d", "label": )", label, '}');
  };
  CHECK(read(labelled("false")) == "a[b]");
  CHECK(read(labelled("\"FALSE\"")) == "a[b]");
  CHECK(read(labelled("\"sport\"")) == "a[b], c[d]");
  CHECK_ERROR(read(labelled("0")), "line 2: \"label\" is 0", "--columns label=");
  CHECK(read(labelled("0"), "label=label") == "a[b]");
  CHECK(read(labelled("0"), "label=") == "a[b], c[d]");
  CHECK(read(R"({"text": "a review", "label": 0})") == "[a review]");
  CHECK_ERROR(read(R"({"messages": [{"role": "assistant", "content": "a"}], "kto_tag": false})"), "every record",
              "answers to avoid");
}

TEST_CASE("turns inside a prompt are context") {
  const std::string turns = R"([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}, )"
                            R"({"role": "user", "content": "c"}])";
  for (const std::string& line :
       {text(R"({"prompt": )", turns, R"(, "completion": [{"role": "assistant", "content": "d"}]})"),
        text(R"({"prompt": )", turns, R"(, "completion": "d"})"), text(R"({"input": )", turns, R"(, "output": "d"})"),
        text(R"({"messages": )", turns, R"(, "response": "d"})")}) {
    CHECK(read(line) == "user:a|assistant:b|user:c|assistant*:d");
  }
}

TEST_CASE("history, context and system are read") {
  CHECK(read(R"({"system": "s", "instruction": "c", "input": "", "output": "d", "history": [["a", "b"]]})") ==
        "system:s|user:a|assistant*:b|user:c|assistant*:d");
  CHECK(read(R"({"query": "c", "response": "d", "history": [{"role": "user", "content": "a"}]})") ==
        "user:a|user:c|assistant*:d");
  CHECK(read(R"({"instruction": "a", "context": "b", "response": "c", "history": []})") == "user:a\n\nb|assistant*:c");
  CHECK(read(R"({"instruction": "a", "question": "b", "answer": "c"})") == "user:a\n\nb|assistant*:c");
  CHECK(read(R"({"system_prompt": "s", "question": "a", "response": "b"})") == "system:s|user:a|assistant*:b");
  CHECK(read(R"({"system": "s", "prompt": "a", "completion": "b"})") == "system:s|user:a|assistant*:b");
  CHECK(read(R"({"systemInstruction": {"parts": [{"text": "s"}]}, "contents": [{"role": "model", "parts": ["b"]}]})") ==
        "system:s|assistant*:b");
  CHECK(read(R"({"system": "", "prompt": "a", "completion": "b"})") == "a[b]");
  CHECK_ERROR(read(R"({"instruction": "c", "output": "d", "history": [["a"]]})"), "\"history\"", "pairs");
}

TEST_CASE("the common names of columns are known, in any case") {
  for (const char* line :
       {R"({"question": "a", "answer": "b"})", R"({"Prompt": "a", " RESPONSE ": "b"})",
        R"({"input": "a", "output": "b"})", R"({"problem": "a", "solution": "b"})",
        R"({"question": "a", "prompt": "Q: a", "answer": "b", "output": "b"})",
        R"({"conversation": [{"from": "human", "value": "a"}, {"from": "model", "value": "b"}]})",
        R"({"contents": [{"role": "user", "parts": [{"text": "a"}]}, {"role": "model", "parts": ["b"]}]})"}) {
    CHECK(read(line) == "user:a|assistant*:b");
  }
  CHECK(read(R"({"content": "a", "conversation": "c17"})") == "[a]");
  CHECK_ERROR(read(R"({"role": "user", "content": "a"})"), "got 'role', 'content'");
  CHECK_ERROR(read(R"({"problem": "a", "solution": "b", "answer": "c"})"), "both \"answer\" and \"solution\"",
              "--columns");
}

TEST_CASE("--columns names the other keys") {
  const char* line = R"({"Body": "a", "reply": "b", "text": "c", "input": "d"})";
  CHECK(read(line, "user=body,assistant=Reply,context=") == "user:a|assistant*:b");
  CHECK(read(line, "user=body,assistant=reply,system=input") == "system:d|user:a|assistant*:b");
  CHECK(read(line, "prompt=body,completion=reply") == "a[b]");
  CHECK(read(line, "text=body") == "[a]");
  CHECK(read(R"({"prompt": "a", "completion": "b"})", "user=prompt,assistant=completion") == "user:a|assistant*:b");
  CHECK(read(text(line, "\n{\"text\": \"e\"}"), "text=reply") == "[b], [e]");
  CHECK_ERROR(read(line, "text=bdy"), "no record has the key \"bdy\"");
  CHECK_ERROR(read(line, "user=body,assistant=rply"), "\"rply\" is missing");
  CHECK_ERROR(read(line, "usr=body"), "'usr=body'", "the parts are messages, user");
  CHECK_ERROR(read(line, "user=body,text=reply"), "two forms");
  CHECK_ERROR(read(R"({"body": "a"})"), "got 'body'", "--columns");
}

TEST_CASE("a record that fits two forms is never read as just its text") {
  CHECK(read(R"({"instruction": "a", "text": "Q: a A: b", "response": "b"})") == "user:a|assistant*:b");
  const char* passage = R"({"instruction": "Sum up.", "text": "A tape.", "response": "tape"})";
  CHECK_ERROR(read(passage), "two forms", "context=text");
  CHECK(read(passage, "context=text") == "user:Sum up.\n\nA tape.|assistant*:tape");
  CHECK(read(passage, "text=") == "user:Sum up.|assistant*:tape");
  CHECK(read(passage, "text=text") == "[A tape.]");
  CHECK_ERROR(read(R"({"text": "a", "answer": "b"})"), "two forms", "user=text");
  CHECK_ERROR(read(R"({"question": "Why?", "text": "A tape.", "response": null})"), "the answer is missing");
}

TEST_CASE("the forms that were read, and the keys that were not, are told") {
  const Records records = parse_records(R"({"Question": "a", "answer": "b", "id": 0, "note": null}
                                           {"question": "a", "answer": "b", "label": false}
                                           {"text": "c", "url": "d"})",
                                        "a.jsonl");
  CHECK(records.notes.forms ==
        std::vector<std::string>{R"(a.jsonl: 1 record read as a question and an answer ("Question", "answer"))",
                                 R"(a.jsonl: 1 record left out, labelled as answers to avoid ("label"))",
                                 R"(a.jsonl: 1 record read as plain text ("text"))",
                                 R"(a.jsonl: keys left out: "id", "url")"});
  CHECK(records.items.at(1).place() == "a.jsonl: line 3");
}

TEST_CASE("tool calls are read in every spelling") {
  const std::string call = R"({"type": "function", "function": {"name": "f", "arguments": {"x": 1}}})";
  for (const char* turns :
       {R"({"role": "assistant", "content": null, "tool_calls": [{"id": null, "type": "function",)"
        R"( "function": {"name": "f", "arguments": "{\"x\": 1}"}}]}, {"role": "tool", "content": "r"})",
        R"({"role": "assistant", "function_call": {"name": "f", "arguments": "{\"x\": 1}"}},)"
        R"( {"role": "function", "name": "f", "content": "r"})",
        R"({"from": "function_call", "value": "{\"name\": \"f\", \"arguments\": {\"x\": 1}}"},)"
        R"( {"from": "observation", "value": "r"})"}) {
    CHECK(read(text(R"({"messages": [)", turns, "]}")) == text("assistant*:[", call, "]|tool:r"));
  }
  const std::string turn = R"({"role": "tool_call", "content": {"name": "f", "arguments": {"x": 1}}})";
  CHECK(read(text(R"({"messages": [{"role": "assistant", "content": "a"}, )", turn, ',', turn, "]}")) ==
        text("assistant*:a[", call, ", ", call, ']'));
  CHECK(rendered(text(R"({"messages": [)", turn, "]}"), "{{ messages[0].get('content') is none }}") == "True");

  const char* name = "{{ tools[0].function.name }}";
  CHECK(rendered(R"({"question": "a", "answer": "b", "functions": [{"name": "f"}]})", name) == "f");
  CHECK(rendered(R"({"conversations": [{"from": "gpt", "value": "a"}], "tools": "[{\"name\": \"f\"}]"})", name) == "f");
  CHECK_ERROR(read(R"({"messages": [{"role": "assistant", "function_call": {"name": "f", "arguments": "{'x': 1}"}}]})"),
              "message 1: the arguments of 'f'", "Python's notation");
  CHECK_ERROR(read(R"({"messages": [{"from": "function_call", "value": "[1]"}]})"), "a function call must be");
}
