#include <pullback/cli/command.h>
#include <pullback/cli/sweep.h>

#include <set>
#include <sstream>

namespace pb::cli {
namespace {

constexpr Index most_values = 1000;

/// Without the empty parts.
std::vector<std::string> split(const std::string& all, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(all);
  for (std::string part; std::getline(stream, part, separator);) {
    if (!part.empty()) parts.push_back(part);
  }
  return parts;
}

Index whole_number(const std::string& word, const std::string& name) {
  Index number = 0;
  detail::parse(word, name, number);
  return number;
}

void add_range(std::vector<std::string>& values, const std::string& range) {
  std::vector<Index> ends;
  for (const std::string& word : split(range, ':')) ends.push_back(whole_number(word, "--vary: each part of a range"));
  require<InputError>(ends.size() == 3 && ends[0] >= 0 && ends[0] <= ends[1] && ends[2] > 0,
                      "--vary: a range is FIRST:LAST:STEP, upwards, as in 32:256:32; got \"", range, '"');
  const Index steps = (ends[1] - ends[0]) / ends[2];
  require<InputError>(steps < most_values, "--vary: ", range, " has more than ", most_values, " values");
  for (Index i = 0; i <= steps; ++i) values.push_back(text(ends[0] + i * ends[2]));
}

bool is_axis(const OpDef& def, const std::string& name) {
  return std::ranges::any_of(def.fields, [&](const FieldDef& field) {
    return std::ranges::any_of(field.shape.terms(), [&](const auto& term) { return to_string(term.name) == name; });
  });
}

}  // namespace

Sweep Sweep::parse(const std::string& argument) {
  const std::vector<std::string> sides = split(argument, '=');
  Sweep sweep;
  if (sides.size() == 2) {
    sweep.names = split(sides[0], ',');
    for (const std::string& item : split(sides[1], ',')) {
      item.find(':') == std::string::npos ? sweep.values.push_back(item) : add_range(sweep.values, item);
    }
  }
  require<InputError>(!sweep.names.empty() && !sweep.values.empty(),
                      "--vary takes names and values, as in D=64,96,128 or K,V=32:256:32; got \"", argument, '"');
  return sweep;
}

std::vector<Sweep> Sweep::around(const OpDef& def, const std::string& spec) {
  std::vector<Sweep> sweeps;
  for (const std::string& word : split(spec, ' ')) {
    const std::vector<std::string> sides = split(word, '=');
    if (sides.size() != 2 || !is_axis(def, sides[0])) continue;
    const std::size_t last = sides[1].rfind('x') + 1;  // of a group of axes, only the last changes
    const Index size = std::clamp<Index>(whole_number(sides[1].substr(last), sides[0]), 1, INT64_MAX / 4);
    Sweep& sweep = sweeps.emplace_back(Sweep{{sides[0]}, {}});
    for (const Index value : std::set{size / 4, size / 2, size * 3 / 4, size - 1, size, size * 3 / 2, size * 2}) {
      if (value > 0) sweep.values.push_back(text(sides[1].substr(0, last), value));
    }
  }
  require<InputError>(!sweeps.empty(), def.name, ": \"", spec, "\" names no axis\n  say what to change with --vary");
  return sweeps;
}

std::string Sweep::label() const {
  std::string joined;
  for (const std::string& name : names) joined += text(joined.empty() ? "" : ",", name);
  return joined;
}

std::string Sweep::applied(const std::string& spec, const std::string& value) const {
  std::string changed;
  for (const std::string& name : names) changed += text(changed.empty() ? "" : " ", name, '=', value);
  for (const std::string& word : split(spec, ' ')) {
    if (std::ranges::count(names, word.substr(0, word.find('='))) == 0) changed += ' ' + word;
  }
  return changed;
}

}  // namespace pb::cli
