#include <iconv.h>
#include <pullback/lm/text/input_file.h>
#include <pullback/lm/text/unicode.h>
#include <pullback/lm/text_pieces.h>

#include <array>
#include <cerrno>

namespace pb::lm {
namespace {

using namespace std::string_view_literals;

constexpr const char* pickle = "a pickle; export it as text or JSON Lines";

/// Formats that are mistaken for text, by their first bytes.
constexpr std::array<std::pair<std::string_view, const char*>, 15> signatures{{
    {"\x1F\x8B"sv, "compressed with gzip; unpack it first"},
    {"\x28\xB5\x2F\xFD"sv, "compressed with zstd; unpack it first"},
    {"\xFD\x37zXZ"sv, "compressed with xz; unpack it first"},
    {"BZh91AY&SY"sv, "compressed with bzip2; unpack it first"},
    {"PK\x03\x04"sv, "a zip archive or an office document; unpack it, or save it as CSV or plain text"},
    {"PAR1\x15"sv, "a Parquet table, not text"},
    {"\x80\x02"sv, pickle},
    {"\x80\x03"sv, pickle},
    {"\x80\x04"sv, pickle},
    {"\x80\x05"sv, pickle},
    {"GGUF\x03\0"sv, "a GGUF model, not text"},
    {"%PDF-"sv, "a PDF; extract its text first"},
    {"\xFF\xFE\0\0"sv, "UTF-32; save it as UTF-8"},
    {"\0\0\xFE\xFF"sv, "UTF-32; save it as UTF-8"},
    {"version https://git-lfs."sv, "a Git LFS pointer; fetch the file with `git lfs pull`"},
}};

[[noreturn]] void fail_to_decode(std::size_t line, bool is_utf16) {
  require<InputError>(!is_utf16, "it starts as UTF-16, but is not valid UTF-16 to its end");
  fail<InputError>(
      "line ", line, " is not UTF-8\n  convert Windows or Latin-1 text with ",
      "`iconv -f WINDOWS-1252 -t UTF-8`; drop a character that was cut in two with `iconv -c -f UTF-8 -t UTF-8`");
}

}  // namespace

std::string TextDecoder::push(std::string_view bytes) {
  if (!std::exchange(started_, true)) {
    for (const auto& [start, what] : signatures) require<NotText>(!bytes.starts_with(start), "it is ", what);
    if (bytes.starts_with("\xEF\xBB\xBF")) {
      bytes.remove_prefix(3);
    } else if (bytes.starts_with("\xFE\xFF") || bytes.starts_with("\xFF\xFE")) {
      iconv_t converter = iconv_open("UTF-8", "UTF-16");
      require<InputError>(reinterpret_cast<std::intptr_t>(converter) != -1, "iconv has no UTF-16; save it as UTF-8");
      utf16_.reset(converter, iconv_close);
    }
  }
  pending_ += bytes;
  const std::string utf8 = utf16_ ? from_utf16(pending_) : std::exchange(pending_, {});
  require<NotText>(utf8.find('\0') == std::string::npos,
                   "it is binary, or UTF-16 with no byte-order mark: it holds a zero byte");

  const std::string_view valid(utf8.data(), valid_length(utf8)), rest = std::string_view(utf8).substr(valid.size());
  std::string piece;
  piece.reserve(valid.size());
  for (const char c : valid) {
    if (std::exchange(after_return_, c == '\r') && c == '\n') continue;
    piece += c == '\r' ? '\n' : c;
    lines_ += piece.back() == '\n' ? 1 : 0;
  }
  if (!rest.empty() && first_char(rest).status != Utf8Char::Status::incomplete) fail_to_decode(lines_ + 1, false);
  pending_ += rest;
  return piece;
}

void TextDecoder::finish() const {
  if (!pending_.empty()) fail_to_decode(lines_ + 1, utf16_ != nullptr);
}

/// Leaves in `bytes` the start of a character.
std::string TextDecoder::from_utf16(std::string& bytes) {
  std::string utf8(2 * bytes.size(), '\0');
  char *in = bytes.data(), *out = utf8.data();
  std::size_t left = bytes.size(), room = utf8.size();
  if (iconv(utf16_.get(), &in, &left, &out, &room) != 0 && errno != EINVAL) fail_to_decode(lines_ + 1, true);
  bytes.erase(0, bytes.size() - left);
  utf8.resize(utf8.size() - room);
  return utf8;
}

TextSource text_of(InputFile& file) {
  return [&file, decoder = TextDecoder()]() mutable {
    std::string piece;
    while (piece.empty() && !file.peek().empty()) piece = decoder.push(file.read());
    if (file.peek().empty()) decoder.finish();
    return piece;
  };
}

bool DocumentSink::add_document(const TextSource& text) {
  std::string piece = text();
  if (piece.empty()) return false;
  for (; !piece.empty(); piece = text()) add(piece);
  end_document();
  return true;
}

}  // namespace pb::lm
