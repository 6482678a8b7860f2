#include <pullback/io/file.h>
#include <pullback/lm/run_folder.h>
#include <pullback/lm/text_files.h>
#include <pullback/lm/unicode.h>

#include <algorithm>
#include <array>

namespace pb::lm {
namespace {

namespace fs = std::filesystem;
using namespace std::string_view_literals;

/// Formats that are mistaken for text, by their first bytes.
constexpr std::array<std::pair<std::string_view, const char*>, 9> signatures{{
    {"\x1F\x8B"sv, "compressed with gzip; unpack it first"},
    {"\x28\xB5\x2F\xFD"sv, "compressed with zstd; unpack it first"},
    {"\xFD\x37zXZ"sv, "compressed with xz; unpack it first"},
    {"PK\x03\x04"sv, "a zip archive or an office document; unpack it, or save it as plain text"},
    {"PAR1\x15"sv, "a Parquet table; export its text column"},
    {"%PDF-"sv, "a PDF; extract its text first"},
    {"\xFF\xFE\0\0"sv, "UTF-32; save it as UTF-8"},
    {"\0\0\xFE\xFF"sv, "UTF-32; save it as UTF-8"},
    {"version https://git-lfs."sv, "a Git LFS pointer; fetch the file with `git lfs pull`"},
}};

std::string from_utf16(std::string_view bytes, bool big_endian) {
  const auto unit = [&](std::size_t at) -> char32_t {
    const auto a = static_cast<unsigned char>(bytes[at]), b = static_cast<unsigned char>(bytes[at + 1]);
    return big_endian ? a << 8 | b : b << 8 | a;
  };
  std::string text;
  for (std::size_t at = 0; at + 1 < bytes.size(); at += 2) {
    char32_t code = unit(at);
    if (code >= 0xD800 && code < 0xE000) {
      if (code < 0xDC00 && at + 3 >= bytes.size()) break;
      require<InputError>(code < 0xDC00 && unit(at + 2) >> 10 == 0x37, "it starts as UTF-16, but byte ", at,
                          " is not valid UTF-16");
      at += 2;
      code = 0x10000 + ((code & 0x3FF) << 10 | (unit(at) & 0x3FF));
    }
    append_utf8(text, code);
  }
  return text;
}

/// Latin text in UTF-16 has a zero in every other byte.
bool looks_like_utf16(std::string_view bytes) {
  bytes = bytes.substr(0, 1024);
  std::array<std::size_t, 2> zeros{};
  for (std::size_t at = 0; at < bytes.size(); ++at) zeros[at % 2] += bytes[at] == 0 ? 1 : 0;
  return std::min(zeros[0], zeros[1]) == 0 && 4 * std::max(zeros[0], zeros[1]) > bytes.size();
}

std::string clean_utf8(std::string_view bytes) {
  if (bytes.starts_with("\xEF\xBB\xBF")) bytes.remove_prefix(3);
  if (const std::size_t zero = bytes.find('\0'); zero != std::string_view::npos) {
    require<InputError>(!looks_like_utf16(bytes), "it looks like UTF-16 with no byte-order mark; save it as UTF-8");
    fail<InputError>("it is binary, not text: byte ", zero, " is zero");
  }
  for (int i = 0; i < 3 && !bytes.empty() && (bytes[0] & 0xC0) == 0x80; ++i) bytes.remove_prefix(1);

  std::string text;
  text.reserve(bytes.size());
  while (!bytes.empty()) {
    const Utf8Char c = first_char(bytes);
    if (c.status == Utf8Char::Status::incomplete) break;
    if (c.status == Utf8Char::Status::invalid) {
      fail<InputError>("line ", std::ranges::count(text, '\n') + 1,
                       " is not UTF-8; if the file is Windows or Latin-1 text, convert it with "
                       "`iconv -f WINDOWS-1252 -t UTF-8`");
    }
    if (!bytes.starts_with("\r\n")) text += c.code == '\r' ? "\n"sv : bytes.substr(0, c.bytes);
    bytes.remove_prefix(c.bytes);
  }
  return text;
}

void list_files(const fs::path& folder, std::vector<fs::path>& files) {
  std::error_code error, ignored;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    if (entry->path().filename().native().starts_with('.')) continue;
    if (entry->is_regular_file(ignored)) {
      files.push_back(entry->path());
    } else if (entry->is_directory(ignored) && !entry->is_symlink(ignored) && !is_run_folder(entry->path())) {
      list_files(entry->path(), files);
    }
  }
  require<InputError>(!error, folder.string(), ": cannot list it: ", error.message());
}

}  // namespace

std::string decode_text(std::string_view bytes) {
  for (const auto& [start, what] : signatures) require<InputError>(!bytes.starts_with(start), "it is ", what);
  const bool big_endian = bytes.starts_with("\xFE\xFF");
  return big_endian || bytes.starts_with("\xFF\xFE") ? clean_utf8(from_utf16(bytes, big_endian)) : clean_utf8(bytes);
}

std::string read_text(const fs::path& path) {
  const std::string bytes = read_file(path);
  try {
    return decode_text(bytes);
  } catch (InputError& error) {
    error.wrap(path.string() + ": ");
    throw;
  }
}

Corpus read_corpus(const fs::path& path) {
  Corpus corpus;
  if (std::error_code ignored; !fs::is_directory(path, ignored)) {
    corpus.documents.push_back(read_text(path));
    require<InputError>(!corpus.documents[0].empty(), path.string(), ": the file is empty");
    return corpus;
  }
  std::vector<fs::path> files;
  list_files(path, files);
  std::ranges::sort(files);
  for (const fs::path& file : files) {
    try {
      if (std::string text = read_text(file); !text.empty()) corpus.documents.push_back(std::move(text));
    } catch (const InputError& error) {
      corpus.skipped.emplace_back(error.what());
    }
  }
  require<InputError>(!corpus.documents.empty(), path.string(), ": the folder holds no text",
                      corpus.skipped.empty() ? "" : "\n  " + corpus.skipped[0]);
  return corpus;
}

}  // namespace pb::lm
