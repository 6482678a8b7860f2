#include <pullback/core/error.h>

#include <array>
#include <charconv>

namespace pb {

std::string to_string(Location where) {
  const std::string_view path = where.file;
  return text(path.substr(path.find_last_of('/') + 1), ':', where.line);
}

std::string to_string(double value) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr};
}

detail::TextPart::TextPart(const char* string)
    : value(string), append([](std::string& joined, const void* part) { joined += static_cast<const char*>(part); }) {}

std::string detail::join(std::initializer_list<TextPart> parts) {
  std::string joined;
  for (const TextPart& part : parts) part.append(joined, part.value);
  return joined;
}

}  // namespace pb
