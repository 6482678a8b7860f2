// The sizes that an op's patterns name.
#pragma once

#include <pullback/core/tensor.h>

namespace pb {

/// A name of up to 8 characters in one word, so that looking it up compares no strings.
class DimName {
 public:
  DimName() = default;
  constexpr DimName(const char* name) : DimName(std::string_view(name)) {}  // NOLINT(google-explicit-constructor)
  constexpr explicit DimName(std::string_view name) {
    if (name.size() > 8) fail("the axis name ", name, " is longer than 8 characters");
    for (const char c : name) packed_ = packed_ << 8 | static_cast<unsigned char>(c);
  }
  friend bool operator==(DimName, DimName) = default;
  friend std::string to_string(DimName name);

 private:
  std::uint64_t packed_ = 0;
};

/// What the inputs' patterns matched. An op's `shapes` reads it, and adds whatever else the outputs' patterns name.
class Dims {
 public:
  /// The outputs' dtype and device: the op's own, unless `shapes` changes them.
  TensorOptions options;

  /// The size of the axis `D`; -1 until something sets it.
  Index& operator[](DimName name) { return sizes_.at(name, -1); }
  /// The sizes of the axes `*N`, asked for as "N".
  Shape& axes(DimName name) { return groups_.at(name, {}); }

  const Index* find(DimName name) const { return sizes_.find(name); }
  const Shape* find_axes(DimName name) const { return groups_.find(name); }

 private:
  template <class T, int Capacity>
  struct Table {
    const T* find(DimName name) const {
      const auto i = std::find(names, names + count, name) - names;
      return i < count ? &values[i] : nullptr;
    }
    T& at(DimName name, const T& initial) {
      if (const T* found = find(name)) return values[found - values];
      require(count < Capacity, "the patterns use more than ", Capacity, " names of one kind");
      names[count] = name;
      return values[count++] = initial;
    }
    DimName names[Capacity];
    T values[Capacity] = {};
    int count = 0;
  };
  Table<Index, 20> sizes_;
  Table<Shape, 4> groups_;
};

/// A field's pattern, parsed once.
class Pattern {
 public:
  struct Term {
    enum class Kind : std::uint8_t { fixed, axis, axes } kind = Kind::fixed;
    DimName name;
    Index size = 0;  ///< If fixed.
  };

  Pattern() = default;
  explicit Pattern(std::string_view pattern);

  /// The pattern "...", which matches anything and describes nothing.
  bool is_free() const { return free_; }
  const std::vector<Term>& terms() const { return terms_; }
  bool mentions(DimName name) const;

  /// Whether `shape` fits. Names that `dims` lacks are added to it.
  bool match(const Shape& shape, Dims& dims) const;
  /// The shape described. Throws if `dims` lacks a name.
  Shape resolve(const Dims& dims) const;

 private:
  std::vector<Term> terms_;
  bool free_ = false, has_group_ = false;
};

std::string to_string(const Pattern& pattern);  ///< "[*N, D]"

}  // namespace pb
