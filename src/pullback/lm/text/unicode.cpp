#include <pullback/lm/text/unicode.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>

namespace pb::lm {
namespace {

const utf8proc_uint8_t* bytes_of(std::string_view text) {
  return reinterpret_cast<const utf8proc_uint8_t*>(text.data());
}

/// Whether some character starts with `bytes` and goes on. Every lead byte takes one of these two after it.
bool begins_char(std::string_view bytes) {
  return std::ranges::any_of(std::array{"\x80\x80\x80", "\xA0\x80\x80"}, [&](const char* more) {
    const std::string whole = std::string(bytes) + more;
    utf8proc_int32_t code = 0;
    return utf8proc_iterate(bytes_of(whole), std::ssize(whole), &code) > std::ssize(bytes);
  });
}

}  // namespace

Utf8Char first_char(std::string_view text) {
  utf8proc_int32_t code = 0;
  if (const auto size = utf8proc_iterate(bytes_of(text), std::ssize(text), &code); size > 0) {
    return {static_cast<char32_t>(code), static_cast<std::size_t>(size), Utf8Char::Status::valid};
  }
  std::size_t begun = 0;
  while (begun < text.size() && begins_char(text.substr(0, begun + 1))) ++begun;
  return {.bytes = std::max<std::size_t>(begun, 1),
          .status = begun == text.size() ? Utf8Char::Status::incomplete : Utf8Char::Status::invalid};
}

void append_utf8(std::string& text, char32_t code) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  text.append(bytes.begin(), bytes.begin() + utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), bytes.data()));
}

std::size_t valid_length(std::string_view bytes) {
  std::size_t at = 0;
  for (utf8proc_int32_t code = 0; at < bytes.size();) {
    const auto size = utf8proc_iterate(bytes_of(bytes) + at, static_cast<utf8proc_ssize_t>(bytes.size() - at), &code);
    if (size <= 0) break;
    at += size;
  }
  return at;
}

std::string Utf8Stream::push(std::string_view bytes) {
  pending_ += bytes;
  std::string out;
  std::string_view rest = pending_;
  while (!rest.empty()) {
    const Utf8Char c = first_char(rest);
    if (c.status == Utf8Char::Status::incomplete) break;
    append_utf8(out, c.code);
    rest.remove_prefix(c.bytes);
  }
  pending_.erase(0, pending_.size() - rest.size());
  return out;
}

std::string Utf8Stream::finish() {
  std::string out;
  if (!pending_.empty()) append_utf8(out, Utf8Char::replacement);
  pending_.clear();
  return out;
}

std::string valid_utf8(std::string_view bytes) {
  Utf8Stream stream;
  std::string out = stream.push(bytes);
  return out += stream.finish();
}

}  // namespace pb::lm
