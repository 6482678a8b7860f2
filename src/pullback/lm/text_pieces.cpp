#include <pullback/core/error.h>
#include <pullback/lm/jinja/strings.h>
#include <pullback/lm/run_folder.h>
#include <pullback/lm/text_pieces.h>
#include <pullback/lm/unicode.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>

namespace pb::lm {
namespace {

namespace fs = std::filesystem;
using namespace std::string_view_literals;

constexpr const char* arrow = "an Arrow table; export it as text or JSON Lines";
constexpr const char* pickle = "a pickle; export it as text or JSON Lines";
constexpr const char* from_latin1 =
    "if the file is Windows or Latin-1 text, convert it with `iconv -f WINDOWS-1252 -t UTF-8`";

/// Formats that are mistaken for text, by their first bytes.
constexpr std::array<std::pair<std::string_view, const char*>, 16> signatures{{
    {"\x1F\x8B"sv, "compressed with gzip; unpack it first"},
    {"\x28\xB5\x2F\xFD"sv, "compressed with zstd; unpack it first"},
    {"\xFD\x37zXZ"sv, "compressed with xz; unpack it first"},
    {"PK\x03\x04"sv, "a zip archive or an office document; unpack it, or save it as plain text"},
    {"PAR1\x15"sv, "a Parquet table; export it as text or JSON Lines"},
    {"ARROW1\0\0"sv, arrow},
    {"\xFF\xFF\xFF\xFF"sv, arrow},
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

/// Latin text in UTF-16 has a zero in every other byte.
bool looks_like_utf16(std::string_view bytes) {
  bytes = bytes.substr(0, 1024);
  std::array<std::size_t, 2> zeros{};
  for (std::size_t at = 0; at < bytes.size(); ++at) zeros[at % 2] += bytes[at] == 0 ? 1 : 0;
  return std::min(zeros[0], zeros[1]) == 0 && 4 * std::max(zeros[0], zeros[1]) > bytes.size();
}

void list_files(const fs::path& folder, const fs::path& left_out, std::vector<fs::path>& files) {
  std::error_code error, ignored;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    if (entry->path().filename().native().starts_with('.')) continue;
    if (!left_out.empty() && fs::equivalent(entry->path(), left_out, ignored)) continue;
    if (entry->is_regular_file(ignored) || !entry->exists(ignored)) {  // a broken link is skipped with the reason
      files.push_back(entry->path());
    } else if (entry->is_directory(ignored) && !entry->is_symlink(ignored) && !is_run_folder(entry->path())) {
      list_files(entry->path(), left_out, files);
    }
  }
  require<InputError>(!error, folder.string(), ": cannot list it: ", error.message());
}

/// Why the file cannot be read as text, or nothing. The errors of `take` are not the file's fault, and are thrown.
std::string try_decoding(const fs::path& path, const std::function<void(std::string_view)>& take) {
  const auto unreadable = [] { return "cannot read it: " + std::generic_category().message(errno); };
  const auto close = [](std::FILE* file) { std::fclose(file); };
  const std::unique_ptr<std::FILE, decltype(close)> file(std::fopen(path.c_str(), "rbe"), close);
  if (!file) return unreadable();

  std::string buffer(std::size_t{1} << 16, '\0'), piece;
  TextDecoder decoder;
  while (std::feof(file.get()) == 0) {
    const std::size_t count = std::fread(buffer.data(), 1, buffer.size(), file.get());
    if (std::ferror(file.get()) != 0) return unreadable();
    try {
      piece = decoder.push({buffer.data(), count});
      if (std::feof(file.get()) != 0) decoder.finish();
    } catch (const InputError& error) {
      return error.what();
    }
    take(piece);
  }
  return "";
}

struct Outcome {
  bool has_text = false;
  std::string fault;  ///< "path: why", if the file cannot be read as text.
};

Outcome read_document(const fs::path& path, DocumentSink& sink) {
  bool has_text = false;
  const auto take = [&](std::string_view piece) {
    has_text |= !piece.empty();
    sink.add(piece);
  };
  const std::string extension = jinja::ascii_lower(path.extension().native());
  std::error_code ignored;
  const std::string why =
      (extension == ".csv" || extension == ".tsv") && fs::exists(path, ignored)
          ? "it is a CSV table; export it as text or JSON Lines, or name it .txt to have it read as it is"
          : try_decoding(path, take);
  if (!why.empty()) {
    sink.drop_document();
    return {.fault = text(path.string(), ": ", why)};
  }
  if (has_text) sink.end_document();
  return {.has_text = has_text};
}

}  // namespace

std::string TextDecoder::push(std::string_view bytes) {
  const bool first = !encoding_;
  if (first) {
    for (const auto& [start, what] : signatures) require<InputError>(!bytes.starts_with(start), "it is ", what);
    encoding_ = bytes.starts_with("\xFE\xFF")   ? Encoding::utf16_big
                : bytes.starts_with("\xFF\xFE") ? Encoding::utf16_little
                                                : Encoding::utf8;
  }
  std::string joined = std::exchange(pending_, {});
  if (!joined.empty()) bytes = joined.append(bytes);
  std::string piece = encoding_ == Encoding::utf8 ? clean(bytes, first) : clean(from_utf16(bytes), first);
  offset_ += bytes.size() - pending_.size();
  return piece;
}

void TextDecoder::finish() const {
  // A tool such as `split` cuts characters in two. Only whole ones elsewhere tell that from another encoding.
  if (encoding_ != Encoding::utf8 || beyond_ascii_) return;
  require<InputError>(!cut_at_start_ && pending_.empty(), "its ", cut_at_start_ ? "first" : "last",
                      " character is cut in two, or is not UTF-8; ", from_latin1);
}

std::string TextDecoder::from_utf16(std::string_view bytes) {
  const auto unit = [&](std::size_t at) -> char32_t {
    const auto a = static_cast<unsigned char>(bytes[at]), b = static_cast<unsigned char>(bytes[at + 1]);
    return encoding_ == Encoding::utf16_big ? a << 8 | b : b << 8 | a;
  };
  std::string utf8;
  std::size_t at = 0;
  for (; at + 1 < bytes.size(); at += 2) {
    char32_t code = unit(at);
    if (code >= 0xD800 && code < 0xE000) {
      if (code < 0xDC00 && at + 3 >= bytes.size()) break;
      require<InputError>(code < 0xDC00 && unit(at + 2) >> 10 == 0x37, "it starts as UTF-16, but byte ", offset_ + at,
                          " is not valid UTF-16");
      at += 2;
      code = 0x10000 + ((code & 0x3FF) << 10 | (unit(at) & 0x3FF));
    }
    require<InputError>(code != 0, "it is binary, not text: byte ", offset_ + at, " is zero");
    append_utf8(utf8, code);
  }
  pending_ = bytes.substr(at);
  return utf8;
}

std::string TextDecoder::clean(std::string_view utf8, bool first) {
  if (const std::size_t zero = utf8.find('\0'); zero != std::string_view::npos) {
    require<InputError>(!looks_like_utf16(utf8), "it looks like UTF-16 with no byte-order mark; save it as UTF-8");
    fail<InputError>("it is binary, or UTF-16 with no byte-order mark: byte ", offset_ + zero, " is zero");
  }
  if (first && utf8.starts_with("\xEF\xBB\xBF")) {
    utf8.remove_prefix(3);
    beyond_ascii_ = true;
  }
  for (int i = 0; first && i < 3 && !utf8.empty() && (utf8[0] & 0xC0) == 0x80; ++i) {
    utf8.remove_prefix(1);
    cut_at_start_ = true;
  }

  std::string piece;
  piece.reserve(utf8.size());
  while (!utf8.empty()) {
    const Utf8Char c = first_char(utf8);
    if (c.status == Utf8Char::Status::incomplete) {
      pending_ = utf8;
      break;
    }
    if (c.status == Utf8Char::Status::invalid) fail<InputError>("line ", lines_ + 1, " is not UTF-8; ", from_latin1);
    beyond_ascii_ |= c.bytes > 1;
    if (c.code != '\r' && c.code != '\n') {
      piece += utf8.substr(0, c.bytes);
    } else if (c.code == '\r' || !after_return_) {
      piece += '\n';
      ++lines_;
    }
    after_return_ = c.code == '\r';
    utf8.remove_prefix(c.bytes);
  }
  return piece;
}

void decode_file(const fs::path& path, const std::function<void(std::string_view)>& take) {
  const std::string why = try_decoding(path, take);
  require<InputError>(why.empty(), path.string(), ": ", why);
}

std::vector<std::string> read_in_pieces(const fs::path& path, DocumentSink& sink, const fs::path& left_out) {
  if (std::error_code ignored; !fs::is_directory(path, ignored)) {
    const Outcome outcome = read_document(path, sink);
    require<InputError>(outcome.fault.empty(), outcome.fault);
    require<InputError>(outcome.has_text, path.string(), ": the file is empty");
    return {};
  }
  std::vector<fs::path> files;
  list_files(path, left_out, files);
  std::ranges::sort(files);
  std::vector<std::string> skipped;
  bool has_text = false;
  for (const fs::path& file : files) {
    Outcome outcome = read_document(file, sink);
    has_text |= outcome.has_text;
    if (!outcome.fault.empty()) skipped.push_back(std::move(outcome.fault));
  }
  require<InputError>(has_text, path.string(), ": the folder holds no text",
                      skipped.empty() ? "" : "\n  " + skipped[0]);
  return skipped;
}

}  // namespace pb::lm
