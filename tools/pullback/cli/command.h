// Describing a command and its options. Only program.cpp knows the parser.
#pragma once

#include <pullback/core/tensor.h>

#include <filesystem>
#include <optional>
#include <vector>

namespace pb::cli {

struct Program;

/// An option such as "--steps", or an argument such as "CASE", which has no dashes.
struct Option {
  enum class Kind : std::uint8_t { flag, value, list };

  std::string name, help;
  Kind kind = Kind::value;
  std::string type, initial;  ///< As the help shows them.
  std::function<void(const std::string& word)> set;
  bool is_required = false;

  Option required() && {
    is_required = true;
    return std::move(*this);
  }
};

namespace detail {

/// Each reads a word of the command line, or throws an `InputError` that names the option.
void parse(const std::string& word, const std::string& name, int& target);
void parse(const std::string& word, const std::string& name, Index& target);
void parse(const std::string& word, const std::string& name, std::uint64_t& target);
void parse(const std::string& word, const std::string& name, double& target);
void parse(const std::string& word, const std::string& name, std::string& target);
void parse(const std::string& word, const std::string& name, std::filesystem::path& target);
template <NamedEnum E>
void parse(const std::string& word, const std::string& name, E& target) {
  target = parse_enum<E>(word, name);
}

template <class T>
Option describe(const std::string& name, const std::string& help, std::function<T&()> place) {
  Option made{.name = name, .help = help};
  made.type = std::is_integral_v<T>                      ? "N"
              : std::is_floating_point_v<T>              ? "X"
              : std::is_enum_v<T>                        ? "NAME"
              : std::is_same_v<T, std::filesystem::path> ? "PATH"
                                                         : "TEXT";
  made.set = [name, place = std::move(place)](const std::string& word) { parse(word, name, place()); };
  return made;
}

}  // namespace detail

/// Binds an option to a number, a string, a path or a named enum. The help shows its present value as the default.
template <class T>
Option option(const std::string& name, T& target, const std::string& help) {
  Option made = detail::describe<T>(name, help, [&]() -> T& { return target; });
  if constexpr (std::is_same_v<T, std::filesystem::path>) {
    made.initial = target.string();
  } else {
    made.initial = text(target);
  }
  return made;
}

/// Left empty unless it is given.
template <class T>
Option option(const std::string& name, std::optional<T>& target, const std::string& help) {
  return detail::describe<T>(name, help, [&]() -> T& { return target.emplace(); });
}

/// Any number of words.
template <class T>
Option option(const std::string& name, std::vector<T>& target, const std::string& help) {
  Option made = detail::describe<T>(name, help, [&]() -> T& { return target.emplace_back(); });
  made.kind = Option::Kind::list;
  return made;
}

/// A flag.
Option option(const std::string& name, bool& target, const std::string& help);

/// The options that commands share.
struct Shared {
  std::optional<Device> device;
  std::optional<DType> dtype;
  std::uint64_t seed = 0;
  bool deterministic = false, json = false;

  /// `own`, then --device, --dtype, --seed, --deterministic and --json.
  std::vector<Option> after(std::vector<Option> own);
  /// Seeds the generator, sets deterministic mode, and settles the device and the dtype: unless others were given, the
  /// GPU in `gpu_dtype` if there is one, else the CPU in fp32. What the machine cannot run is an `InputError`, and so
  /// is a GPU that is present or allocated but unusable, unless the CPU was asked for.
  TensorOptions apply(DType gpu_dtype = DType::bf16) const;
};

struct Command {
  std::string name, summary;
  std::vector<Option> options;
  /// Returns the exit status. An `InputError` gives status 2, and any other exception 1.
  std::function<int(const Program&)> run;
};

/// A command from a struct with `std::vector<Option> options()` and `int run(const Program&)`.
template <class State>
Command command(std::string name, std::string summary) {
  const auto state = std::make_shared<State>();
  return {std::move(name), std::move(summary), state->options(),
          [state](const Program& program) { return state->run(program); }};
}

}  // namespace pb::cli
