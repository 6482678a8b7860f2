#include <pullback/io/file.h>
#include <pullback/lm/chat/chat_template.h>
#include <pullback/lm/hub/cache.h>
#include <pullback/lm/prompt.h>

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

TEST_CASE("template filters give what Jinja2's do") {
  for (const auto& [source, expected] : Pairs{
           {"'éa ßb'|upper ~ 'ÉA'|lower ~ 'éA b'|capitalize ~ \"it's a-b\"|title", "ÉA SSBéaÉa bIt's A-B"},
           {"['3'|int, ' 4.7 '|int, 'x'|int(9), 2.9|int, none|int, '1.5'|float, -3|abs]", "[3, 4, 9, 2, 0, 1.5, 3]"},
           {"[2.5|round, 2.675|round(2), 2.1|round(0, 'ceil'), 3|round]", "[2.0, 2.67, 3.0, 3]"},
           {"'a\\n\\nb\\n'|indent(2) ~ 'c\\n\\nd'|indent('>', true, true)", "a\n\n  b\n>c\n>\n>d"},
           {"{'b': 1, 'A': 3, 'a2': 2}|dictsort ~ {'b': 1, 'a': 3}|dictsort(by='value', reverse=true)",
            "[('A', 3), ('a2', 2), ('b', 1)][('a', 3), ('b', 1)]"},
           {"{512: 'b', 64: 'a'}|dictsort ~ {1: 'x'}[1] ~ {1: 'x'}.get('1') ~ {1: 2}|tojson",
            "[(64, 'a'), (512, 'b')]xNone{\"1\": 2}"},
           {"['b', 'C', 'a']|sort ~ ['b', 'C']|sort(case_sensitive=true) ~ [[2, 1], [1, 9]]|sort",
            "['a', 'b', 'C']['C', 'b'][[1, 9], [2, 1]]"},
           {"[{'f': {'n': 2}}, {'f': {'n': 1}}]|sort(attribute='f.n')|join('<', attribute='f.n')", "1<2"},
           {"['a', 'A', 'b']|unique|list ~ [1, 5, 3]|max ~ ['b', 'a']|min ~ [1, 2]|sum ~ []|first", "['a', 'b']5a3"},
           {"[{'k': 'a'}, {}]|map(attribute='k', default='z')|map('replace', 'a', 'b')|map('upper')|list",
            "['B', 'Z']"},
           {"range(6)|select('odd')|reject('in', [3])|select('>', 0)|reverse|list ~ 'aé'|reverse", "[5, 1]éa"},
           {"[[]|select|default('d', true) is string, ''|d('e', true), 'ab'|count]", "[False, 'e', 2]"},
           {"'%s=%03d %.1f%% %r'|format('a', 7, 2.25, 'b') ~ '%(k)s' % {'k': 1}", "a=007 2.2% 'b'1"},
           {"'<' + '\"'|safe + '&' ~ '<'", "&lt;\"&amp;&lt;"},
           {"('<' + '\"'|safe|trim + '&') ~ '<'|e|e", "&lt;\"&amp;&lt;"},
           {"{'é': ['😀', 'a, b: \"c\\\\'], 'a': {}}|tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':'))",
            "{\"a\":{},\"\\u00e9\":[\"\\ud83d\\ude00\",\"a, b: \\\"c\\\\\"]}"},
           {"{'a': [1, ' ']}|tojson(indent='\\t') ~ [1]|tojson(indent=0)",
            "{\n\t\"a\": [\n\t\t1,\n\t\t\" \"\n\t]\n}[\n1\n]"},
       }) {
    CHECK_EQ(render(text("{{ ", source, " }}")), expected);
  }
}

TEST_CASE("template operators, tests and methods give what Python's do") {
  for (const auto& [source, expected] : Pairs{
           {"[1 < 2 <= 2, 3 > 2 > 2, 1 == 1 in [1], 2 ** 3 ** 2, 2 ** -1, +1_000, -7.5 // 2, -7.5 % 2]",
            "[True, False, True, 64, 0.5, 1000, -4.0, 0.5]"},
           {"[[0] * 2, 2 * 'ab', (1,) + (2,), (1,), [1, 2] < [1, 3], 'héllo'[::-2], 'a'[3] is defined]",
            "[[0, 0], 'abab', (1, 2), (1,), True, 'olh', False]"},
           {"[0 is sameas false, false is sameas false, 6 is divisibleby 3, 'a' is lower, 'a' is in 'cab', range is "
            "callable]",
            "[False, True, True, True, True, True]"},
           {"' a  b c '.split() ~ ' a  b c '.split(none, 1) ~ 'a.b.c'.rsplit('.', 1) ~ 'a\\r\\n\\nb'.splitlines()",
            "['a', 'b', 'c']['a', 'b c ']['a.b', 'c']['a', '', 'b']"},
           {"['éab'.find('b'), 'aba'.rfind('a'), 'a'.find('z'), 'aaa'.count('aa'), 'a=b=c'.rpartition('='), [4, "
            "5].index(5)]",
            "[2, 2, -1, 1, ('a=b', '=', 'c'), 1]"},
           {"'-'.join(['a', 'b']) ~ \"it's\".title() ~ 'xay'.removeprefix('x').removesuffix('z') ~ '12'.isdigit()",
            "a-bIt'SayTrue"},
           {"'{}{{{k}}}{}'.format(1, 'b', k=[2]) ~ '{1}{0}'.format('a', 'b')", "1{[2]}bba"},
           {"dict({'a': 1, 'b': 2}, a=3).values()|list ~ dict([('k', 1)], **{'j': 2}) ~ range(*[1, 3])|list",
            "[3, 2]{'k': 1, 'j': 2}[1, 2]"},
           {"[{}['items'] is defined, {}['items']['type'] is defined, {'items': 1}['items'], {'items': 1}.items is "
            "mapping]",
            "[True, False, 1, False]"},
           {"1, 'a'", "(1, 'a')"},
       }) {
    CHECK_EQ(render(text("{{ ", source, " }}")), expected);
  }
}

TEST_CASE("macros, blocks and loops have the scopes that they have in Jinja2") {
  for (const auto& [source, expected] : Pairs{
           {"{% macro f(a, b=a ~ '!', c=none) %}{{ a }}{{ b }}{{ c }}{% endmacro %}{{ f(1) }} {{ f(c=3, a=2)|length "
            "}}{{ f() }}",
            "11!None 4!None"},
           {"{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{% endmacro %}{{ f(40)|length }}", "72"},
           {"{% macro f() %}{{ x }}{{ y }}{% set x = 9 %}{% endmacro %}{% set x = 1 %}{% for y in [2] %}{{ f() }}{% "
            "endfor %}{{ x }}",
            "11"},
           {"{% macro f(a) %}{{ varargs }}{{ kwargs }}{% endmacro %}{{ f(1, 2, k=3) }}", "(2,){'k': 3}"},
           {"{% macro f() %}<{{ caller(1) }}>{% endmacro %}{% set y = 2 %}{% call(x) f() %}{{ x }}{{ y }}{% endcall %}",
            "<12>"},
           {"{% set a %} x{{ 1 }} {% endset %}{% set b | trim | upper %} y {% endset %}[{{ a }}{{ b }}]", "[ x1 Y]"},
           {"{% set a, (b, c) = 1, 'xy' %}{% with a = 2, d = a %}{{ a }}{{ d }}{% endwith %}{{ a }}{{ c }}{{ d }}",
            "211y"},
           {"{% filter upper | replace('A', 'b') %}a{{ 'c' }}{% endfilter %}", "bC"},
           {"a {%- raw %} {{ x }} {% if %} {%- endraw %}\nb", "a {{ x }} {% if %}b"},
           {"{% for x in [1, [2, [3]]] recursive %}{{ loop(x) if x is iterable else x ~ '@' ~ loop.depth }};{% endfor "
            "%}",
            "1@1;2@2;3@3;;;"},
           {"{% for x in 'aab' %}{{ loop.cycle(0, 1) }}{{ loop.changed(x) }}{{ loop.previtem }}{{ loop.revindex }}{% "
            "endfor %}",
            "0True31Falsea20Truea1"},
           {"{% for x in 'ab' %}{% set outer = loop %}{% for y in 'c' %}{{ outer.index }}{{ outer.nextitem }}{% endfor "
            "%}{% endfor %}",
            "1b2"},
           {"{% set s = namespace({'a': 1}, b=2) %}{% set s.a, s.b = s.b, s.a %}{{ s.a }}{{ s['b'] }}", "21"},
           {"{% set x = 1 %}{% generation %}{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}", "21"},
           {"{% if false %}{{ x|unheard_of }}{{ x.unheard_of() }}{% endif %}.", "."},
       }) {
    CHECK_EQ(render(source), expected);
  }
}

TEST_CASE("strftime_now formats the template's date") {
  ChatTemplate dated("{{ strftime_now('%a %d %b %Y %H:%M') if strftime_now is defined else 'never' }}");
  CHECK(dated.reads_date());
  CHECK_FALSE(ChatTemplate::for_bytes().reads_date());
  CHECK_EQ(render("{{ strftime_now('%Y-%m-%d') }}"), dated.date());
  dated.set_date("2024-02-29");
  CHECK_EQ(dated.render(Chat(), false), "Thu 29 Feb 2024 00:00");
  dated.set_date("");
  CHECK_EQ(dated.render(Chat(), false), "never");
  CHECK_ERROR(dated.set_date("29.2.2024"), "'29.2.2024'", "form");
}

TEST_CASE("a run of format 1 sees its template as it did") {
  const ChatTemplate source("{{ strftime_now is defined }} {{ messages[0].reasoning_content }}{{ '.' }} \n\n");
  const Chat chat(R"([{"role": "assistant", "content": "a", "thinking": "r"}])");
  CHECK_EQ(source.render(chat, false), "True r.");
  CHECK_EQ(source.as_released().render(chat, false), "False . \n");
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
      "{{ '>' if add_generation_prompt }}");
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
           {"{% include 'x' %}", "tag 'include'"},
           {"{{ x|wordwrap }}", "filter 'wordwrap'"},
           {"{{ x is escaped }}", "test 'escaped'"},
           {"{{ [1].pop() }}", "method 'pop'"},
           {"{{ {'items': 1}.items }}", "printing a function"},
           {"{{ lipsum() }}", "function 'lipsum'"},
           {"{{ 1|tojson(cls=1) }}", "'cls'"},
           {"{{ '{:>3}'.format(1) }}", "field ':>3'"},
           {"{% for x in [1] %}{% macro f() %}{% break %}{% endmacro %}{% endfor %}", "outside a loop"},
           {"{% raw %}", "never closed"},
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

  CHECK_ERROR(render("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"), "recurse");
  CHECK_ERROR(render("{% macro f(x=f()) %}{% endmacro %}{{ f() }}"), "recurse");
  CHECK_ERROR(render("{% for x in [1] recursive %}{{ loop([1]) }}{% endfor %}"), "recurse");
  CHECK_ERROR(render("{% set x = 'a' * 1000000 %}{% macro f(n) %}{% set y %}{{ x }}{% endset %}"
                     "{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(40) }}"),
              "steps");
  CHECK_ERROR(render("{{ [1] * 9000000000000000000 }}"), "32 MiB");
  CHECK_ERROR(render("{{ 2 ** 9000000000000000000 }}"), "64 bits");
  CHECK_ERROR(render("{{ '%999999999d' % 1 }}"), "not supported");

  // A pass over a large operand for each item would take hours.
  CHECK_ERROR(render("{{ range(9999)|selectattr('a' * 9000000)|list }}"), "steps");
  CHECK_ERROR(render("{{ (['a'] * 9999)|map('replace', 'a', 'b' * 1000000)|list }}"), "steps");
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
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): value() throws
  CHECK_EQ(ChatTemplate::from_folder(dir.path).value().render(Chat("", "[{}]"), false), "t");
  configure(R"({"chat_template": [{"name": "default", "template": "d"}, {"name": "tool_use", "template": "{{"}]})");
  CHECK_EQ(found(), "d");
  CHECK_ERROR(ChatTemplate::from_folder(dir.path).value().render(Chat("", "[{}]"), false), "tool_use: line 1");
  configure(R"({"chat_template": [{"name": "default", "template": "d"}, {"name": "../up", "template": "t"}]})");
  CHECK_ERROR(found(), "'../up'");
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

TEST_CASE("--chat-template names a file, a configuration, a folder or chatml") {
  const testing::TempDir donor, model;
  write_file(model.path / "tokenizer_config.json", R"({"eos_token": "ours"})");
  write_file(donor.path / "saved.json", R"({"chat_template": "json {{ eos_token }}", "eos_token": "theirs"})");
  const auto found = [&](const std::filesystem::path& name, std::string_view tools = {}) {
    return find_chat_template(name, model.path).render(Chat("", tools), true);
  };
  CHECK_EQ(found("chatml"), "<|im_start|>assistant\n");
  CHECK_EQ(found(donor.path / "saved.json"), "json ours");
  CHECK_ERROR(found(donor.path), "no chat template");
  CHECK_ERROR(found(model.path / "tokenizer_config.json"), "no chat template", "folder");
  CHECK_ERROR(found(donor.path / "absent.jinja"), "absent.jinja");
  CHECK_ERROR(found("nobody/nothing"), "nobody/nothing", "Hugging Face cache");

  write_file(donor.path / "chat_template.jinja", "file {{ eos_token }}");
  std::filesystem::create_directory(donor.path / further_templates);
  write_file(donor.path / further_templates / "tool_use.jinja", "tools");
  CHECK_EQ(found(donor.path), "file ours");
  CHECK_EQ(found(donor.path, "[{}]"), "tools");
  CHECK_EQ(found(donor.path / "chat_template.jinja", "[{}]"), "file ours");
}

TEST_CASE("a template is refused if its turns end in a marker that is no token") {
  const ByteTokenizer bytes;
  const auto ending_in = [](const char* end) {
    return ChatTemplate(text("{% for m in messages %}<|{{ m.role }}|>{{ m.content }}", end,
                             "\n{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"));
  };
  CHECK_FALSE(check_markers(ChatTemplate::for_bytes(), bytes));
  CHECK_ERROR(check_markers(ending_in("<|eot|>"), bytes), "<|user|>, <|eot|>, <|assistant|>",
              "stop the model at <|eot|>");
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): value() throws
  CHECK(check_markers(ending_in("[END]"), bytes, false).value().find("stop the model at [END]") != std::string::npos);
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): value() throws
  CHECK(check_markers(ending_in("<|im_end|>"), bytes)
            .value()
            .ends_with("<|user|>, <|assistant|>, which the model will read as plain text"));
}
