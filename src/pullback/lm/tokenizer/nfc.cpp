#include <pullback/lm/text/unicode.h>
#include <pullback/lm/tokenizer/nfc.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <map>
#include <span>
#include <vector>

namespace pb::lm {
namespace {

using Code = utf8proc_int32_t;

constexpr auto composed = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE);
/// It composes with nothing, but some versions of utf8proc let a Hangul syllable before it swallow it.
constexpr Code jungseong_o_yae = 0x11A7;

int combining_class(Code code) { return utf8proc_get_property(code)->combining_class; }

/// Orders and composes decomposed `codes`, and moves them to `out`. utf8proc_map's own ordering is quadratic.
void flush(std::vector<Code>& codes, std::string& out) {
  for (auto mark = codes.begin(); mark != codes.end();) {
    const auto starter = std::ranges::find(mark, codes.end(), 0, combining_class);
    std::multimap<int, Code> ordered;  // marks of one class keep their order
    for (const Code code : std::span(mark, starter)) ordered.emplace(combining_class(code), code);
    for (const auto& entry : ordered) *mark++ = entry.second;
    mark = starter == codes.end() ? starter : starter + 1;
  }
  if (codes.size() > 1) codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), composed));
  for (const Code code : codes) append_utf8(out, code);
  codes.clear();
}

}  // namespace

std::string nfc(std::string_view text) {
  std::string out;
  out.reserve(text.size());
  std::vector<Code> codes;
  while (!text.empty()) {
    const Utf8Char c = first_char(text);
    text.remove_prefix(c.bytes);
    if (c.code < 0x80 || c.code == jungseong_o_yae) flush(codes, out);  // nothing joins what stands before these
    std::array<Code, 4> parts{};                                        // the longest canonical decomposition
    const auto count =
        utf8proc_decompose_char(static_cast<Code>(c.code), parts.data(), parts.size(), composed, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
  }
  flush(codes, out);
  return out;
}

}  // namespace pb::lm
