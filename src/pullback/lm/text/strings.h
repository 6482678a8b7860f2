// Python's view of UTF-8 strings.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace pb::lm::jinja {

inline constexpr std::size_t npos = std::string_view::npos;

/// Removes the first character of `rest`, which must not be empty, and returns it.
std::string_view take_char(std::string_view& rest);
std::size_t count_chars(std::string_view string);
/// As `find`, in linear time.
std::size_t find_text(std::string_view string, std::string_view part, std::size_t from = 0);

std::string reversed(std::string_view string);
/// Without their ends, which are LF, CR or both.
std::vector<std::string_view> split_lines(std::string_view string);

bool starts_with_space(std::string_view string);
/// Without `chars`, they strip what `str.isspace` accepts.
std::string_view strip_left(std::string_view string, std::optional<std::string_view> chars = {});
std::string_view strip_right(std::string_view string, std::optional<std::string_view> chars = {});

/// `repr` of a string and of a float.
std::string quote(std::string_view string);
std::string spell_real(double value);

/// A character becomes a capital if `is_capital` holds for the one before it, which is empty at the start. The rest
/// become small.
std::string change_case(std::string_view string, bool (*is_capital)(std::string_view before));
std::string upper(std::string_view string);
std::string lower(std::string_view string);
std::string ascii_lower(std::string_view string);
/// The start of a user's text, quoted and safe to print in an error.
std::string excerpt(std::string_view string);

}  // namespace pb::lm::jinja
