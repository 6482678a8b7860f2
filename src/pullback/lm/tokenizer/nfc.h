// Unicode's Normalization Form C.
#pragma once

#include <string>
#include <string_view>

namespace pb::lm {

/// `text` must be valid UTF-8.
std::string nfc(std::string_view text);

}  // namespace pb::lm
