// Showing users' text on a terminal.
#pragma once

#include <string>
#include <string_view>

namespace pb {

/// `raw` as UTF-8 that no terminal obeys. Control characters other than newline and tab are spelt out, as \x1b and
/// \u009b, and so are bytes that are not UTF-8. A second pass changes nothing.
std::string printable(std::string_view raw);

}  // namespace pb
