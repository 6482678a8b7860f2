#include <pullback/io/file.h>
#include <pullback/lm/dataset.h>
#include <pullback/lm/run/loss_curve.h>
#include <pullback/lm/text/unicode.h>
#include <pullback/lm/text_files.h>

#include <cmath>
#include <set>

#include "testing.h"

using namespace pb;
using namespace pb::lm;
using namespace std::string_view_literals;

TEST_CASE("text is read as people save it") {
  const std::string clean = "é\n😀\n";
  for (const std::string_view saved :
       {"é\n😀\n"sv, "\xEF\xBB\xBFé\r\n😀\r\n"sv, "é\r😀\r"sv, "\xFF\xFE\xE9\0\r\0\n\0\x3D\xD8\0\xDE\n\0"sv,
        "\xFE\xFF\0\xE9\0\n\xD8\x3D\xDE\0\0\n"sv}) {
    CHECK(decode_text(saved) == clean);
  }
  CHECK_ERROR(decode_text("one\ncaf\xE9 noir"), "line 2", "iconv");
  CHECK_ERROR(decode_text("\xA3 is a pound"), "line 1", "iconv");
  CHECK_ERROR(decode_text("in the caf\xE9"), "line 1", "iconv");
  CHECK_ERROR(decode_text("\x9E\x8A\0\x4E\x02\x30"sv), "UTF-16");
  CHECK_ERROR(decode_text("o\0n\0e\0"sv), "UTF-16");
  CHECK_ERROR(decode_text("\xFF\xFE\0\xDCx\0"sv), "not valid UTF-16");
  CHECK_ERROR(decode_text("\x7F"
                          "ELF\0\0\0"sv),
              "binary");
  CHECK_ERROR(decode_text("\x1F\x8B\x08"), "gzip");
}

TEST_CASE("a folder is read in order, without what is not its text") {
  const testing::TempDir folder;
  const std::filesystem::path& root = folder.path;
  CHECK_ERROR(read_corpus(root), "holds no text");
  for (const char* name : {"a é", ".git", "run"}) std::filesystem::create_directory(root / name);
  std::filesystem::create_directory_symlink(root, root / "loop");
  write_file(root / "z.txt", "last");
  write_file(root / "a é/b", "first");
  write_file(root / "empty", "");
  write_file(root / "image", "\0\0\1"sv);
  write_file(root / ".git/config", "hidden");
  write_file(root / "run/pullback-run.json", "{}");
  const Corpus corpus = read_corpus(root);
  CHECK(comma_separated(corpus.documents) == "first, last");
  REQUIRE(corpus.skipped.size() == 1);
  CHECK(corpus.skipped[0].find("image: it is binary") != std::string::npos);
  CHECK_ERROR(read_corpus(root / "empty"), "empty: the file is empty");
  CHECK_ERROR(read_corpus(root / "absent"), "absent", "cannot read");
}

TEST_CASE("any bytes become valid UTF-8, however they are cut") {
  const std::string bytes = "a😀\xFF\xED\xA0\x80\xC0\xAF\x1B\xC2\x9B\n\xE2\x82";
  CHECK(valid_utf8(bytes) == "a😀������\x1B\xC2\x9B\n�");
  Utf8Stream stream;
  std::string shown;
  for (const char byte : bytes) shown += stream.push({&byte, 1});
  CHECK(shown + stream.finish() == valid_utf8(bytes));
}

TEST_CASE("the byte tokenizer keeps special tokens apart from text") {
  const ByteTokenizer tokenizer;
  const std::string spelt = "\xFF<|endoftext|>";
  CHECK(tokenizer.encode(spelt).size() == spelt.size());
  CHECK(tokenizer.decode(tokenizer.encode(spelt)) == spelt);
  CHECK(tokenizer.decode(std::vector{255, tokenizer.end_of_text()}) == spelt);
  CHECK(tokenizer.encode("<|im_start|><<|im_end|>", TextKind::chat) == std::vector{257, 60, 258});
  CHECK(tokenizer.decode(std::vector{259}).empty());
  CHECK_ERROR(tokenizer.decode(std::vector{-1}), "-1");
}

TEST_CASE("a stream's examples predict each token once") {
  const TextDataset data(tokenize(std::vector<std::string>{"ab", "c"}, ByteTokenizer()), 3);
  REQUIRE(data.size() == 2);
  const Batch batch = make_batch(std::vector{data.at(0), data.at(1)}, Device::cpu);
  CHECK(batch.ids.to_vector<int>() == std::vector{256, 97, 98, 256, 99, 0});
  CHECK(batch.targets.to_vector<int>() == std::vector{97, 98, 256, 99, 256, no_target});
  CHECK(batch.trained == 5);
}

TEST_CASE("each epoch takes every example once, in an order that the seed sets") {
  const auto epoch = [](std::uint64_t seed, Index number) {
    Shuffler shuffler(20, 8, seed);
    std::vector<Index> order;
    for (Index step = 3 * number; step < 3 * number + 3; ++step) {
      for (const Index example : shuffler.at(step)) order.push_back(example);
    }
    return order;
  };
  const std::vector<Index> order = epoch(0, 1);
  CHECK(order.size() == 20);
  CHECK(std::set(order.begin(), order.end()).size() == 20);
  CHECK(order == epoch(0, 1));
  CHECK(order != epoch(0, 2));
  CHECK(order != epoch(1, 1));
}

TEST_CASE("a loss curve keeps its title as text, and stays small") {
  std::vector<StepRecord> log;
  for (Index step = 1; step <= 50'000; ++step) log.push_back({step, 2});
  const std::string svg = loss_curve("<b>&\x01\xFF", log, {{10, 3, 1}, {20, NAN, 1}, {50'000, 2.5, 1}});
  CHECK(svg.find("&#60;b&#62;&#38;\\x01") != std::string::npos);
  CHECK(svg.find("<circle") != svg.rfind("<circle"));
  CHECK(svg.find("validation 2.5") != std::string::npos);
  CHECK(svg.find("nan") == std::string::npos);
  CHECK(svg.size() < 20'000);
  CHECK(loss_curve("", {}).find("nan") == std::string::npos);
}
