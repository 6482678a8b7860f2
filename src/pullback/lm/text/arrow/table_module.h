// The interface of the module that reads tables with Apache Arrow. It is loaded when the first table is read, so
// programs start without it. Neither side throws through the other.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace pb::lm::table_module {

/// Takes each row as an object, in the order in which JSON writes its parts.
class Events {
 public:
  virtual ~Events() = default;
  virtual void open() = 0;
  virtual void key(std::string_view name) = 0;
  virtual void close(bool is_object) = 0;
  virtual void null() = 0;
  virtual void boolean(bool value) = 0;
  virtual void integer(std::int64_t value) = 0;
  virtual void real(double value) = 0;
  /// The bytes need not be UTF-8.
  virtual void string(std::string_view value) = 0;
  /// Whether to go on.
  virtual bool end_row() = 0;
};

struct Table {
  enum class Format : unsigned char { parquet, arrow_file, arrow_stream, csv };

  Format format;
  int descriptor = -1;  ///< Of all formats but CSV. It stays the caller's.
  /// Of CSV: the next piece of its text, which is empty at the end. Another thread may call it, until `Read` returns.
  std::function<std::string()> more{};
  char delimiter = ',';
};

/// Sets `error` if the table cannot be read to its end.
using Read = void (*)(const Table& table, Events& events, std::string& error);

inline constexpr const char* file_name = "libpullback_tables.so";
inline constexpr const char* read_symbol = "pullback_read_table_1";

}  // namespace pb::lm::table_module
