#include <pullback/check/draw.h>
#include <pullback/check/execute.h>
#include <pullback/core/generator.h>
#include <pullback/ops/random.h>

#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

namespace pb {
namespace {

std::vector<std::string> split(std::string_view all, std::string_view separators) {
  std::vector<std::string> parts;
  for (std::size_t begin = 0; begin <= all.size();) {
    const std::size_t end = std::min(all.find_first_of(separators, begin), all.size());
    parts.emplace_back(all.substr(begin, end - begin));
    begin = end + 1;
  }
  return parts;
}

struct Word {
  enum class Kind : std::uint8_t { present, attribute, input, axis, axes };
  Kind kind;
  std::string key, value;

  bool holds_shapes() const { return kind == Kind::input || kind == Kind::axes; }
  std::string spelt() const { return kind == Kind::present ? '+' + key : text(key, '=', value); }
};

/// What the words of a spec may start with.
std::map<std::string, Word::Kind> vocabulary(const OpDef& def) {
  std::map<std::string, Word::Kind> keys;
  for (const AttrDef& attr : def.attrs) keys.emplace(attr.name, Word::Kind::attribute);
  for (const FieldDef& field : def.fields) {
    if (field.role == Role::input) keys.emplace(field.name, Word::Kind::input);
    for (const Pattern::Term& term : field.shape.terms()) {
      if (term.kind == Pattern::Term::Kind::fixed) continue;
      keys.emplace(to_string(term.name), term.kind == Pattern::Term::Kind::axis ? Word::Kind::axis : Word::Kind::axes);
    }
  }
  return keys;
}

std::vector<Word> parse_spec(const OpDef& def, std::string_view spec) {
  const auto keys = vocabulary(def);
  std::vector<Word> words;
  for (const std::string& word : split(spec, " \t\n")) {
    if (word.empty()) continue;
    const bool present = word.starts_with('+');
    const std::size_t equals = word.find('=');
    require<InputError>(present == (equals == std::string::npos), "expected NAME=VALUE or +NAME, got \"", word, '"');
    const std::string key = present ? word.substr(1) : word.substr(0, equals);
    const auto found = keys.find(key);
    if (found == keys.end()) {
      std::vector<std::string> names;
      names.reserve(keys.size());
      for (const auto& known : keys) names.push_back(known.first);
      fail<InputError>("there is no size, input or attribute \"", key, "\"; there are ", comma_separated(names));
    }
    require<InputError>(!present || found->second == Word::Kind::input, key, " is not an input");
    words.push_back({present ? Word::Kind::present : found->second, key, present ? "" : word.substr(equals + 1)});
  }
  return words;
}

Shape parse_shape(const Word& word, std::string_view sizes) {
  Shape shape;
  if (sizes.empty()) return shape;
  for (const std::string& digits : split(sizes, "x")) {
    Index size = -1;
    const char* end = digits.data() + digits.size();
    require<InputError>(std::from_chars(digits.data(), end, size).ptr == end && size >= 0, word.key,
                        " must hold sizes such as 7 or 2x3, got \"", word.value, '"');
    shape.push_back(size);
  }
  return shape;
}

class Drawing : public Draw {
 public:
  Drawing(const OpDef& def, const std::vector<Word>& words, TensorOptions options) : def_(def), options_(options) {
    for (const Word& word : words) {
      if (word.kind != Word::Kind::axis && word.kind != Word::Kind::axes) continue;
      const Shape shape = parse_shape(word, word.value);
      require<InputError>(word.kind == Word::Kind::axes || shape.rank() == 1, word.key, " must be one size");
      if (word.kind == Word::Kind::axes) dims_.axes(DimName(word.key)) = shape;
      if (word.kind == Word::Kind::axis) dims_[DimName(word.key)] = shape[0];
    }
    for (const auto& known :
         vocabulary(def)) {  // an axis that may broadcast is whole, unless the sample says otherwise
      const std::string_view name = known.first, suffix = "_or_1";
      if (known.second != Word::Kind::axis || !name.ends_with(suffix) || dims_.find(DimName(name))) continue;
      if (const Index* whole = dims_.find(DimName(name.substr(0, name.size() - suffix.size())))) {
        dims_[DimName(name)] = Index{*whole};
      }
    }
    // Inputs with shapes of their own go first, since they may settle sizes for the others.
    std::vector<const FieldDef*> from_patterns;
    for (const FieldDef& field : def.fields) {
      if (field.role != Role::input) continue;
      const auto word = std::ranges::find(words, field.name, &Word::key);
      if (word != words.end() && word->kind == Word::Kind::input) {
        add_given(field, *word);
      } else if (word != words.end() || !field.has(Flag::optional)) {
        from_patterns.push_back(&field);
      }
    }
    for (const FieldDef* field : from_patterns) add_from_pattern(*field);
  }

  Index size(std::string_view name) const override {
    if (const Index* size = dims_.find(DimName(name))) return *size;
    const Shape* axes = dims_.find_axes(DimName(name));
    require(axes != nullptr, "a filler asks for the size ", name, ", which the sample does not give");
    return axes->numel();
  }

  bool has(std::string_view input) const override {
    return std::ranges::any_of(slots_, [&](const Slot& slot) { return slot.answers_to(input); });
  }

  void normal(std::string_view input, double mean, double deviation) override {
    each(input,
         [&](Slot& slot) { slot.values = pb::normal(slot.shape, working(slot), mean, deviation, detail::in_checker); });
  }

  void uniform(std::string_view input, double low, double high) override {
    each(input,
         [&](Slot& slot) { slot.values = pb::uniform(slot.shape, working(slot), low, high, detail::in_checker); });
  }

  void integers(std::string_view input, Index low, Index high) override {
    each(input, [&](Slot& slot) {
      require(low < high || slot.shape.numel() == 0, "there is no whole number in [", low, ", ", high, ") for ", input);
      slot.values = pb::uniform(slot.shape, {DType::fp64, Device::cpu}, 0, 1, detail::in_checker);
      const auto first = static_cast<double>(low), count = static_cast<double>(high - low);
      transform(slot, [&](Index /*i*/, double unit) { return first + std::floor(unit * count); });
    });
  }

  void map(std::string_view input, const std::function<double(Index, double)>& f) override {
    each(input, [&](Slot& slot) { transform(slot, f); });
  }

  NamedTensors finish() {
    NamedTensors inputs;
    for (Slot& slot : slots_) {
      inputs[slot.name] = values(slot).copy({slot.dtype, options_.device});
      slot.values = {};
    }
    return inputs;
  }

 private:
  struct Slot {
    std::string name;
    Shape shape;
    DType dtype;
    Tensor values;

    /// A list's name stands for all its items.
    bool answers_to(std::string_view input) const { return input == name || input == name.substr(0, name.find('.')); }
  };

  void add(const FieldDef& field, std::string name, const Shape& shape) {
    const DType free = field.has(Flag::wide) ? widened(options_.dtype) : options_.dtype;
    slots_.push_back({std::move(name), shape, field.has(Flag::fixed_dtype) ? field.dtype : free});
  }

  void add_given(const FieldDef& field, const Word& word) {
    int item = 0;
    for (const std::string& sizes : split(word.value, field.is_list ? "," : "")) {
      const Shape shape = parse_shape(word, sizes);
      if (Dims matched = dims_; field.shape.match(shape, matched)) dims_ = matched;
      add(field, field.is_list ? text(field.name, '.', item++) : field.name, shape);
    }
  }

  void add_from_pattern(const FieldDef& field) {
    require<InputError>(!field.is_list && !field.shape.is_free(), "it must give the shape of ", field.name, ", as in ",
                        field.name, field.is_list ? "=2x3,2x5" : "=2x3");
    for (const Pattern::Term& term : field.shape.terms()) {
      const bool known = term.kind == Pattern::Term::Kind::fixed || dims_.find(term.name) || dims_.find_axes(term.name);
      require<InputError>(known, "it must give the size ", term.name, ", since ", field.name, " has shape ",
                          field.shape);
    }
    add(field, field.name, field.shape.resolve(dims_));
  }

  template <class F>
  void each(std::string_view input, const F& f) {
    const std::string_view stem = input.substr(0, input.find('.'));
    require(
        std::ranges::any_of(def_.fields, [&](const FieldDef& d) { return d.role == Role::input && d.name == stem; }),
        "a filler sets \"", input, "\", which is not an input");
    for (Slot& slot : slots_) {
      if (slot.answers_to(input)) f(slot);
    }
  }

  /// Values are rounded once, at the end.
  TensorOptions working(const Slot& slot) const {
    return is_float(slot.dtype) ? TensorOptions{widened(slot.dtype), options_.device}
                                : TensorOptions{DType::fp64, Device::cpu};
  }

  const Tensor& values(Slot& slot) {
    if (slot.values.defined()) return slot.values;
    if (is_float(slot.dtype)) {
      normal(slot.name, 0, 1);
    } else {
      integers(slot.name, 0, slot.dtype == DType::boolean ? 2 : 1);
    }
    return slot.values;
  }

  void transform(Slot& slot, const std::function<double(Index, double)>& f) {
    const Buffer host = values(slot).copy({DType::fp64, Device::cpu});
    auto* data = host.data<double>();
    for (Index i = 0, count = host.numel(); i < count; ++i) data[i] = f(i, data[i]);
    slot.values = host;
  }

  const OpDef& def_;
  TensorOptions options_;
  Dims dims_;
  std::vector<Slot> slots_;
};

/// Only those that the words set.
std::string attrs_of(const OpDef& def, const std::vector<Word>& words) {
  const AnyOp op(def);
  auto set = nlohmann::json::object();
  for (const Word& word : words) {
    if (word.kind != Word::Kind::attribute) continue;
    op.set_attr(word.key, word.value);
    set[word.key] = nlohmann::json::parse(op.attrs())[word.key];
  }
  return set.dump();
}

/// `shapes`, such as "2x3,3", with 0 in place of `size`.
std::string without(const std::string& shapes, const std::string& size) {
  std::string changed;
  std::size_t end = 0;
  for (const std::string& part : split(shapes, "x,")) {
    end += part.size() + 1;
    changed += text(part == size ? "0" : part, shapes.substr(end - 1, 1));
  }
  return changed;
}

}  // namespace

Samples samples_of(const OpDef& def) {
  Samples samples;
  def.samples(samples);
  return samples;
}

Case draw_case(const OpDef& def, const Sample& sample, TensorOptions options, std::uint64_t seed) {
  const Scoped<Generator> own_numbers(generator(), {.seed = seed ^ detail::fingerprint(sample.spec)});
  const std::string context = text(def.name, ": sample \"", sample.spec, "\": ");
  try {
    const std::vector<Word> words = parse_spec(def, sample.spec);
    Drawing drawing(def, words, options);
    for (const Filler& filler : {samples_of(def).common_filler, sample.filler}) {
      if (filler) filler(drawing);
    }
    return {.op = &def, .attrs = attrs_of(def, words), .inputs = drawing.finish()};
  } catch (OutOfMemory& error) {
    detail::forget_checker(error);
    error.wrap(context);
    throw;
  } catch (const std::out_of_range&) {
    fail<InputError>(context, "a filler has fewer values than its input has elements");
  } catch (Error& error) {
    detail::forget_checker(error);
    fail<InputError>(context, error.what());
  }
}

NamedTensors draw_cotangents(const NamedTensors& outputs, DType dtype, std::uint64_t seed) {
  NamedTensors cotangents;
  for (const auto& [name, output] : outputs) {
    const Scoped<Generator> own_numbers(generator(), {.seed = seed ^ detail::fingerprint("cot." + name)});
    cotangents[name] = normal(output.shape(), {coarser(dtype, output.dtype()), Device::cpu}, 0, 1, detail::in_checker);
  }
  return cotangents;
}

std::vector<std::string> detail::emptied_specs(const OpDef& def, std::string_view spec) {
  constexpr std::size_t most_unnamed = 5;
  const std::vector<Word> words = parse_spec(def, spec);
  std::vector<std::string> specs;
  const auto add = [&](const auto& new_value) {
    std::string changed;
    for (const Word& word : words) {
      changed += text(changed.empty() ? "" : " ", Word{word.kind, word.key, new_value(word)}.spelt());
    }
    specs.push_back(changed);
  };
  // Equal numbers in shapes are taken for one size, as in "a=2x3 b=3x4".
  std::set<std::string> unnamed;
  for (const Word& zeroed : words) {
    if (zeroed.kind == Word::Kind::axis) add([&](const Word& word) { return &word == &zeroed ? "0" : word.value; });
    if (!zeroed.holds_shapes()) continue;
    for (const std::string& size : split(zeroed.value, "x,")) {
      if (size.empty() || size == "0" || unnamed.size() == most_unnamed || !unnamed.insert(size).second) continue;
      add([&](const Word& word) { return word.holds_shapes() ? without(word.value, size) : word.value; });
    }
  }
  return specs;
}

std::string detail::form_of(const OpDef& def, std::string_view spec) {
  std::set<std::string> keys;
  for (const Word& word : parse_spec(def, spec)) {
    if (word.kind != Word::Kind::attribute) keys.insert(word.key);
  }
  return comma_separated(keys);
}

std::uint64_t detail::fingerprint(std::string_view bytes) {
  std::uint64_t hash = 0xCBF29CE484222325ULL;
  for (const char c : bytes) hash = (hash ^ static_cast<unsigned char>(c)) * 0x100000001B3ULL;
  return hash;
}

}  // namespace pb
