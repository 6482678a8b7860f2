// Which text of a record is trained.
#include <pullback/io/file.h>
#include <pullback/lm/prompt.h>
#include <pullback/lm/record_dataset.h>

#include "lm/tiny_qwen2.h"

using namespace pb;
using namespace pb::lm;

namespace {

using Texts = std::vector<std::string>;

Texts masks(const RecordDataset& dataset, const Tokenizer& tokenizer = ByteTokenizer()) {
  Texts shown;
  for (Index i = 0; i < dataset.size(); ++i) shown.push_back(show_mask(dataset.at(i), tokenizer));
  return shown;
}

RecordDataset load(std::string_view lines, const std::string& source, std::optional<Index> max_tokens = {}) {
  return {parse_records(lines, "data.jsonl"), ByteTokenizer(), ChatTemplate(source), max_tokens};
}

std::string say(std::string_view role, std::string_view content, std::string_view more = {}) {
  return text(R"({"role": ")", role, R"(", "content": ")", content, '"', more.empty() ? "" : ", ", more, '}');
}
std::string user(std::string_view content) { return say("user", content); }
std::string assistant(std::string_view content, std::string_view more = {}) { return say("assistant", content, more); }
std::string chat(const Texts& messages) { return text("{\"messages\": [", comma_separated(messages), "]}\n"); }

Texts trained(const std::string& source, const Texts& messages) { return masks(load(chat(messages), source)); }

/// A template that writes <u>, <a> and so on, then `body`, then <e>. Its generation prompt ends in `prefill`.
std::string simple(std::string_view body = "{{ m.content }}", std::string_view prefill = "") {
  return text("{% for m in messages %}<{{ m.role[0] }}>", body, "<e>{% endfor %}{% if add_generation_prompt %}<a>",
              prefill, "{% endif %}");
}

Texts two_turns() { return {user("a"), assistant("b"), user("c"), assistant("d")}; }

constexpr const char* calling =
    R"({"role": "assistant", "content": null, "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}},)"
    R"( {"function": {"name": "g", "arguments": {}}}]})";
constexpr const char* without_reasoning = "{{ m.content.split('</think>')[-1] }}";

}  // namespace

TEST_CASE("a turn that the template later rewrites ends an example") {
  CHECK(trained(simple("{{ '!' if loop.last and m.role != 'user' }}{{ m.content }}"), two_turns()) ==
        Texts{"<u>a<e><a>[[!b<e>]]", "<u>a<e><a>b<e><u>c<e><a>[[!d<e>]]"});
  // An EOS after the whole chat rewrites nothing.
  CHECK(trained(simple() + "{{ '<eos>' if not add_generation_prompt }}", two_turns()) ==
        Texts{"<u>a<e><a>[[b<e>]]<u>c<e><a>[[d<e><eos>]]"});
  // Nor is the end of a turn lost because it is written after the last loop.
  CHECK(trained("{% for m in messages %}{{ '<e>' if not loop.first }}<{{ m.role[0] }}>{{ m.content }}<i>{% endfor %}<e>"
                "{{ '<a>' if add_generation_prompt }}",
                two_turns()) == Texts{"<u>a<i><e><a>[[b<i><e>]]<u>c<i><e><a>[[d<i><e>]]"});
  CHECK_ERROR(RecordDataset(parse_records(chat(two_turns()), "a"), ByteTokenizer(), std::nullopt), "line 1",
              "no chat template");
}

TEST_CASE("generation blocks say what is trained") {
  const auto marking = [](const char* answer) {
    return text(
        "{% macro f(m) %}<a>{% generation %}{{ m.content }}{% endgeneration %}{% endmacro %}{% for m in messages %}"
        "{% if m.role == 'user' %}<u>{{ m.content }}{% else %}",
        answer, "{% endif %}{% endfor %}{{ '<a>' if add_generation_prompt }}");
  };
  CHECK(trained(marking("{% generation %}<a>{{ m.content }}<e> {% endgeneration %}"), two_turns()) ==
        Texts{"<u>a[[<a>b<e> ]]<u>c[[<a>d<e> ]]"});
  CHECK(trained(marking("{{ f(m) ~ '.' }}{% generation %}<e>{% endgeneration %}"), two_turns()) ==
        Texts{"<u>a<a>[[b]].[[<e>]]<u>c<a>[[d]].[[<e>]]"});
  CHECK_ERROR(trained(marking("{{ f(m) if loop.index == 2 else '<a>' ~ m.content }}"), two_turns()), "message 4",
              "generation");
}

TEST_CASE("a turn that is context is rendered but not trained") {
  const Texts messages{user("a"), assistant("b", R"("weight": 0, "thinking": "lost")"),
                       user("c"), assistant("d"),
                       user("e"), assistant("f", R"("weight": 0)")};
  for (const char* body : {"{{ m.content }}",
                           "{% if m.role == 'user' %}{{ m.content }}{% else %}{% generation %}{{ m.content }}{% "
                           "endgeneration %}{% endif %}"}) {
    const Texts shown = trained(simple(body), messages);
    REQUIRE_EQ(shown.size(), 1);
    CHECK(shown[0].starts_with("<u>a<e><a>b<e><u>c<e><a>[[d"));
    CHECK_EQ(shown[0].find('f'), std::string::npos);
  }
}

TEST_CASE("a header that is always appended is not trained") {
  for (const char* source :
       {"{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}<e>{% endfor %}<a>",
        "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}<e>{% endfor %}<{{ 'a' }}>",
        "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}<e>{{ '<a>' if loop.last }}{% endfor %}"}) {
    CHECK(trained(source, two_turns()) == Texts{"<u>a<e><a>[[b<e>]]<u>c<e><a>[[d<e>]]"});
  }
  // With no generation prompt, the model writes the header, and what closes every message is no header.
  CHECK(trained("{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}<e>{% endfor %}", two_turns()) ==
        Texts{"<u>a<e>[[<a>b<e>]]<u>c<e>[[<a>d<e>]]"});
}

TEST_CASE("white space after a template's last tag changes nothing") {
  for (const char* space : {"\n", "\n\n\n", " ", " \r\n\t\r\n"}) {
    CHECK(trained(simple() + space, two_turns()) == trained(simple(), two_turns()));
    CHECK_EQ(ChatTemplate(text("{{ 1 }}", space)).render(Chat(), false), "1");
  }
}

TEST_CASE("a system message that moves to the last turn is in each turn's prompt") {
  const char* source =
      "{% for m in messages[1:] %}{% if m.role == 'user' %}[Q]{{ messages[0].content if loop.last }}"
      "{{ m.content }}[/Q]{% else %}{{ m.content }}<e>{% endif %}{% endfor %}";
  CHECK(trained(source, {say("system", "s"), user("a"), assistant("a"), user("c"), assistant("d")}) ==
        Texts{"[Q]sa[/Q][[a<e>]]", "[Q]a[/Q]a<e>[Q]sc[/Q][[d<e>]]"});
}

TEST_CASE("what the generation prompt writes of the reasoning is not trained") {
  for (const char* body : {"{{ m.content }}", without_reasoning}) {
    const std::string opening = simple(body, "<think>\n");
    for (const char* answer : {R"(<think>\nr</think>b)", "<think>r</think>b", "r</think>b"}) {
      CHECK(trained(opening, {user("a"), assistant(answer)}) == Texts{"<u>a<e><a><think>\n[[r</think>b<e>]]"});
    }
    // An answer must not be taught as reasoning that never ends.
    CHECK(trained(opening, {user("a"), assistant("<b>")}) == Texts{"<u>a<e><a>[[<b><e>]]"});
  }
  CHECK(trained(simple(without_reasoning, "<think>"),
                {user("a"), assistant("<think>r</think>b"), user("c"), assistant("<think>s</think>d")}) ==
        Texts{"<u>a<e><a><think>[[r</think>b<e>]]", "<u>a<e><a>b<e><u>c<e><a><think>[[s</think>d<e>]]"});

  const std::string closing = simple("{{ m.content }}", "<think></think>");
  CHECK(trained(closing, {user("a"), assistant("b")}) == Texts{"<u>a<e><a><think></think>[[b<e>]]"});
  CHECK(trained(closing, {user("a"), assistant("<think>r</think>b")}) == Texts{"<u>a<e><a><think>[[r</think>b<e>]]"});
  CHECK_ERROR(
      trained("{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}{{ '<bot>' if add_generation_prompt }}",
              two_turns()),
      "data.jsonl: line 1: message 2", "generation prompt", "'<bot>'");
}

TEST_CASE("a part that the template drops stops the run") {
  const auto skipping = [](const char* role) {
    return text("{% for m in messages if m.role != '", role,
                "' %}<{{ m.role[0] }}>{{ m.content }}<e>{% endfor %}{{ '<a>' if add_generation_prompt }}");
  };
  CHECK_ERROR(trained(skipping("tool"), {user("a"), assistant("b"), say("tool", "12"), assistant("12")}),
              "data.jsonl: line 1: message 3", "tool message", "--chat-template");
  CHECK_ERROR(trained(skipping("system"), {say("system", "a"), user("a"), assistant("a")}), "message 1",
              "system message");
  CHECK_ERROR(trained(simple(), {user("a"), calling}), "message 2", "tool_calls");
  for (const char* body : {"{{ m.content }}{{ m.tool_calls[0]|tojson if m.tool_calls }}",
                           "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}"}) {
    CHECK_ERROR(trained(simple(body), {user("a"), calling}), "message 2", "tool_calls");
  }
  CHECK_ERROR(trained(simple("{{ m.tool_calls|tojson if m.tool_calls else m.content }}"),
                      {user("a"), assistant("b", R"("tool_calls": [{"function": {"name": "f", "arguments": {}}}])")}),
              "message 2", "its content, 'b'");
  CHECK_ERROR(trained(simple(without_reasoning), {user("a"), assistant("<think>b</think>b")}), "message 2", "</think>");
  CHECK_ERROR(trained(simple("{{ m.content.split('[/R]')[-1] }}"), {user("a"), assistant("[R]r[/R]b")}), "message 2",
              "its content");
  for (const char* field : {R"("reasoning_content": "r")", R"("thinking": "r")", R"("reasoning": "r")"}) {
    CHECK_ERROR(trained(simple(), {user("a"), assistant("b", field)}), "message 2", "reasoning_content");
    CHECK(trained(simple("{{ m.thinking }}{{ m.content }}"), {user("a"), assistant("b", field)}) ==
          Texts{"<u>a<e><a>[[rb<e>]]"});
  }
  // What is rewritten is not dropped.
  CHECK(trained(simple("{{ m.content|trim|upper|tojson }}"), {user(""), assistant(" b<i> ")}) ==
        Texts{R"(<u>""<e><a>[["B<I>"<e>]])"});
  CHECK(load(text(R"({"tools": [{"name": "f"}], )", chat(two_turns()).substr(1)), simple())
            .notes()
            .at(0)
            .find("\"tools\"") != std::string::npos);
}

TEST_CASE("a chat is spelt as its template needs") {
  const Texts call{user("a"), calling};
  const Texts expected{R"(<u>a<e><a>[[f{"x": 1}g{}<e>]])"};
  const auto with_calls = [](const char* before, const char* arguments, const char* after = "") {
    return simple(text(before, "{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments", arguments,
                       " }}{% endfor %}", after));
  };
  CHECK(trained(with_calls("{{ m.content }}", "|tojson"), call) == expected);
  CHECK(trained(with_calls("{{ m.content + '' }}", "|tojson"), call) == expected);
  CHECK(trained(with_calls("{{ m.content }}", ""), call) == expected);
  CHECK(trained(with_calls("{% if m.content is none %}", "", "{% else %}{{ m.content }}{% endif %}"), call) ==
        expected);

  // Arguments that came as JSON text are not printed as a Python dictionary.
  CHECK(trained(with_calls("{{ m.content }}", "|string"),
                {user("a"),
                 R"({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{\"x\": 1}"}}]})"}) ==
        Texts{R"(<u>a<e><a>[[f{"x": 1}<e>]])"});

  const std::string parts = simple("{% for part in m.content %}{{ part.text }}{% endfor %}");
  CHECK(trained(parts, two_turns()) == trained(simple(), two_turns()));
  CHECK_EQ(chat_prompt(Chat(text('[', user("a"), ']')), ChatTemplate(parts)), "<u>a<e><a>");
  CHECK_EQ(chat_prompt(Chat(text('[', calling, ']')), ChatTemplate(simple("{{ m.content + '' }}"))), "<a><e><a>");
  // A list of parts would get the reasoning past this template, as Python's data.
  CHECK_ERROR(trained(simple(text("{% if '</think>' in m.content %}", without_reasoning,
                                  "{% else %}{{ m.content }}{% endif %}")),
                      {user("a"), assistant("<think>r</think>b")}),
              "</think>");
}

TEST_CASE("a long chat trains what its turns do one by one") {
  Texts messages;
  std::string plain, numbered;
  for (int i = 0; i < 20; ++i) {
    messages.insert(messages.end(), {user(text("<a>", i, "<e>")), assistant(text(i))});
    plain += text("<u><a>", i, "<e><e><a>[[", i, "<e>]]");
    numbered += text("<u>", 2 * i, ":<a>", i, "<e><e><a>[[", i, "<e>]]");
  }
  CHECK(trained(simple(), messages) == Texts{plain});
  CHECK(trained(simple("{{ loop.index0 ~ ':' if m.role == 'user' }}{{ m.content }}"), messages) == Texts{numbered});
  // No excerpt shows that this one rewrites a turn.
  const Texts late = trained(simple("{{ '!' if loop.index == 4 and loop.length > 30 }}{{ m.content }}"), messages);
  REQUIRE_EQ(late.size(), 2);
  CHECK(plain.starts_with(late[0]));
  CHECK(late[1].starts_with("<u><a>0<e><e><a>0<e><u><a>1<e><e><a>!1<e>"));

  const std::string rewriting = simple("{{ '!' if loop.last and m.role != 'user' }}{{ m.content }}");
  const Texts each = trained(rewriting, messages);
  const RecordDataset start = load(chat(messages), rewriting, 65);
  CHECK(masks(start) == Texts(each.begin(), each.begin() + 3));
  CHECK_EQ(start.truncated(), 1);
  messages[33] = assistant("b", R"("thinking": "r")");
  CHECK_ERROR(trained(simple(), messages), "message 34", "reasoning");
}

TEST_CASE("a long chat is rendered whole only once") {
  Texts messages;
  for (int i = 0; i < 30; ++i) messages.insert(messages.end(), {user("a"), assistant("b")});
  const std::string wary = "{{ raise_exception('a long start') if 24 < messages|length < 60 }}";
  for (const std::string& source : {simple(), simple("{{ loop.index if m.role == 'user' }}.{{ m.content }}"),
                                    simple() + "{{ '<eos>' if not add_generation_prompt }}",
                                    simple() + "{{ '<a>' if not add_generation_prompt }}"}) {
    CHECK_EQ(load(chat(messages), wary + source).size(), 1);
  }
}

TEST_CASE("masks follow the text as the tokenizer normalises it") {
  const auto tokenizer = load_tokenizer(testing::tiny_qwen2());
  const auto shown = [&](const char* word) {
    const Records records = parse_records(chat({user(word), assistant(word), user(word), assistant(word)}), "a");
    return masks(RecordDataset(records, *tokenizer, ChatTemplate::for_bytes()), *tokenizer);
  };
  CHECK(shown("e\u0301e\u0301") == shown("\u00e9\u00e9"));
}

TEST_CASE("an answer that does not fit is left out whole") {
  const std::string lines = chat(two_turns()) + chat({user("a"), assistant("long answer, too long to fit")}) +
                            chat({user("a")}) +
                            R"({"prompt": "p", "completion": "a completion of more than 27 bytes"})";
  const RecordDataset dataset = load(lines, simple(), 27);
  CHECK(masks(dataset) == Texts{"<u>a<e><a>[[b<e>]]"});
  CHECK_EQ(dataset.truncated(), 3);
  CHECK_EQ(dataset.dropped(), 3);
  REQUIRE_EQ(dataset.notes().size(), 2);
  CHECK(dataset.notes()[0].ends_with("line 1, line 2, line 4"));
  CHECK(dataset.notes()[1].ends_with("line 3"));
  CHECK(masks(load(lines, simple(), 28)) == Texts{"<u>a<e><a>[[b<e>]]<u>c<e><a>[[d<e>]]"});
  CHECK_ERROR(load(lines, simple(), 13), "first 13 tokens", "line 1");

  const RecordDataset whole = load(lines, simple());
  CHECK_EQ(whole.longest(), 41);
  CHECK_EQ(whole.line(2), 4);
  CHECK_EQ(whole.fingerprint(), load(lines, simple(), whole.longest()).fingerprint());
  // White space after the last answer need not fit.
  CHECK(load(chat({user("a"), assistant("b")}), ChatTemplate::for_bytes().source(), 22).notes().empty());
}

TEST_CASE("a long text is split so that each token is predicted once") {
  const RecordDataset dataset = load("\n{\"text\": \"abcdefg\"}", simple(), 4);
  CHECK(masks(dataset) == Texts{"a[[bcd]]", "d[[efg]]", "g[[<|endoftext|>]]"});
  CHECK_EQ(dataset.line(2), 2);
  CHECK(dataset.notes().at(0).ends_with("line 2"));
  CHECK_NE(load(R"({"text": "abc"})", simple()).fingerprint(),
           load(R"({"prompt": "ab", "completion": "c"})", simple()).fingerprint());
}

TEST_CASE("a text that starts with BOS gets no second one") {
  const testing::FolderCopy folder;
  folder.patch("tokenizer.json", R"({"post_processor": {"type": "TemplateProcessing",
      "single": [{"SpecialToken": {"id": "<|endoftext|>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
      "special_tokens": {"<|endoftext|>": {"id": "<|endoftext|>", "ids": [310], "tokens": ["<|endoftext|>"]}}}})");
  const auto adding = load_tokenizer(folder.path), plain = load_tokenizer(testing::tiny_qwen2());
  CHECK(encode_document("<|endoftext|>Up", *adding) == adding->encode("Up"));
  CHECK(encode_document("Up", *adding) == adding->encode("Up"));
  CHECK_EQ(encode_document("<|endoftext|><|endoftext|>", *plain).size(), 2);
  CHECK_EQ(show_mask(completion_example("<|endoftext|>Up?", "No", *adding), *adding),
           "<|endoftext|>Up?[[No<|im_end|>]]");
}

TEST_CASE("a greeting that a template has no prompt for is named, with a remedy that works") {
  const std::string source = "{{ messages[0].role[0] }}" + simple();
  CHECK_ERROR(trained(source, {assistant("a"), user("b"), assistant("c")}), "nothing before it", "\"weight\": 0");
  CHECK(trained(source, {assistant("a", R"("weight": 0)"), user("b"), assistant("c")}) ==
        Texts{"a<a>a<e><u>b<e><a>[[c<e>]]"});
}
