#include <fmt/format.h>
#include <pullback/io/printable.h>

#include <locale>

namespace pb {

std::string printable(std::string_view raw) {
  const auto& utf8 = std::use_facet<std::codecvt<char32_t, char, std::mbstate_t>>(std::locale::classic());
  std::string shown;
  while (!raw.empty()) {
    std::mbstate_t state{};
    const char* next = nullptr;
    char32_t code = 0, *end = nullptr;
    utf8.in(state, raw.data(), raw.data() + raw.size(), next, &code, &code + 1, end);
    const bool is_char = end != &code && (code < 0xD800 || code > 0xDFFF);
    const std::size_t bytes = is_char ? next - raw.data() : 1;
    if (!is_char || (code < ' ' && code != '\n' && code != '\t') || code == 0x7F) {
      shown += fmt::format("\\x{:02x}", static_cast<unsigned char>(raw[0]));
    } else if (code >= 0x80 && code < 0xA0) {
      shown += fmt::format("\\u{:04x}", static_cast<unsigned>(code));
    } else {
      shown += raw.substr(0, bytes);
    }
    raw.remove_prefix(bytes);
  }
  return shown;
}

}  // namespace pb
