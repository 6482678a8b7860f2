#include <pullback/io/safetensors.h>

#include <cmath>

#include "testing.h"

using namespace pb;
using namespace std::string_literals;

namespace {

std::string framed(const std::string& header, const std::string& data = "") {
  const std::uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + header + data;
}

std::string entry(const char* name, const char* dtype, const char* shape, const char* offsets) {
  return text('"', name, R"(":{"dtype":")", dtype, R"(","shape":)", shape, R"(,"data_offsets":)", offsets, '}');
}

struct Scratch : testing::TempDir {
  std::filesystem::path file = path / "weights.safetensors";

  Safetensors open(const std::string& bytes) const {
    write_file(file, bytes);
    return Safetensors(file);
  }
  void refuses(const std::string& bytes, const std::string& words) const {
    CHECK_THROWS_AS(open(bytes), InputError);
    CHECK_ERROR(Safetensors{file}, file.string(), words);
  }
};

}  // namespace

DEVICE_TEST_CASE("safetensors keep every dtype, shape and layout") {
  const Tensor values = tensor(std::array{1.5F, 0.0F, 3.0F, 4.0F, 100.0F, 6.0F}, {2, 3}, device);
  NamedTensors saved{{"transposed", values.transposed()},
                     {"broadcast", values.expanded({2, 2, 3})},
                     {"scalar \"é\"", full({}, 7, {DType::fp32, device})},
                     {"empty", zeros({0, 4}, {DType::bf16, device})},
                     {"fp64", values.copy({DType::fp64, Device::cpu})}};
  for (const DType dtype : {DType::bf16, DType::int64, DType::int32, DType::uint8, DType::boolean}) {
    saved[text(dtype)] = values.copy({dtype, device});
  }
  const Scratch scratch;
  const Metadata metadata{{"note", "line\n{two}"}};
  save_safetensors(scratch.file, saved, metadata);

  const Safetensors file(scratch.file);
  CHECK(file.metadata() == metadata);
  CHECK(file.names().size() == saved.size());
  for (const auto& named : saved) {
    INFO(named.first);
    CHECK(file.shape(named.first) == named.second.shape());
    CHECK(file.dtype(named.first) == named.second.dtype());
    const Tensor loaded = file.load(named.first, named.second.device());
    CHECK(loaded.device() == named.second.device());
    CHECK(testing::identical(loaded, named.second));
  }
  CHECK_ERROR(file.load("absent"), "weights.safetensors", "no tensor \"absent\"");
}

TEST_CASE("safetensors: F16 is converted, from any offset") {
  const Scratch scratch;
  const std::string halves = "\x00\x3C\x00\xC1\xFF\x7B\x01\x00\x00\xFC\x00\x80\x01\x7E"s;
  const Safetensors file =
      scratch.open(framed(text('{', entry("flag", "BOOL", "[1]", "[0,1]"), ',', entry("h", "F16", "[7]", "[1,15]"), ',',
                               entry("f", "F32", "[]", "[15,19]"), '}'),
                          '\2' + halves + "\x00\x00\x20\x40"s));
  CHECK(file.dtype("h") == DType::fp32);
  const std::vector<double> got = file.load("h").to_vector();
  CHECK(std::vector(got.begin(), got.end() - 1) == std::vector<double>{1, -2.5, 65504, 0x1p-24, -HUGE_VAL, 0});
  CHECK(std::signbit(got[5]));
  CHECK(std::isnan(got[6]));
  CHECK(file.load("f").item() == 2.5);
  CHECK(file.load("flag").item() == 1);
}

TEST_CASE("safetensors: a header may have space round it, null metadata, further fields and empty tensors") {
  const Scratch scratch;
  const std::string header = text(" \n{\"__metadata__\":null,", entry("a", "F32", R"([],"x":{"y":1})", "[0,4]"), ',',
                                  entry("b", "F32", "[0]", "[0,0]"), ',', entry("c", "F32", "[0,3]", "[4,4]"), "} \n");
  const Safetensors file = scratch.open(framed(header, "\x00\x00\x20\x40"s));
  CHECK(file.load("a").item() == 2.5);
  CHECK(file.load("c").shape() == Shape{0, 3});
}

TEST_CASE("safetensors: a file cut anywhere is refused") {
  const Scratch scratch;
  save_safetensors(scratch.file, {{"w", ones({3})}});
  const std::string whole = read_file(scratch.file);
  for (std::size_t size = 1; size < whole.size(); ++size) scratch.refuses(whole.substr(0, size), "truncated");
}

TEST_CASE("safetensors: other kinds of file are named") {
  const Scratch scratch;
  scratch.refuses("", "empty");
  scratch.refuses("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull");
  scratch.refuses("GGUF\3\0\0\0\1\0\0\0"s, "GGUF");
  scratch.refuses("PK\3\4\0\0\0\0\0\0"s, "zip");
  scratch.refuses("\x80\x02\x8A\x0A\x6C\xFC\x9C\x46\xF9", "pickle");
  scratch.refuses("<!DOCTYPE html>", "web page");
  scratch.refuses("just some text", "not a safetensors file");
}

TEST_CASE("safetensors: a malformed header is refused, with the place and the cause") {
  const Scratch scratch;
  const auto refuses = [&](const std::string& entries, std::size_t data, const std::string& words) {
    scratch.refuses(framed('{' + entries + '}', std::string(data, '\0')), words);
  };
  const std::string sound = entry("a", "F32", "[2]", "[0,8]");
  scratch.refuses(std::string(8, '\x7F') + "{}", "more than the limit");
  refuses("\"a\" 1", 0, "not valid JSON at byte 13");
  refuses("\"a\":1e999", 0, "too large");
  refuses("\"a\":" + std::string(100'000, '['), 0, "nested more than");
  refuses("\"a\":[" + std::string(1 << 22, ','), 0, "more than 4194304 values");
  refuses("\"a\":3", 0, "tensor \"a\": dtype is missing");
  refuses(R"("__metadata__":{"step":3})", 0, "\"step\" must be a string");
  refuses(entry("a", "F8_E4M3", "[2]", "[0,2]"), 2, "got \"F8_E4M3\"");
  refuses(entry("a", "F32", "[-2]", "[0,8]"), 8, "shape must be");
  refuses(entry("a", "F32", "[1,1,1,1,1,1,1,1,1]", "[0,4]"), 4, "at most 8");
  refuses(entry("a", "F32", "[4294967296,4294967296]", "[0,0]"), 0, "overflows");
  refuses(entry("a", "F32", "[0,4294967296,4294967296]", "[0,0]"), 0, "overflows");
  refuses(entry("a", "F32", "[2]", "[8,0]"), 8, "a start and an end");
  refuses(entry("a", "F32", "[2]", "[0,18446744073709551615]"), 8, "data_offsets must be");
  refuses(entry("a", "F32", "[3]", "[0,8]"), 8, "takes 12 bytes");
  refuses(entry("a", "F32", "[2]", "[8,16]"), 8, "ends at byte 16");
  refuses(entry("a", "F32", "[2]", "[4,12]"), 12, "belong to no tensor");
  refuses(sound, 9, "belong to no tensor");
  refuses(sound + ',' + entry("b", "F32", "[2]", "[4,12]"), 12, "\"a\" and \"b\" overlap");
  refuses(sound + ',' + sound, 8, "two tensors");
  refuses(entry("a", "F32", R"([2],"dtype":"I32")", "[0,8]"), 8, "two fields");
}

TEST_CASE("safetensors: a save that fails keeps the old file") {
  const Scratch scratch;
  save_safetensors(scratch.file, {{"old", ones({2})}});
  CHECK_ERROR(save_safetensors(scratch.file, {{"a", ones({2})}, {"b", Tensor::placeholder({2}, {})}}), "no contents");
  CHECK_ERROR(save_safetensors(scratch.file, {{"a", Tensor()}}), "\"a\" is undefined");
  CHECK_ERROR(save_safetensors(scratch.file, {{"\xFF", ones({2})}}), "UTF-8");
  CHECK(Safetensors(scratch.file).names() == std::vector<std::string>{"old"});
}
