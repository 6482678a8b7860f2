#include <pullback/io/file.h>
#include <pullback/lm/chat_template.h>

#include "testing.h"

using namespace pb;
using namespace pb::lm;

namespace {

std::string render(const std::string& source, std::string_view variables = {}) {
  return ChatTemplate(source).render(Chat("[]", {}, variables), false);
}

std::string repeat(std::string_view part, int count) {
  std::string whole;
  for (int i = 0; i < count; ++i) whole += part;
  return whole;
}

using Pairs = std::initializer_list<std::pair<const char*, const char*>>;

}  // namespace

TEST_CASE("template expressions mean what they do in Python") {
  for (const auto& [source, expected] : Pairs{
           {"1 + 2 * 3 if false else 7 % -2 - [1]|length", "-2"},
           {"[-7 // 2, 7 / 2, 2 * 1.0, 1e16, 0.00001]", "[-4, 3.5, 2.0, 1e+16, 1e-05]"},
           {"'a' + ' b '|trim + 'c' ~ 1", "abc1"},
           {"[0 or 'x', '' and 1, not 1 == 2, not missing is defined]", "['x', '', True, True]"},
           {"['é' in 'café', 2 not in [1], 'k' in {'k': none}, 1 in missing]", "[True, True, True, False]"},
           {"'héllo'[1:-1] ~ 'hé'[-1] ~ 'hé'|length ~ [1, 2, 3][::-1] ~ [1][5:]", "éllé2[3, 2, 1][]"},
           {"missing ~ [1][3] ~ {}.a ~ none.a ~ ('x' if false) ~ missing|default('d')", "d"},
           {"'\\u3000\\x1c a\\u200b\\u00a0\\n'|trim", "a\u200b"},
           {"'<a>b<a>\\n\\nc '.split('<a>')[-1].lstrip('\\n').replace('c', 'd' \"e\")", "de "},
           {"'abc'.startswith(('x', 'a')) and 'abc'.endswith('bc')", "True"},
           {"['s' is iterable, 's' is mapping, 0 is false, none is not none]", "[True, False, False, False]"},
           {"['a', 'b', 'c']|reject('equalto', 'b')|join(', ')", "a, c"},
           {"[{'k': 1}, {'k': 2}]|selectattr('k', 'eq', 2)|list", "[{'k': 2}]"},
           {"{'a': {'b': \"it's\\n\\xa0\"}}", "{'a': {'b': \"it's\\n\\xa0\"}}"},
       }) {
    CHECK_EQ(render(text("{{ ", source, " }}")), expected);
  }
}

TEST_CASE("template statements and whitespace control") {
  for (const auto& [source, expected] : Pairs{
           {"a\n  {% if 1 %}\n  b\n  {% endif %}\nc\n\n", "a\n  b\nc\n"},
           {"a {% if 1 %} b {% endif %} \n {{ 1 }}\n.", "a  b  \n 1\n."},
           {"a \n {{- 1 -}} \n b\r\n  {# note #}\r\n  {%+ if 1 +%}\nc{% endif %}", "a1b\n  \nc"},
           {"{% if 0 %}a{% elif '' %}b{% elif [0] %}c{% else %}d{% endif %}{{ '}}' }}", "c}}"},
           {"{% for x in 'abc' if x != 'b' %}{{ loop.index }}{{ x }}{{ loop.last }}{% endfor %}", "1aFalse2cTrue"},
           {"{% for k, v in {'z': 1, 'a': 2}|items %}{{ k }}{{ v }}{% endfor %}", "z1a2"},
           {"{% for x in missing %}a{% else %}b{% endfor %}", "b"},
           {"{% for i in range(9) %}{% if i == 0 %}{% continue %}{% elif i == 3 %}{% break %}{% endif %}{{ i }}{% "
            "endfor %}",
            "12"},
           {"{% set n = 0 %}{% set s = namespace(n=0) %}"
            "{% for i in [1, 2] %}{% set n = n + i %}{% set s.n = s.n + i %}{{ n }}{% endfor %}{{ n }}{{ s.n }}",
            "1203"},
       }) {
    CHECK_EQ(render(source), expected);
  }
}

TEST_CASE("tojson keeps the order of keys, text and numbers") {
  const std::string json = R"({"z": "é<\"\n\u0001", "a": [1.0, null, true, 123456789012345678901234567890], "e": {}})";
  CHECK_EQ(render("{{ x|tojson }}", "{\"x\": " + json + "}"), json);
  CHECK_EQ(render("{{ {'a': [1, []]}|tojson(indent=2) }}"), "{\n  \"a\": [\n    1,\n    []\n  ]\n}");
}

TEST_CASE("a template sees tools, tool calls and variables") {
  const ChatTemplate tool_use(
      "{{ tools|tojson }}{{ mood }}{% for m in messages %}|{{ m.role }}:{{ m.content }}"
      "{% if 'tool_calls' in m %}{{ m.tool_calls[0].arguments|tojson }}{% endif %}{% endfor %}"
      "{{ '>' if add_generation_prompt }}{{ strftime_now('%d') if strftime_now is defined }}");
  const Chat chat(R"([{"role": "user", "content": "a", "tool_calls": null},
                      {"role": "assistant", "content": null, "tool_calls": [{"arguments": {"q": 1}}]},
                      {"role": "tool", "content": {"r": true}}])",
                  R"([{"name": "f"}])", R"({"mood": "calm"})");
  CHECK_EQ(tool_use.render(chat, true), R"([{"name": "f"}]calm|user:a|assistant:{"q": 1}|tool:{'r': True}>)");
  CHECK_EQ(tool_use.render(Chat(), false), "null");
  CHECK_ERROR(ChatTemplate::for_bytes().render(chat, false), "built-in", "tool calls");
  CHECK_ERROR(Chat("[]", {}, "[1]"), "variables must be an object");
  CHECK_ERROR(Chat().add("user", "\xFF"), "message 1", "UTF-8");
}

TEST_CASE("a template is refused by name and line") {
  for (const auto& [source, cause] : Pairs{
           {"{% macro f() %}{% endmacro %}", "tag 'macro'"},
           {"{% include 'x' %}", "tag 'include'"},
           {"{% if false %}{{ x|wordwrap }}{% endif %}", "filter 'wordwrap'"},
           {"{{ x is odd }}", "test 'odd'"},
           {"{{ x.pop() }}", "method 'pop'"},
           {"{{ {'items': 1}.items }}", "method items"},
           {"{{ lipsum() }}", "function 'lipsum'"},
           {"{{ 1|tojson(sort_keys=true) }}", "'sort_keys'"},
           {"{{ 1 < 2 < 3 }}", "chain of comparisons"},
           {"{% if 1 %}", "{% endif %}"},
           {"{% endfor %}", "out of place"},
           {"{% break %}", "outside a loop"},
           {"{{ 'a }}", "never closed"},
           {"{{ (1 }}", "')'"},
           {"{{ 'a' + bos_token }}", "undefined 'bos_token'"},
           {"{{ messages[0].role }}", "'role'"},
           {"{{ 1 // 0 }}", "zero"},
           {"{{ 9223372036854775807 + 1 }}", "64 bits"},
           {"{{ raise_exception('one call only') }}", "one call only"},
       }) {
    CHECK_ERROR(render(text("{# one\ntwo #}\n", source)), "chat template: line 3: ", cause);
  }
}

TEST_CASE("a template's depth, steps and output are bounded") {
  const auto looped = [](const char* start, const char* next) {
    return render(
        text("{% set s = namespace(x=", start, ") %}{% for i in range(999) %}{% set s.x = ", next, " %}{% endfor %}"));
  };
  CHECK_ERROR(render("{{ " + repeat("(", 10'000) + " }}"), "nested");
  CHECK_ERROR(render("{{ " + repeat("not ", 10'000) + "1 }}"), "nested");
  CHECK_ERROR(render(repeat("{% if 1 %}", 1'000)), "nested");
  CHECK_ERROR(render("{{ 1" + repeat(" + 1", 1'000) + " }}"), "chains");
  CHECK_ERROR(render("", "{\"x\": " + repeat("[", 10'000)), "nested");
  CHECK_ERROR(looped("1", "[s.x]"), "nested");
  CHECK_ERROR(looped("1", "[s.x, s.x]"), "32 MiB");
  CHECK_ERROR(looped("'a'", "s.x ~ s.x"), "32 MiB");
  CHECK_ERROR(looped("'a' * 1000000", "s.x|trim"), "steps");
  CHECK_ERROR(looped("'a' * 10000", "s.x|join"), "steps");
  CHECK_ERROR(render("{{ 'a' * 9000000000000000000 }}"), "32 MiB");
  CHECK_ERROR(render("{{ range(9000000000000000000)|length }}"), "items");
  CHECK_ERROR(render("{% for i in range(99999) %}" + repeat("text ", 200) + "{% endfor %}"), "output");

  // A pass over a large operand for each item would take hours.
  CHECK_EQ(render("{{ range(500000)|selectattr('a' * 9000000)|list }}"), "[]");
  CHECK_EQ(render("{% set s = namespace(x=[{'a': 0, 'b': 0}]) %}{% for i in range(18) %}{% set s.x = s.x + s.x %}"
                  "{% endfor %}{% set k = 'a' * 5000000 %}{{ {k ~ 'a': 0, k ~ 'b': 0} in s.x }}"),
           "False");
}

TEST_CASE("a chat template is found in a model's folder") {
  const testing::TempDir dir;
  const auto configure = [&](std::string_view json) { write_file(dir.path / "tokenizer_config.json", json); };
  const auto found = [&] {
    const std::optional<ChatTemplate> own = ChatTemplate::from_folder(dir.path);
    return own ? own->render(Chat(), false) : "none";
  };
  CHECK_EQ(found(), "none");
  configure(R"({"chat_template": null})");
  CHECK_EQ(found(), "none");
  configure(R"({"chat_template": "{{ bos_token }}|{{ eos_token }}", "bos_token": null, "eos_token": "E"})");
  CHECK_EQ(found(), "|E");
  write_file(dir.path / "special_tokens_map.json", R"({"bos_token": "b", "eos_token": {"content": "e"}})");
  CHECK_EQ(found(), "b|e");
  configure(R"({"chat_template": "{{ bos_token }}|{{ eos_token }}|{{ sep_token }}", "eos_token": "E", "sep_token": "S",
                "added_tokens_decoder": {}})");
  CHECK_EQ(found(), "b|E|S");
  std::filesystem::remove(dir.path / "special_tokens_map.json");
  configure(R"({"chat_template": ""})");
  CHECK_EQ(found(), "none");
  configure(R"({"chat_template": [{"name": "default", "template": "d"}, {"name": "tool_use", "template": "t"}]})");
  CHECK_EQ(found(), "d");
  CHECK_ERROR(ChatTemplate::from_folder(dir.path).value().render(Chat("", "[{}]"), false), "tool_use");
  configure(R"({"chat_template": [{"name": "rag", "template": "r"}]})");
  CHECK_ERROR(found(), "tokenizer_config.json", "default");
  configure(R"({"chat_template": [{"name": "rag", "template": "r"}, {"name": "default", "template": "{{ bos_token }}"}],
                "bos_token": {"content": "B"}})");
  CHECK_EQ(found(), "B");
  write_file(dir.path / "chat_template.jinja", "\xEF\xBB\xBF{{ bos_token }}!\r\n");
  CHECK_EQ(found(), "B!");
  CHECK_EQ(ChatTemplate::from_file(dir.path / "chat_template.jinja").render(Chat(), false), "!");
  configure("{");
  CHECK_ERROR(found(), "tokenizer_config.json", "not valid JSON");
}
