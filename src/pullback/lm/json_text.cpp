#include <pullback/io/file.h>
#include <pullback/lm/json_text.h>
#include <pullback/lm/naming.h>
#include <pullback/lm/text_files.h>
#include <pullback/lm/unicode.h>

#include <algorithm>
#include <nlohmann/json.hpp>

namespace pb::lm {
namespace {

using nlohmann::json;

constexpr std::size_t max_file_bytes = std::size_t{128} << 20, max_values = std::size_t{1} << 23;
constexpr int max_nesting = 64;

/// Receives the events of nlohmann's parser, and keeps only counts.
class Checker {
 public:
  explicit Checker(std::string_view source) : source_(source) {}

  bool null() { return count("null"); }
  bool boolean(bool /*value*/) { return count("true or false"); }
  bool number_integer(std::int64_t /*value*/) { return count("a number"); }
  bool number_unsigned(std::uint64_t /*value*/) { return count("a number"); }
  bool number_float(double /*value*/, const std::string& /*spelling*/) { return count("a number"); }
  bool string(const std::string& /*value*/) { return count("a string"); }
  static bool binary(const json::binary_t& /*value*/) { return false; }
  static bool key(const std::string& /*name*/) { return true; }
  bool start_object(std::size_t /*size*/) { return open() && count("an object"); }
  bool start_array(std::size_t /*size*/) { return count("a list") && open(); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }
  bool parse_error(std::size_t position, const std::string& /*token*/, const std::exception& error) const {
    fail<InputError>(json_fault(source_, position, error.what()));
  }

 private:
  bool count(const char* kind) {
    require<InputError>(depth_ > 0, "expected a JSON object, got ", kind);
    require<InputError>(++values_ <= max_values, "it holds more than ", max_values, " values");
    return true;
  }
  bool open() {
    require<InputError>(++depth_ <= max_nesting, "the JSON is nested more than ", max_nesting, " deep");
    return true;
  }
  bool close() { return --depth_ >= 0; }

  std::string_view source_;
  std::size_t values_ = 0;
  int depth_ = 0;
};

/// What people and other programs write that JSON does not allow, from the text on each side of the fault.
const char* common_slip(std::string_view before, std::string_view rest) {
  before = before.substr(0, before.find_last_not_of(" \t\r\n") + 1);
  const auto starts = [&](auto... words) { return (rest.starts_with(words) || ...); };
  if (before.empty() && rest.empty()) return "it is empty";
  if (before.empty() && starts('<')) return "it is a web page; download the file again";
  if (before.ends_with(',') && starts('}', ']')) return "remove the comma before the closing bracket";
  if (starts("NaN", "Infinity")) return "JSON has no NaN or Infinity; write null";
  if (starts("None", "True", "False", '\'')) return "this is Python's notation; write the file with json.dumps";
  if (starts("//", "/*", '#')) return "JSON has no comments";
  if (starts("```")) return "remove the Markdown fence";
  return nullptr;
}

}  // namespace

std::string read_description(const std::filesystem::path& file) {
  const MappedFile mapped(file);
  require<InputError>(mapped.bytes().size() <= max_file_bytes, file.native(), ": it is larger than ",
                      max_file_bytes >> 20, " MiB");
  return naming(file.native(), [&] { return decode_text(mapped.bytes()); });
}

void check_json_object(std::string_view json) {
  Checker checker(json);
  json::sax_parse(json.data(), json.data() + json.size(), &checker);
}

std::string json_fault(std::string_view json, std::size_t bytes_read, std::string_view message) {
  const std::string_view before = json.substr(0, std::max<std::size_t>(bytes_read, 1) - 1);
  const auto line = 1 + std::ranges::count(before, '\n');
  const std::size_t column = before.size() - (before.rfind('\n') + 1) + 1;

  // "[json.exception...] parse error at line 1, column 9: syntax error while parsing value - CAUSE; last read: '...'"
  std::string_view cause = message.substr(message.find("] ") + 2);
  cause = cause.substr(0, std::min<std::size_t>(cause.find("; last read"), 240));
  if (const std::size_t dash = cause.find(" - "); dash != cause.npos) cause.remove_prefix(dash + 3);
  const bool in_string = cause.starts_with("invalid string");
  if (const char* slip = in_string ? nullptr : common_slip(before, json.substr(before.size()))) cause = slip;
  return text("it is not valid JSON at ", line > 1 ? text("line ", line, ", ") : "", "column ", column, ": ",
              valid_utf8(cause, true));
}

}  // namespace pb::lm
