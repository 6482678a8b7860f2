// What commands print.
#pragma once

#include <pullback/core/dtype.h>
#include <pullback/io/printable.h>

#include <variant>
#include <vector>

namespace pb::cli {

/// Writes a line to standard output at once, made `printable`. Throws if it cannot be written.
void print_line(std::string_view line);

std::string fixed(double value, int decimals);  ///< "0.316"
std::string scientific(double value);           ///< "2.4e-07", or "0"

/// Columns of set widths, so that each row can be printed as soon as it is known.
class Table {
 public:
  struct Column {
    std::string title;
    std::size_t width;
  };
  Table(std::initializer_list<Column> columns) : columns_(columns) {}
  explicit Table(std::vector<Column> columns) : columns_(std::move(columns)) {}

  void print_header() const;
  void print(const std::vector<std::string>& cells) const;

 private:
  std::vector<Column> columns_;
};

/// A number that is not finite becomes null.
using JsonValue = std::variant<std::nullptr_t, bool, Index, double, std::string, std::vector<Index>,
                               std::vector<double>, std::vector<std::string>>;
using JsonObject = std::vector<std::pair<std::string, JsonValue>>;

/// On one line, with the keys in the order given and every control character escaped.
std::string to_json(const JsonObject& object);
inline void print_json(const JsonObject& object) { print_line(to_json(object)); }

}  // namespace pb::cli
