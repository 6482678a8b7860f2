#include <pullback/core/dims.h>

#include <charconv>

namespace pb {

std::string to_string(DimName name) {
  std::string chars;
  for (std::uint64_t rest = name.packed_; rest != 0; rest >>= 8) chars.insert(0, 1, static_cast<char>(rest & 0xFF));
  return chars;
}

Pattern::Pattern(std::string_view pattern) : free_(pattern == "...") {
  for (std::string_view rest = free_ ? "" : pattern; !rest.empty();) {
    const std::string_view word = rest.substr(0, rest.find(' '));
    rest.remove_prefix(std::min(rest.size(), word.size() + 1));
    if (word.empty()) continue;
    Term& term = terms_.emplace_back();
    if (word[0] == '*') {
      require(!std::exchange(has_group_, true), "the pattern \"", pattern, "\" has more than one group of axes");
      term = {Term::Kind::axes, DimName(word.substr(1))};
    } else if (std::from_chars(word.begin(), word.end(), term.size).ptr != word.end()) {
      term = {Term::Kind::axis, DimName(word)};
    }
  }
}

bool Pattern::mentions(DimName name) const {
  return std::any_of(terms_.begin(), terms_.end(), [&](const Term& term) { return term.name == name; });
}

bool Pattern::match(const Shape& shape, Dims& dims) const {
  if (free_) return true;
  const int group_rank = shape.rank() - static_cast<int>(terms_.size()) + 1;
  if (has_group_ ? group_rank < 0 : group_rank != 1) return false;
  int axis = 0;
  for (const Term& term : terms_) {
    if (term.kind == Term::Kind::axes) {
      const Shape sizes = shape.slice(axis, axis + group_rank);
      axis += group_rank;
      if (dims.find_axes(term.name) == nullptr) dims.axes(term.name) = sizes;
      if (dims.axes(term.name) != sizes) return false;
    } else if (term.kind == Term::Kind::axis) {
      Index& size = dims[term.name];
      if (size < 0) size = shape[axis];
      if (size != shape[axis++]) return false;
    } else if (term.size != shape[axis++]) {
      return false;
    }
  }
  return true;
}

Shape Pattern::resolve(const Dims& dims) const {
  require(!free_, "the pattern \"...\" gives no shape");
  Shape shape;
  for (const Term& term : terms_) {
    if (term.kind == Term::Kind::axes) {
      const Shape* sizes = dims.find_axes(term.name);
      require(sizes != nullptr, "nothing gives the sizes of *", term.name, " in ", *this);
      shape = shape + *sizes;
    } else {
      const Index* size = term.kind == Term::Kind::fixed ? &term.size : dims.find(term.name);
      require(size != nullptr && *size >= 0, "nothing gives the size of ", term.name, " in ", *this);
      shape.push_back(*size);
    }
  }
  return shape;
}

std::string to_string(const Pattern& pattern) {
  if (pattern.is_free()) return "[...]";
  std::vector<std::string> words;
  for (const Pattern::Term& term : pattern.terms()) {
    using enum Pattern::Term::Kind;
    words.push_back(term.kind == fixed ? text(term.size) : text(term.kind == axes ? "*" : "", term.name));
  }
  return text('[', comma_separated(words), ']');
}

}  // namespace pb
