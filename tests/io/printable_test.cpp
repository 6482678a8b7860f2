#include <pullback/io/printable.h>

#include "tools/desk.h"

using namespace pb;
using namespace pb::testing;

TEST_CASE("controls and stray bytes are spelt out, and all other text is kept") {
  const std::string shown = printable("é😀\t\n\x1B[2J\r\x7F\u009B\u00A0\x9B\xED\xA0\x80\xE2\x82");
  CHECK(shown == "é😀\t\n\\x1b[2J\\x0d\\x7f\\u009b\u00A0\\x9b\\xed\\xa0\\x80\\xe2\\x82");
  CHECK(printable(shown) == shown);
}

TEST_CASE("no control reaches the terminal in a path, an error or JSON") {
  const Desk desk;
  const std::string odd = "a\u009B2J\x7F\x1B";
  const auto check_clean = [](const Result& result) {
    CHECK((result.out + result.errors).find_first_of("\x9B\x7F\x1B") == std::string::npos);
  };
  const Result missing = desk.attempt({program(), "eval", "--model", odd, "--data", "text.txt"});
  check_fails(missing, 2, "a\\u009b2J\\x7f\\x1b");
  check_clean(missing);

  const std::string model = std::filesystem::absolute("tests/cases/tiny-qwen2");
  const Result said = desk.run({"generate", "--model", model, "--raw", "--prompt", odd, "--max-tokens", "1", "--json"});
  CHECK(json_lines(said.out).at(0).at("prompt") == odd);
  check_clean(said);
}
