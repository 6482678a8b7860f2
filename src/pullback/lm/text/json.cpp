#include <pullback/io/file.h>
#include <pullback/lm/text/json.h>
#include <pullback/lm/text/naming.h>
#include <pullback/lm/text/strings.h>
#include <pullback/lm/text/unicode.h>
#include <pullback/lm/text_files.h>

#include <algorithm>
#include <cmath>
#include <istream>
#include <nlohmann/json.hpp>

namespace pb::lm {
namespace {

using namespace jinja;

constexpr std::size_t max_file_bytes = std::size_t{128} << 20, max_values = std::size_t{1} << 23;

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

/// The place and the cause of a syntax error, given the bytes that nlohmann's parser had read and its message.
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
              valid_utf8(cause));
}

/// Receives the events of nlohmann's parser, which reads the text through it. With no builder, it only checks an
/// object.
class Parser : std::streambuf {
 public:
  Parser(std::string_view source, ValueBuilder* builder) : source_(source), builder_(builder) {}

  /// Returns the length of the value, which must be all of the text if `whole`.
  std::size_t run(bool whole) {
    char* start = const_cast<char*>(source_.data());  // a stream buffer's pointers are not const, but it only reads
    setg(start, start, start + source_.size());
    std::istream stream(this);
    nlohmann::json::sax_parse(stream, this, nlohmann::json::input_format_t::json, whole);
    return gptr() - start;
  }

  bool null() { return add(Value::none()); }
  bool boolean(bool value) { return add(Value::boolean(value)); }
  bool number_integer(std::int64_t value) { return add(Value::integer(value)); }
  bool number_unsigned(std::uint64_t value) {
    return std::in_range<std::int64_t>(value) ? number_integer(static_cast<std::int64_t>(value))
                                              : add(Value(std::to_string(value), Kind::digits));
  }
  bool number_float(double value, const std::string& spelling) {
    const bool whole = spelling.find_first_not_of("-0123456789") == std::string::npos;
    return add(whole ? Value(spelling, Kind::digits) : Value::real(value));
  }
  bool string(const std::string& value) { return builder_ ? add(Value(value)) : count("a string"); }
  static bool binary(const nlohmann::json::binary_t& /*value*/) { return false; }
  bool key(const std::string& name) {
    if (builder_) builder_->key(name);
    return true;
  }
  bool start_object(std::size_t /*size*/) { return open() && count("an object"); }
  bool start_array(std::size_t /*size*/) { return count("a list") && open(); }
  bool end_object() { return close(true); }
  bool end_array() { return close(false); }
  bool parse_error(std::size_t position, const std::string& /*token*/, const std::exception& error) const {
    fail<InputError>(json_fault(source_, position, error.what()));
  }

 private:
  bool count(std::string_view kind) {
    require<InputError>(builder_ || depth_ > 0, "expected a JSON object, got ", kind);
    require<InputError>(++values_ <= max_values, "it holds more than ", max_values, " values");
    return true;
  }
  bool add(const Value& value) {
    if (builder_) builder_->add(value);
    return count(depth_ > 0 ? std::string() : value.description());
  }
  bool open() {
    require<InputError>(++depth_ <= max_depth, "values are nested more than ", max_depth, " deep");
    if (builder_) builder_->open();
    return true;
  }
  bool close(bool is_object) {
    if (builder_) builder_->close(is_object);
    return --depth_ >= 0;
  }

  std::string_view source_;
  ValueBuilder* builder_;
  std::size_t values_ = 0;
  int depth_ = 0;
};

void dump_string(std::string& out, const std::string& string) {
  out += nlohmann::json(string).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

void dump(std::string& out, const Value& value, std::optional<std::size_t> indent, std::size_t level) {
  bool empty = true;
  const auto new_line = [&](std::size_t depth) {
    if (indent) out.append("\n").append(std::min(*indent * depth, max_bytes), ' ');
    check_size(out.size());
  };
  const auto next_item = [&] {
    if (!std::exchange(empty, false)) out += indent ? "," : ", ";
    new_line(level + 1);
  };
  if (value.is(Kind::object)) {
    out += '{';
    for (const auto& [key, member] : value.as_object()) {
      next_item();
      dump_string(out, key);
      dump(out += ": ", member, indent, level + 1);
    }
    if (!empty) new_line(level);
    out += '}';
  } else if (value.is(Kind::list) || value.is(Kind::tuple)) {
    out += '[';
    for (const Value& item : value.as_list()) {
      next_item();
      dump(out, item, indent, level + 1);
    }
    if (!empty) new_line(level);
    out += ']';
  } else if (value.is(Kind::string)) {
    dump_string(out, value.as_string());
  } else if (value.is(Kind::none) || value.is(Kind::boolean)) {
    out += value.is(Kind::none) ? "null" : value.truthy() ? "true" : "false";
  } else if (value.is(Kind::digits) || (value.is_number() && std::isfinite(value.as_real()))) {
    out += value.str();
  } else {
    fail<InputError>(value.description(), " cannot be written as JSON");
  }
}

}  // namespace

std::string read_description(const std::filesystem::path& file) {
  const MappedFile mapped(file);
  require<InputError>(mapped.bytes().size() <= max_file_bytes, file.native(), ": it is larger than ",
                      max_file_bytes >> 20, " MiB");
  return naming(file.native(), [&] { return decode_text(mapped.bytes()); });
}

Value parse_json(std::string_view json) {
  require<InputError>(json.size() <= max_bytes, "it is longer than ", max_bytes >> 20, " MiB");
  ValueBuilder builder;
  Parser(json, &builder).run(true);
  return builder.result();
}

Value take_json(std::string_view& rest) {
  ValueBuilder builder;
  rest.remove_prefix(Parser(rest, &builder).run(false));
  return builder.result();
}

void check_json_object(std::string_view json) { Parser(json, nullptr).run(true); }

Value in_any_case(const Value& object, std::string_view name) {
  Value exact = object[name];
  if (!exact.is_absent() || !object.is(Kind::object)) return exact;
  for (const auto& [key, value] : object.as_object()) {
    if (ascii_lower(key) == name && !value.is_absent()) return value;
  }
  return exact;
}

std::string dump_json(const Value& value, std::optional<std::size_t> indent) {
  std::string out;
  dump(out, value, indent, 0);
  return out;
}

void ValueBuilder::open() {
  require<InputError>(open_.size() < max_depth, "values are nested more than ", max_depth, " deep");
  open_.emplace_back();
}

void ValueBuilder::add(Value value) {
  check_size(0, ++count_);
  if (open_.empty()) {
    result_ = std::move(value);
    count_ = 0;
  } else if (open_.back().members.empty()) {
    open_.back().items.push_back(std::move(value));
  } else {
    open_.back().members.back().second = std::move(value);
  }
}

void ValueBuilder::close(bool is_object) {
  Open last = std::move(open_.back());
  open_.pop_back();
  add(is_object ? Value(std::move(last.members)) : Value(std::move(last.items)));
}

}  // namespace pb::lm
