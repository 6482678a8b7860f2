#include "mutate.h"

#include <pullback/check/report.h>

#include <cstring>
#include <nlohmann/json.hpp>
#include <random>

#include "readers.h"

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t most);

namespace pb::fuzz {
namespace {

using Json = nlohmann::json;

constexpr std::size_t most_bytes = 1 << 16;

/// In these, $ stands for an expression and @ for a statement.
const std::vector<std::string> leaves{
    "0",  "1",    "-1",           "2",      "9",     "1.5",      "1e308",      "9223372036854775807",
    "''", "'a'",  "' \u00e9,b '", "'role'", "'eq'",  "none",     "true",       "x",
    "y",  "ns.x", "ns",           "loop",   "tools", "messages", "messages[1]"};
const std::vector<std::string> expressions{"($ + $)",
                                           "($ - $)",
                                           "($ * $)",
                                           "($ / $)",
                                           "($ // $)",
                                           "($ % $)",
                                           "($ ~ $)",
                                           "($ < $)",
                                           "($ == $)",
                                           "($ in $)",
                                           "($ or $)",
                                           "(not $)",
                                           "(-$)",
                                           "($ if $ else $)",
                                           "[$, $]",
                                           "($, $)",
                                           "{'a': $, $: $}",
                                           "$[$]",
                                           "$[$:$:$]",
                                           "range($)",
                                           "range($, $, $)",
                                           "($|default($, $))",
                                           "($|first)",
                                           "($|last)",
                                           "($|items)",
                                           "($|join($))",
                                           "($|length)",
                                           "($|list)",
                                           "($|select($, $))",
                                           "($|rejectattr($))",
                                           "($|replace($, $, $))",
                                           "($|string)",
                                           "($|tojson)",
                                           "($|tojson(indent=$))",
                                           "($|trim($))",
                                           "($ is eq($))",
                                           "($).split($, $)",
                                           "($).strip($)",
                                           "($).startswith($)",
                                           "($).get($)",
                                           "($).keys()"};
const std::vector<std::string> statements{"{{ $ }}",
                                          "{{- $ -}}",
                                          "{% set x = $ %}",
                                          "{% set ns = namespace(x=$) %}",
                                          "{% set ns.x = $ %}",
                                          "{% for x in $ %}@{% endfor %}",
                                          "{% if $ %}@{% else %}@{% endif %}",
                                          "{% for x, y in $ if $ %}@{% break %}{% else %}@{% endfor %}"};

std::string dump(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

/// Discarded if it is not JSON, or has brackets enough to overflow the stack.
Json parse(std::string_view source) {
  return Json::parse(std::ranges::count(source, '[') > 500 ? "" : source, nullptr, false);
}

Shape whole_numbers(const Json& list) {
  require(std::all_of(list.begin(), list.end(), std::mem_fn(&Json::is_number_integer)), "not whole");
  return Shape(list.get<std::vector<Index>>());
}

void list_nodes(Json& node, std::vector<Json*>& nodes) {
  nodes.push_back(&node);
  if (!node.is_structured()) return;
  for (Json& child : node) list_nodes(child, nodes);
}

/// libFuzzer's own changes, which draw on the dictionary and on the comparisons that the reader made.
std::string changed_bytes(std::string_view bytes, std::size_t growth = 32) {
  std::string changed = text(bytes, std::string(growth, ' '));
  if (changed.empty()) return changed;
  changed.resize(LLVMFuzzerMutate(reinterpret_cast<std::uint8_t*>(changed.data()), bytes.size(), changed.size()));
  return changed;
}

class Mutator {
 public:
  explicit Mutator(unsigned seed) : random_(seed) {}

  std::string parts(std::string_view input, std::string_view separator, bool starts_with_template) {
    const std::vector<std::string_view> all = split(input, separator);
    const std::size_t chosen = below(2) == 0 ? 0 : below(all.size());
    std::string joined;
    for (std::size_t i = 0; i < all.size(); ++i) {
      if (i > 0) joined += separator;
      joined += i != chosen ? std::string(all[i]) : i == 0 && starts_with_template ? jinja(all[i]) : json(all[i]);
    }
    return joined;
  }

  std::string safetensors(std::string_view input, bool is_case) {
    std::uint64_t size = 0;
    if (input.size() < sizeof size) return changed_bytes(input);
    std::memcpy(&size, input.data(), sizeof size);
    input.remove_prefix(sizeof size);
    std::string header(input.substr(0, size)), data(input.substr(header.size()));
    try {
      Json entries = parse(header);
      if (is_case && below(8) > 0) {
        change_case(entries, data);
      } else {
        change(entries);
      }
      if (is_case || below(2) == 0) data = lay_out(entries, data);
      header = dump(entries);
    } catch (const std::exception&) {  // it is too broken to keep whole
      header = changed_bytes(header);
    }
    size = header.size();
    return text(std::string_view(reinterpret_cast<const char*>(&size), sizeof size), header, data);
  }

 private:
  std::size_t below(std::size_t count) { return random_() % std::max<std::size_t>(count, 1); }
  template <class Items>
  auto& any_of(Items& items) {
    return items.at(below(items.size()));
  }

  Index number() {
    const std::array<Index, 6> edges{
        0, 0, -1, Index{1} << below(63), (Index{1} << below(63)) - 1, below(2) == 0 ? INT64_MAX : INT64_MIN};
    return below(2) == 0 ? static_cast<Index>(below(9)) : any_of(edges);
  }

  void change(Json& root) {
    static const Json odd =
        Json::parse(R"([null, true, false, 0.5, -1e300, 18446744073709551615, "", "nan", "inf", [], {}])");
    std::vector<Json*> nodes;
    list_nodes(root, nodes);
    Json &node = *any_of(nodes), other = *any_of(nodes);
    if (node.is_discarded() || below(4) == 0) {
      node = below(4) == 0 ? Json::array({node}) : below(2) == 0 ? other : any_of(odd);
    } else if (node.is_string()) {
      node = changed_bytes(node.get<std::string>());
    } else if (node.is_boolean()) {
      node = node == false;
    } else if (!node.is_structured()) {
      node = number();
    } else if (node.empty()) {
      node.is_array() ? node.push_back(number()) : node.push_back({changed_bytes(""), other});
    } else {  // an item is dropped, repeated or renamed
      const auto item = std::next(node.begin(), static_cast<std::ptrdiff_t>(below(node.size())));
      const Json copy = node.is_array() ? *item : Json::array({changed_bytes(item.key()), *item});
      if (below(2) == 0) node.erase(item);
      if (below(3) == 0) return;
      node.is_array() ? node.push_back(copy) : node.push_back({copy[0], copy[1]});
    }
  }

  std::string json(std::string_view source) {
    Json value = parse(source);
    if (value.is_discarded()) return changed_bytes(source);
    change(value);
    return dump(value);
  }

  void change_case(Json& entries, std::string& data) {
    Json& notes = entries.at("__metadata__");
    std::vector<Json*> sizes;
    for (Json& entry : entries) {
      if (entry.contains("shape")) list_nodes(entry["shape"], sizes);
    }
    const std::size_t kind = below(8);
    if (kind < 3 && !sizes.empty()) {  // one size, in every tensor that has it
      const Json from = *any_of(sizes), to = std::max<Index>(number(), 0);
      for (Json* size : sizes) {
        if (from.is_number() && *size == from) *size = to;
      }
    } else if (kind < 6) {
      notes["attrs"] = json(notes.value("attrs", "{}"));
    } else if (kind == 6) {
      data = changed_bytes(data, 0);
    } else {
      const auto checks = names_of(Check{});
      const auto dtypes = names_of(DType{});
      below(2) == 0 ? notes["check"] = any_of(checks) : notes["dtype"] = any_of(dtypes);
    }
  }

  /// Gives each tensor as many bytes as its shape needs, repeating its old ones.
  static std::string lay_out(Json& entries, std::string_view data) {
    static const std::map<std::string, Index> widths{{"F64", 8},  {"I64", 8}, {"F32", 4}, {"I32", 4},
                                                     {"BF16", 2}, {"F16", 2}, {"U8", 1},  {"BOOL", 1}};
    std::string laid;
    for (Json& entry : entries) {
      if (!entry.contains("shape")) continue;
      const std::size_t bytes = whole_numbers(entry["shape"]).numel() * widths.at(entry.at("dtype"));
      const Shape span = whole_numbers(entry.at("data_offsets"));
      require(span.rank() == 2, "no span");
      const std::size_t begin = span[0], end = span[1];
      const std::string_view old = data.substr(begin, end - begin);
      require(laid.size() + bytes <= most_bytes, "too large");
      entry["data_offsets"] = {laid.size(), laid.size() + bytes};
      for (std::size_t i = 0; i < bytes; ++i) laid += old.empty() ? '\0' : old[i % old.size()];
    }
    return laid;
  }

  std::string expand(std::string_view form, int depth) {
    std::string made;
    for (const char c : form) {
      if (c == '$')
        made += expand(any_of(below(4) < static_cast<std::size_t>(depth) ? leaves : expressions), depth + 1);
      if (c == '@') made += depth > 2 ? "a" : expand(any_of(statements), depth + 1);
      if (c != '$' && c != '@') made += c;
    }
    return made;
  }

  /// Puts a statement before a tag, in place of the rest or not.
  std::string jinja(std::string_view source) {
    const std::size_t at = std::min(source.find(below(2) == 0 ? "{%" : "{{", below(source.size())), source.size());
    return text(source.substr(0, at), expand("@", 0), below(4) == 0 ? "" : source.substr(at));
  }

  std::mt19937 random_;
};

}  // namespace

std::string mutate(std::string_view reader, std::string_view input, unsigned seed) {
  Mutator mutator(seed);
  if (reader == "table" || seed % (reader == "case" ? 16 : 3) == 0) return changed_bytes(input, 256);
  if (reader == "safetensors" || reader == "case") return mutator.safetensors(input, reader == "case");
  return mutator.parts(input, reader == "data" ? "\n" : divider, reader == "template");
}

}  // namespace pb::fuzz
