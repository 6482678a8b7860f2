#include <pullback/io/file.h>
#include <pullback/lm/chat/chat_template.h>
#include <pullback/lm/records.h>
#include <pullback/lm/text/tables.h>
#include <pullback/lm/text_files.h>

#include "testing.h"

using namespace pb;
using namespace pb::lm;
using namespace std::string_view_literals;
namespace fs = std::filesystem;

/// A test that needs the module that reads tables, and is reported as skipped without it.
#define TABLE_TEST_CASE(name) TEST_CASE((name) * doctest::test_suite("tables") * doctest::skip(!can_read_tables()))

namespace {

using Texts = std::vector<std::string>;

const char* const cases = "tests/cases/tables/";

struct Folder : testing::TempDir {
  fs::path write(const fs::path& name, std::string_view bytes) const {
    fs::create_directories((path / name).parent_path());
    write_file(path / name, bytes);
    return path / name;
  }

  /// "prompt>completion" for each record.
  Texts read(const fs::path& name, std::string_view bytes, const std::string& columns = {}) const {
    Texts all;
    for (const Record& record : read_records({{write(name, bytes)}, columns}).items) {
      all.push_back(record.prompt + '>' + record.completion);
    }
    return all;
  }
};

}  // namespace

TEST_CASE("gzip and zstd are unpacked, whatever their name, and refused if they are cut short") {
  const Folder folder;
  for (const char* name : {"texts.jsonl.gz", "texts.jsonl.zst"}) {
    const std::string bytes = read_file(text(cases, name));
    CHECK(read_corpus(text(cases, name)).documents == Texts{"one", "two\nlines"});
    CHECK(folder.read("nameless", bytes) == Texts{">one", ">two\nlines"});
    CHECK_ERROR(folder.read(name, bytes.substr(0, bytes.size() - 2)), name, "cut short");
  }
  const std::string whole = read_text(text(cases, "long.txt.zst"));
  CHECK(whole.size() == 7 * 32768);
  CHECK(whole.ends_with("a line\na line\n"));
}

TEST_CASE("pretraining reads the text of records, and no chat") {
  const Folder folder;
  const char* lines = R"({"text": "a", "id": 1}
                         {"text": null}
                         {"prompt": "b", "completion": "c"}
                         {"text": "Q: d A: e", "question": "d", "answer": "e"})";
  CHECK(read_corpus(folder.write("a.jsonl", lines)).documents == Texts{"a", "bc", "Q: d A: e"});
  CHECK(read_corpus(folder.write("a.txt", lines)).documents == Texts{lines});
  CHECK_ERROR(read_corpus(folder.write("a.json", R"([{"question": "a", "answer": "b"}])")), "a.json: line 1, item 1",
              "finetune");
}

TEST_CASE("a JSON array is read across the pieces of its file") {
  std::string array = "[";
  for (int i = 0; i < 70; ++i) array += text(i > 0 ? ",\n" : "", "{\"text\": \"", std::string(1000, 'x'), i, "\"}");
  const Records records = read_records(Folder().write("a.json", array + ']'));
  REQUIRE(records.items.size() == 70);
  CHECK(records.items[69].line == 70);
  CHECK(records.items[69].completion == std::string(1000, 'x') + "69");
}

TEST_CASE("a folder loses nothing in silence") {
  const Folder folder;
  folder.write("set/a.txt", "first");
  folder.write("set/c.jsonl", R"({"text": "third"})");
  folder.write("set/d.ipynb", R"({"cells": []})");
  folder.write("set/package.json", R"({"name": "x"})");
  folder.write("set/photo.png", "\x89PNG\0"sv);
  folder.write("elsewhere/b.txt", "second");
  fs::create_directory_symlink("../elsewhere", folder.path / "set/b");
  fs::create_directory_symlink("../set", folder.path / "elsewhere/back");
  const Corpus corpus = read_corpus(folder.path / "set");
  CHECK(corpus.documents == Texts{"first", "second", "third", R"({"cells": []})"});
  REQUIRE(corpus.skipped.size() == 2);
  CHECK(corpus.skipped[0].find("package.json: it holds no records") != std::string::npos);

  for (const auto& [name, bytes, cause] :
       {std::tuple{"notes", "one\ncaf\xE9 noir"sv, "line 2 is not UTF-8"},
        {"wide.txt", "o\0n\0e\0"sv, "UTF-16"},
        {"x.parquet", "version https://git-lfs.github.com/spec/v1"sv, "git lfs pull"},
        {"x.json", R"([{"question": "a", "answer": null}, {"text": "b"}])"sv, "the answer is missing"},
        {"x.jsonl", R"({"body": "a"})"sv, "--columns"}}) {
    const fs::path file = folder.write(fs::path("set") / name, bytes);
    CHECK_ERROR(read_corpus(folder.path / "set"), name, cause);
    fs::remove(file);
  }
}

TEST_CASE("a script beside examples is none of them, and settings among sources stop nothing") {
  const Folder folder;
  folder.write("a.json", R"([{"text": "a"}])");
  folder.write("convert.py", "b");
  const Records records = read_records(folder.path);
  CHECK(records.items.size() == 1);
  CHECK(comma_separated(records.notes.skipped).ends_with("convert.py: it holds no records"));

  folder.write("tsconfig.json", "{\n// strict\n}");
  CHECK_ERROR(read_corpus(folder.path), "tsconfig.json", "no comments");
  folder.write("main.ts", "c");
  folder.write("test.ts", "d");
  const Corpus corpus = read_corpus(folder.path);
  CHECK(corpus.documents == Texts{"a", "b", "c", "d"});
  CHECK(comma_separated(corpus.skipped).find("tsconfig.json: it is not valid JSON") != std::string::npos);
}

TEST_CASE("several paths are read in their order, and a data set's README is not data") {
  const Folder folder;
  folder.write("set/README.md", "# A set");
  const Records records = read_records(
      {{folder.write("z.txt", "a"), folder.path / "set", folder.write("set/data/0.jsonl", "\n{\"text\": \"b\"}")}});
  REQUIRE(records.items.size() == 3);
  CHECK(records.items[0].completion == "a");
  CHECK(records.items[1].place() == text(folder.path.native(), "/set/data/0.jsonl: line 2"));
  CHECK(comma_separated(records.notes.skipped).ends_with("README.md: it describes the data set"));
  CHECK_ERROR(read_records({{folder.path / "z.txt", folder.write("empty.jsonl", "")}}), "empty.jsonl", "no examples");
}

TABLE_TEST_CASE("CSV and TSV are read as spreadsheets save them") {
  const Folder folder;
  const Texts expected{"007>a, b; \"c\"\nd", "NA> é"};
  for (const auto& [name, saved] : std::initializer_list<std::pair<const char*, const char*>>{
           {"a.csv", "prompt,completion\n007,\"a, b; \"\"c\"\"\nd\"\nNA, é\n"},
           {"a.CSV", "\xEF\xBB\xBF\"Prompt\";Completion ;;\r\n007;\"a, b; \"\"c\"\"\r\nd\";;\r\n;;;\r\n\r\nNA; é;;"},
           {"a.csv", "sep=;\nprompt;completion\n007;\"a, b; \"\"c\"\"\nd\"\n \nNA; é\n"},
           {"a.csv", "My table,\n\nprompt,completion\n007,\"a, b; \"\"c\"\"\nd\"\nNA, é\n"},
           {"a.csv", "prompt, completion\n007, \"a, b; \"\"c\"\"\nd\"\nNA,  é\n"},
           {"a.tsv", "prompt\tcompletion\n007\t\"a, b; \"\"c\"\"\nd\"\nNA\t é\n"},
           {"nameless", "prompt,completion\n007,\"a, b; \"\"c\"\"\nd\"\nNA, é\n"}}) {
    CHECK_MESSAGE(folder.read(name, saved) == expected, saved);
  }
  CHECK(folder.read("a.csv", "\"Row\nnumber\";text\n1;a\n") == Texts{">a"});
  CHECK(folder.read("nameless", "Row number,text\n1,a\n") == Texts{">a"});
  CHECK(folder.read("nameless", "text\n\"a\"\nb\n") == Texts{">a", ">b"});
  CHECK(folder.read("nameless", "my body\na\n", "text=my body") == Texts{">a"});
  for (const char* prose : {"Problem\nA tape.\n", "Hello, user, and welcome\nA tape.\n"}) {
    CHECK(folder.read("nameless", prose) == Texts{text('>', prose)});
  }
  CHECK(folder.read("a.csv", "text\none, two\n") == Texts{">one, two"});
  CHECK(folder.read("a.csv", "kind,body\ntext,a\n", "text=body") == Texts{">a"});
  CHECK(folder.read("a.csv", "prompt,completion,label\na,b,TRUE\nc,d,FALSE\n") == Texts{"a>b"});
  const char* chats = R"csv(messages
"[{""role"": ""assistant"", ""content"": ""a""}]")csv";
  CHECK(read_records(folder.write("a.csv", chats)).has_chats());
}

TABLE_TEST_CASE("a table that could be misread is refused") {
  for (const auto& [saved, cause] : std::initializer_list<std::pair<const char*, const char*>>{
           {"prompt,completion\na,\"b\nc,d\n", "line 2: the quote that opens a cell is never closed"},
           {"prompt\tcompletion\na\t\"Hi\", she said\n", "line 2: the quote that opens a cell is closed before"},
           {"prompt,completion\na,b,c\n", "Expected 2 columns, got 3"},
           {"prompt,completion\na,b\n\nc,\n", "row 4: \"completion\" is missing"},
           {"text,Text\na,b\n", "two columns are named"},
           {"kind,body\ntext,a\n", "got 'kind', 'body'"},
           {"prompt,completion", "no examples"},
           {"text\ncaf\xE9 noir\n", "line 2 is not UTF-8"}}) {
    CHECK_ERROR(Folder().read("a.csv", saved), "a.csv: ", cause);
  }
}

TABLE_TEST_CASE("Parquet and Arrow files give the records of JSON") {
  for (const char* name : {"texts.parquet", "texts.parquet.gz", "texts.arrow", "texts.feather"}) {
    CHECK_MESSAGE(read_corpus(text(cases, name)).documents == (Texts{"one", "two\nlines"}), name);
    CHECK(read_records(text(cases, name)).items.size() == 2);
  }
  const Records records = read_records(text(cases, "chats.parquet"));
  const ChatTemplate calls("{{ messages[0].content }}{{ messages[1].tool_calls[0].function.arguments|tojson }}");
  REQUIRE(records.items.size() == 2);
  CHECK(calls.render(records.items[0].chat.value_or(Chat()), false) == R"(é?{"a": 1})");
  CHECK(calls.render(records.items[1].chat.value_or(Chat()), false) == R"(c{"b": "x"})");
  CHECK(records.items[1].place().ends_with("chats.parquet: row 3"));
  CHECK(records.notes.forms.back().ends_with(R"(keys left out: "id", "image", "day")"));
  CHECK_ERROR(Folder().read("cut.parquet", read_file(text(cases, "chats.parquet")).substr(0, 2000)), "cut.parquet",
              "cannot be read as a Parquet table");
}
