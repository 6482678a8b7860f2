#include <fmt/core.h>
#include <pullback/lm/chat/tagged_message.h>
#include <pullback/lm/text/strings.h>

#include <algorithm>
#include <charconv>

namespace pb::lm {
namespace {

using namespace jinja;

constexpr std::string_view tag_start = "7304918";
constexpr std::size_t tag_digits = 8, longest_marker = 48;

/// Tags both ends of each run of text between markers. The markers and the outer white space stay where they are, since
/// templates split at the ones and trim the other.
std::string tag_text(std::string_view rest, std::size_t& next_tag) {
  std::string tagged;
  while (!rest.empty()) {
    std::size_t end = 0;
    while (end < rest.size() && marker_size(rest.substr(end)) == 0) ++end;
    const std::string_view words = strip_left(strip_right(rest.substr(0, end)));
    const std::size_t begin = words.data() - rest.data(), next = end + marker_size(rest.substr(end));
    tagged += rest.substr(0, begin);
    if (!words.empty()) {
      tagged.append(spell_tag(next_tag)).append(words).append(spell_tag(next_tag + 1));
      next_tag += 2;
    }
    tagged += rest.substr(begin + words.size(), next - begin - words.size());
    rest.remove_prefix(next);
  }
  return tagged;
}

/// As `tag_text`, but a text that is nothing but markers is tagged too.
std::string tag_anyway(std::string_view string, std::size_t& next_tag) {
  const std::size_t first = next_tag;
  const std::string tagged = tag_text(string, next_tag);
  return next_tag > first || strip_left(string).empty() ? tagged : tagged + spell_tag(next_tag++);
}

/// Tags the strings and numbers of any JSON.
Value tag_data(const Value& data, std::size_t& next_tag) {
  if (data.is(Kind::string)) return Value(tag_anyway(data.as_string(), next_tag));
  if (data.is(Kind::integer) || data.is(Kind::real)) return Value::integer(std::stoll(spell_tag(next_tag++)));
  if (data.is(Kind::list)) {
    List items = data.as_list();
    for (Value& item : items) item = tag_data(item, next_tag);
    return Value(std::move(items));
  }
  if (!data.is(Kind::object)) return data;
  Members members = data.as_object();
  for (auto& [key, value] : members) value = key == "type" ? value : tag_data(value, next_tag);
  return Value(std::move(members));
}

/// Tags the arguments, or the name if they have nothing to tag.
Value tag_call(const Value& call, std::size_t& next_tag) {
  if (!call.is(Kind::object)) return tag_data(call, next_tag);
  Members members = call.as_object();
  const std::size_t first = next_tag;
  if (call["function"].is(Kind::object)) members.emplace_back("function", tag_call(call["function"], next_tag));
  for (const char* key : {"arguments", "name"}) {
    if (next_tag == first && !call[key].is_absent()) members.emplace_back(key, tag_data(call[key], next_tag));
  }
  return Value(std::move(members));
}

}  // namespace

std::string spell_tag(std::size_t number) { return fmt::format("{}{:0{}}", tag_start, number, tag_digits); }

Tags tags_in(std::string_view text) {
  Tags found;
  for (std::size_t at = 0; (at = find_text(text, tag_start, at)) != text.npos;) {
    const std::string_view digits = text.substr(at += tag_start.size(), tag_digits);
    std::size_t number = 0;
    if (std::from_chars(digits.data(), digits.data() + digits.size(), number).ec == std::errc()) found.insert(number);
  }
  return found;
}

std::size_t marker_size(std::string_view text) {
  if (!text.starts_with('<') && !text.starts_with('[')) return 0;
  const std::size_t end = text.substr(0, longest_marker).find_first_of("<>[] \n", 1);
  return end != text.npos && end > 1 && text[end] == (text[0] == '<' ? '>' : ']') ? end + 1 : 0;
}

TaggedMessage::TaggedMessage(const Value& message, std::size_t& next_tag) {
  Members members = message.as_object();
  const auto record = [&](Part part, const auto& tag) {
    const std::size_t begin = next_tag;
    auto tagged = tag();
    if (next_tag > begin) ranges_.push_back({part, begin, next_tag});
    return tagged;
  };
  const bool is_assistants = message["role"].str() == "assistant";

  if (const Value content = message["content"]; content.is(Kind::string)) {
    const std::string_view all = content.as_string(), closer = "</think>";
    const std::size_t close = is_assistants ? all.rfind(closer) : all.npos;
    const std::size_t cut = close == all.npos ? 0 : close + closer.size();
    const std::string thought = record(Part::inline_reasoning, [&] { return tag_text(all.substr(0, cut), next_tag); });
    members.emplace_back("content",
                         thought + record(Part::content, [&] { return tag_anyway(all.substr(cut), next_tag); }));
  } else if (!content.is_absent()) {
    members.emplace_back("content", record(Part::content, [&] { return tag_data(content, next_tag); }));
  }

  if (const Value reasoning = message["reasoning_content"]; is_assistants && !reasoning.is_absent()) {
    const Value tagged = record(Part::reasoning, [&] { return tag_data(reasoning, next_tag); });
    for (auto& [key, value] : members) value = key != "content" && key != "role" && value == reasoning ? tagged : value;
  }

  if (const Value calls = message["tool_calls"]; calls.is(Kind::list)) {
    List tagged;
    for (const Value& call : calls.as_list())
      tagged.push_back(record(Part::call, [&] { return tag_call(call, next_tag); }));
    members.emplace_back("tool_calls", Value(std::move(tagged)));
  }
  value_ = Value(std::move(members));
}

bool TaggedMessage::has(Part part) const { return std::ranges::count(ranges_, part, &Range::part) > 0; }

std::optional<TaggedMessage::Part> TaggedMessage::dropped(const Tags& found, bool trained) const {
  const bool has_calls = has(Part::call);
  for (const auto& [part, begin, end] : ranges_) {
    if (!trained && part != Part::call && (part != Part::content || has_calls)) continue;
    std::size_t count = 0;
    for (std::size_t tag = begin; tag < end; ++tag) count += found.count(tag);
    if (count < (trained ? end - begin : 1)) return part;
  }
  return std::nullopt;
}

}  // namespace pb::lm
