#include <pullback/core/error.h>
#include <pullback/lm/text/unicode.h>
#include <pullback/lm/tokenizer/pattern.h>

#include <algorithm>
#include <array>
#include <cctype>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

namespace pb::lm {
namespace {

PCRE2_SPTR units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

std::string message(int error) {
  std::array<char, 256> buffer{};
  pcre2_get_error_message(error, reinterpret_cast<PCRE2_UCHAR*>(buffer.data()), buffer.size());
  return buffer.data();
}

/// Whether `rest` starts with an escape or an operator that PCRE2 reads as Oniguruma does. The two disagree on what a
/// word is, on options that are not in a group of their own, and on what may follow a count.
bool means_the_same(std::string_view rest, bool in_class) {
  const auto starts = [&](auto... words) { return (rest.starts_with(words) || ...); };
  if (rest.size() > 1 && rest[0] == '\\') {
    return std::isalnum(static_cast<unsigned char>(rest[1])) == 0 ||
           std::string_view("dDsSfnrtAzZ").find(rest[1]) != rest.npos || starts("\\p{", "\\P{", "\\x{");
  }
  if (in_class) return !starts('[', "&&");
  if (starts("(?", "(*")) return starts("(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>");
  return !starts("[]", "[^]", "{,", "}+", "}?");
}

/// PCRE2's own \s includes U+180E, which Unicode's does not, so the spaces are spelt out.
std::string to_pcre2(std::string_view source) {
  constexpr std::string_view spaces = R"(\t-\r\x{85}\p{Z})";
  std::string out;
  bool in_class = false;
  for (std::string_view rest = source; !rest.empty();) {
    require<InputError>(means_the_same(rest, in_class), "the Regex has \"", rest.substr(0, 2), "\" at offset ",
                        source.size() - rest.size(), ", which is not supported");
    std::string_view item = rest.substr(0, rest[0] == '\\' ? 2 : 1);
    if (item == "\\p" || item == "\\P" || item == "\\x")
      item = rest.substr(0, std::min(rest.find('}'), rest.size()) + 1);
    if (item == "[" || item == "]") in_class = item == "[";
    if (item == "\\s") {
      out += in_class ? text(spaces) : text('[', spaces, ']');
    } else if (item == "\\S") {
      out += in_class ? R"(\x{180E}\S)" : text("[^", spaces, ']');
    } else {
      out += item;
    }
    rest.remove_prefix(item.size());
  }
  return out;
}

}  // namespace

Pattern::Pattern(std::string_view source) {
  const std::string pattern = to_pcre2(source);
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code =
      pcre2_compile(units(pattern), pattern.size(), PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C,
                    &error, &offset, nullptr);
  if (code == nullptr) fail<InputError>("the Regex \"", source, "\" is malformed: ", message(error));
  code_ = std::shared_ptr<pcre2_code>(code, pcre2_code_free);
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);  // where this fails, matching is interpreted
}

void Pattern::split(std::string_view text, const std::function<void(std::string_view)>& on_piece) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(pcre2_match_data_create(1, nullptr),
                                                                                  pcre2_match_data_free);
  const std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> limits(
      pcre2_match_context_create(nullptr), pcre2_match_context_free);
  if (!match || !limits) throw std::bad_alloc();
  // One match may backtrack over a run as long as the text; only what is far worse than linear is stopped.
  pcre2_set_match_limit(limits.get(), std::min<std::size_t>(10'000'000 + 64 * text.size(), UINT32_MAX));
  const auto search = [&](std::size_t from, std::uint32_t options) {
    return pcre2_match(static_cast<const pcre2_code*>(code_.get()), units(text), text.size(), from,
                       options | PCRE2_NO_UTF_CHECK, match.get(), limits.get());
  };

  std::size_t done = 0;
  const auto cut_at = [&](std::size_t end) {
    if (end > done) on_piece(text.substr(done, end - done));
    done = end;
  };
  for (std::size_t from = 0; from < text.size();) {
    int status = search(from, 0);
    if (status == PCRE2_ERROR_JIT_STACKLIMIT) status = search(from, PCRE2_NO_JIT);  // which backtracks on the heap
    if (status == PCRE2_ERROR_NOMATCH) break;
    if (status < 0) fail<InputError>("encode: the tokenizer's Regex fails on this text: ", message(status));
    const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());
    cut_at(bounds[0]);
    cut_at(bounds[1]);
    from = done + (bounds[0] == done && done < text.size() ? first_char(text.substr(done)).bytes : 0);
  }
  cut_at(text.size());
}

}  // namespace pb::lm
