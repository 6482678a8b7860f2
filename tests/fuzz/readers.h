// Each reader of users' files as a function of any bytes, for the fuzzer and for the inputs that it has found.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace pb::fuzz {

/// Reads the input as a command would, and sums up the result. Bad input is an `InputError`, or `OutOfMemory` where a
/// case asks for large tensors. Anything else that is thrown is a fault.
using Reader = std::string (*)(std::string_view input);

/// | safetensors, case, table | a file                                                         |
/// | data                     | a file, then optionally the columns                            |
/// | tokenizer                | tokenizer.json, then optionally tokenizer_config.json and text |
/// | template                 | a template, then optionally a chat as a line of data           |
const std::map<std::string, Reader, std::less<>>& readers();

/// What stands between the parts of an input.
inline constexpr std::string_view divider = "\n---\n";

std::vector<std::string_view> split(std::string_view input, std::string_view separator);

}  // namespace pb::fuzz
