// Errors, and the text they are built from.
#pragma once

#include <exception>
#include <initializer_list>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

namespace pb {

/// Everything the library throws. The runtime stays usable afterwards.
class Error : public std::exception {
 public:
  explicit Error(std::string message) : message_(std::move(message)) {}
  const char* what() const noexcept override { return message_.c_str(); }

  /// Adds context on the way up the stack; rethrow with `throw;` to keep the error's type.
  void wrap(std::string_view before, std::string_view after = {}) { message_.insert(0, before).append(after); }

 private:
  std::string message_;
};

/// A file or a setting that the user must correct.
class InputError : public Error {
 public:
  using Error::Error;
};

class OutOfMemory : public Error {
 public:
  using Error::Error;
};

/// A place in the caller's source. As a default argument, `Location where = {}` is the place of the call.
struct Location {
  /// Keeps a string that was meant for another parameter from passing as a file name.
  struct Here {};
  // NOLINTNEXTLINE(google-explicit-constructor)
  constexpr Location(Here /*tag*/ = {}, const char* file = __builtin_FILE(), int line = __builtin_LINE())
      : file(file), line(line) {}
  const char* file;
  int line;
};

std::string to_string(Location where);  ///< "model.cpp:41"
std::string to_string(double value);    ///< The shortest text that reads back as `value`.

namespace detail {

/// A reference to an argument of `text`, with its type erased so that the joining is compiled once.
struct TextPart {
  explicit TextPart(const char* string);
  template <class T>
  explicit TextPart(const T& part) : value(&part), append(&append_as<T>) {}  // NOLINT(*-multi-level-*)

  template <class T>
  static void append_as(std::string& joined, const void* value) {
    const T& part = *static_cast<const T*>(value);
    if constexpr (std::is_convertible_v<T, std::string_view> || std::is_same_v<T, char>) {
      joined += part;
    } else if constexpr (std::is_integral_v<T>) {
      joined += std::to_string(part);
    } else {
      joined += to_string(part);
    }
  }

  const void* value;
  void (*append)(std::string& joined, const void* value);
};

std::string join(std::initializer_list<TextPart> parts);

template <class E>
[[noreturn, gnu::noinline]] void throw_joined(std::initializer_list<TextPart> parts) {
  throw E(join(parts));
}

}  // namespace detail

/// Joins strings, numbers and anything else that has a `to_string`.
template <class... Parts>
std::string text(const Parts&... parts) {
  return detail::join({detail::TextPart(parts)...});
}

/// "a, b, c"
template <class Range>
std::string comma_separated(const Range& items) {
  std::string joined;
  for (const auto& item : items) joined += text(joined.empty() ? "" : ", ", item);
  return joined;
}

template <class E = Error, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  detail::throw_joined<E>({detail::TextPart(parts)...});
}

/// Throws unless `ok`. The text is built only on failure; inside an op, the dispatcher adds the op's name.
template <class E = Error, class... Parts>
void require(bool ok, const Parts&... parts) {
  if (!ok) fail<E>(parts...);
}

}  // namespace pb
